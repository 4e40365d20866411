# cython: cdivision=True
"""A full walk of the heap, which counts its blocks and checks its invariants."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from armalloc._dropin.bins cimport BINS, Bins, bin_of
from armalloc._dropin.block cimport HOLE, TAKEN, Block, HeapRegion
from armalloc._dropin.core cimport require
from armalloc._dropin.heap cimport DRAINING
from armalloc._dropin.hole_tree cimport precedes


cdef uint64_t walk_region(Heap* heap, HeapRegion* region, HeapWalk* found) noexcept nogil:
    """Returns the bytes that are not holes."""
    cdef uint64_t end = 0, users = 0, taken = 0
    cdef Block* below = NULL
    cdef Block* block = region.first
    while block != NULL:
        require(found, block.region == region and block.below == below, "a broken block chain")
        require(found, block.offset == end, "blocks overlap or leave a gap")
        require(found, block.size and block.size % heap.granule == 0, "a misaligned block")
        end += block.size
        if block.state == HOLE:
            require(found, below == NULL or below.state != HOLE, "two holes touch")
        else:
            users, taken = users + 1, taken + block.size
        if block.state == TAKEN:
            found.taken_blocks += 1
        else:
            found.idle_blocks += 1
            found.largest_hole = max(found.largest_hole, block.size)
        below, block = block, block.above
    require(found, end == region.size, "blocks do not fill their region")
    require(found, users == region.users, "a region miscounts its users")
    return taken


cdef uint64_t walk_tree(Block* hole, Block* low, Block* high, HeapWalk* found) noexcept nogil:
    """Check a subtree that must lie between `low` and `high`, and return its bytes."""
    if hole == NULL or found.fault != NULL:
        return 0
    require(found, hole.state == HOLE, "a block in use is listed as a hole")
    require(found, low == NULL or precedes(low, hole), "holes are out of order")
    require(found, high == NULL or precedes(hole, high), "holes are out of order")
    cdef uint64_t before = walk_tree(hole.previous, low, hole, found)
    return before + hole.size + walk_tree(hole.next, hole, high, found)


cdef uint64_t walk_bins(Bins* bins, HeapWalk* found) noexcept nogil:
    cdef uint64_t total = 0
    cdef Block* tree
    cdef int index
    for index in range(BINS):
        tree = bins.lists[index]
        require(found, (tree != NULL) == bins.bits[index >> 6] >> (index & 63) & 1, "a bad bitmap")
        require(found, tree == NULL or bin_of(tree.size) == index, "a hole is in the wrong bin")
        total += walk_tree(tree, NULL, NULL, found)
    return total


cdef void walk_heap(Heap* heap, HeapWalk* found) noexcept nogil:
    cdef uint64_t held[DRAINING + 1]
    cdef uint64_t in_holes[DRAINING + 1]
    memset(held, 0, sizeof(held))
    memset(in_holes, 0, sizeof(in_holes))

    cdef uint64_t taken = 0, empty = 0, in_use, listed
    cdef HeapRegion* ring
    cdef HeapRegion* region
    cdef int index
    for index in range(2):
        ring = &heap.empty if index else &heap.busy
        region = ring.next
        while region != ring:
            require(found, (region.users == 0) == index, "a region in the wrong ring")
            found.regions += 1
            held[region.kind] += region.size
            empty += region.size * index
            if region.kind == DRAINING:
                found.taken_blocks += region.users
            else:
                in_use = walk_region(heap, region, found)
                in_holes[region.kind] += region.size - in_use
                taken += in_use
            region = region.next

    cdef uint64_t all_held = 0
    for index in range(DRAINING + 1):
        require(found, held[index] == heap.held_by_kind[index], "a kind's bytes are miscounted")
        all_held += held[index]
    for index in range(DRAINING):
        listed = walk_bins(&heap.holes[index], found)
        require(found, listed == in_holes[index], "a hole is not listed")
    require(found, all_held == heap.held, "held bytes are miscounted")
    require(found, taken <= heap.taken <= taken + held[<int>DRAINING], "taken bytes are miscounted")
    require(found, empty == heap.empty_bytes, "empty bytes are miscounted")
    require(found, empty <= heap.max_empty_bytes, "too much is idle")
