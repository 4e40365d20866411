# Holes ordered by size, then by the age of their region, then by offset. Needs no GIL; the caller
# locks.
#
# With a total order, the best fit depends only on which blocks are taken, and not on the order in
# which the others were freed. So each pass of a loop gets the same places, and needs no new
# sub-buffers. Plain lists would hand out equal holes in a new order on every pass.
#
# Each size bin is a treap: `previous` and `next` are a hole's subtrees, and no hole has a higher
# priority than its parent. A call takes logarithmic time in the holes of one bin, on average.

from libc.stdint cimport uint64_t, uintptr_t

from armalloc._dropin.bins cimport Bins, bin_of, first_from
from armalloc._dropin.block cimport Block, bit


cdef inline uint64_t priority_of(Block* hole) noexcept nogil:
    cdef uint64_t mixed = <uint64_t><uintptr_t>hole * 0x9E3779B97F4A7C15ULL
    return (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ULL


cdef inline bint precedes(Block* hole, Block* other) noexcept nogil:
    if hole.size != other.size:
        return hole.size < other.size
    if hole.region != other.region:
        return hole.region.serial < other.region.serial
    return hole.offset < other.offset


cdef inline Block* best_fit(Bins* bins, uint64_t size) noexcept nogil:
    """The first hole of at least `size` bytes, or NULL."""
    cdef int index = bin_of(size)
    cdef Block* best = first_fit(bins.lists[index], size)
    return best if best != NULL else first_fit(first_from(bins, index + 1), size)


cdef inline Block* first_fit(Block* tree, uint64_t size) noexcept nogil:
    cdef Block* best = NULL
    while tree != NULL:
        if tree.size >= size:
            best, tree = tree, tree.previous
        else:
            tree = tree.next
    return best


cdef inline void tree_add(Bins* bins, Block* hole) noexcept nogil:
    cdef int index = bin_of(hole.size)
    cdef Block** link = &bins.lists[index]
    bins.bits[index >> 6] |= bit(index & 63)
    while link[0] != NULL and priority_of(link[0]) > priority_of(hole):
        link = &link[0].previous if precedes(hole, link[0]) else &link[0].next
    # The hole takes this subtree's place, and splits it in two.
    cdef Block* rest = link[0]
    cdef Block** before = &hole.previous
    cdef Block** after = &hole.next
    link[0] = hole
    while rest != NULL:
        if precedes(rest, hole):
            before[0] = rest
            before, rest = &rest.next, rest.next
        else:
            after[0] = rest
            after, rest = &rest.previous, rest.previous
    before[0] = after[0] = NULL


cdef inline void tree_remove(Bins* bins, Block* hole) noexcept nogil:
    cdef int index = bin_of(hole.size)
    cdef Block** link = &bins.lists[index]
    while link[0] != hole:
        link = &link[0].previous if precedes(hole, link[0]) else &link[0].next
    # Its two subtrees merge in its place.
    cdef Block* before = hole.previous
    cdef Block* after = hole.next
    while before != NULL and after != NULL:
        if priority_of(before) > priority_of(after):
            link[0] = before
            link, before = &before.next, before.next
        else:
            link[0] = after
            link, after = &after.previous, after.previous
    link[0] = before if before != NULL else after
    bins.bits[index >> 6] &= ~(<uint64_t>(bins.lists[index] == NULL) << (index & 63))
