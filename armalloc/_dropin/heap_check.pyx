# cython: cdivision=True
"""A full walk of the heap, which counts its blocks and checks its invariants."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from armalloc._dropin.block cimport HOLE, QUICK, TAKEN, Block, HeapRegion, bit
from armalloc._dropin.core cimport require
from armalloc._dropin.heap cimport (
    LEVELS,
    QUICK_CLASSES,
    SEALED,
    STEP_BITS,
    STEP_MASK,
    TIERS,
    Tier,
    bin_of,
)


cdef uint64_t walk_region(Heap* heap, HeapRegion* region, Census* census) noexcept nogil:
    """Returns the bytes that are not holes."""
    cdef uint64_t end = 0, users = 0, taken = 0
    cdef Block* below = NULL
    cdef Block* block = region.first
    while block != NULL:
        require(census, block.region == region and block.below == below, "a broken block chain")
        require(census, block.offset == end, "blocks overlap or leave a gap")
        require(census, block.size and block.size % heap.granule == 0, "a misaligned block")
        end += block.size
        if block.state == HOLE:
            require(census, below == NULL or below.state != HOLE, "two holes touch")
        else:
            users, taken = users + 1, taken + block.size
        if block.state == TAKEN:
            census.taken_blocks += 1
        else:
            census.idle_blocks += 1
            census.largest_hole = max(census.largest_hole, block.size)
        below, block = block, block.above
    require(census, end == region.size, "blocks do not fill their region")
    require(census, users == region.users, "a region miscounts its users")
    return taken


cdef uint64_t walk_bins(Heap* heap, int number, Census* census) noexcept nogil:
    cdef Tier* tier = &heap.tiers[number]
    cdef uint64_t holes = 0, steps
    cdef Block* block
    cdef int level, index
    for level in range(LEVELS):
        steps = tier.step_bits[level]
        require(census, (steps != 0) == (tier.level_bits & bit(level) != 0), "a wrong level bit")
        if steps == 0:
            continue
        for index in range(level << STEP_BITS, (level + 1) << STEP_BITS):
            block = tier.bins[index]
            require(census, (block != NULL) == (steps & bit(index & STEP_MASK) != 0), "a wrong bit")
            while block != NULL:
                require(census, block.state == HOLE, "a bin lists a block in use")
                require(census, block.region.tier == number, "a hole in the wrong tier")
                require(census, bin_of(block.size) == index, "a hole in the wrong bin")
                require(census, block.next == NULL or block.next.previous == block, "a broken bin")
                holes += 1
                block = block.next
    return holes


cdef uint64_t walk_quick_list(Heap* heap, int granules, Census* census) noexcept nogil:
    cdef int count = 0
    cdef Block* block = heap.quick[granules]
    while block != NULL:
        require(census, block.state == QUICK, "a quick list has a block in use")
        require(census, block.size == granules * heap.granule, "a block in the wrong quick list")
        count += 1
        block = block.next
    require(census, count == heap.quick_count[granules], "a quick list is miscounted")
    return count


cdef void walk_heap(Heap* heap, Census* census) noexcept nogil:
    cdef uint64_t held[TIERS + 1]
    cdef uint64_t empty[TIERS + 1]
    memset(held, 0, sizeof(held))
    memset(empty, 0, sizeof(empty))

    cdef uint64_t taken = 0
    cdef HeapRegion* ring
    cdef HeapRegion* region
    cdef int index
    for index in range(2):
        ring = &heap.empty if index else &heap.busy
        region = ring.next
        while region != ring:
            require(census, (region.users == 0) == index, "a region in the wrong ring")
            census.regions += 1
            held[region.tier] += region.size
            empty[region.tier] += region.size * index
            if region.tier == SEALED:
                census.taken_blocks += region.users
            else:
                taken += walk_region(heap, region, census)
            region = region.next

    cdef uint64_t listed = 0, all_held = held[<int>SEALED], all_empty = 0
    for index in range(TIERS):
        require(census, held[index] == heap.tiers[index].held, "a tier miscounts its bytes")
        require(census, empty[index] == heap.tiers[index].empty, "a tier miscounts empty bytes")
        all_held += held[index]
        all_empty += empty[index]
        listed += walk_bins(heap, index, census)
    for index in range(QUICK_CLASSES):
        listed += walk_quick_list(heap, index, census)
    require(census, listed == census.idle_blocks, "an idle block is not listed")
    require(census, all_held == heap.held, "held bytes are miscounted")
    require(census, taken <= heap.taken <= taken + held[<int>SEALED], "taken bytes are miscounted")
    require(census, all_empty == heap.empty_bytes, "empty bytes are miscounted")
    require(census, all_empty <= heap.max_empty_bytes, "too much is idle")
