# The pages that one pool holds in the space: its taken blocks and its holes. Needs no GIL; the
# caller locks, and stocks the nodes.
#
# No two holes of one pool touch. Huge pages are asked for only inside taken blocks, so the kernel
# never fills a hole or a vacancy by itself.

from libc.stdint cimport uint64_t

from armalloc._dropin.bins cimport Bins, bins_add, bins_remove
from armalloc._dropin.block cimport HOLE, TAKEN, Block, end_of, round_down, round_up
from armalloc._native.pages cimport advise_small_pages, discard_pages, unmap_pages
from armalloc.numpy._pages.space cimport (
    GRANULE,
    forget,
    join_above,
    make_vacant,
    space,
    split_at,
    stock_nodes,
    unmap_if_worthwhile,
)


# All zeros is empty.
cdef struct Holdings:
    Bins holes
    Block* oldest  # a list, by last use, of the holes that contain a whole page
    Block* newest
    uint64_t idle  # bytes of those whole pages
    uint64_t held  # bytes of all its blocks
    uint64_t ranges  # unbroken runs of its blocks


cdef inline bint owns(Holdings* own, Block* block) noexcept nogil:
    return block != NULL and block.owner == own


cdef inline bint owns_hole(Holdings* own, Block* block) noexcept nogil:
    return owns(own, block) and block.state == HOLE


cdef inline uint64_t whole_page_bytes(Block* block) noexcept nogil:
    cdef uint64_t start = round_up(block.offset, space.page)
    return max(round_down(end_of(block), space.page), start) - start


cdef inline void adopt(Holdings* own, Block* block) noexcept nogil:
    block.owner = own
    own.held += block.size
    own.ranges += 1 - owns(own, block.below) - owns(own, block.above)


cdef inline Block* disown(Holdings* own, Block* block) noexcept nogil:
    block.owner = NULL
    own.held -= block.size
    own.ranges -= 1 - owns(own, block.below) - owns(own, block.above)
    return block


cdef inline void link_by_age(Holdings* own, Block* hole, Block* older, Block* newer) noexcept nogil:
    hole.older, hole.newer = older, newer
    (&own.oldest if older == NULL else &older.newer)[0] = hole
    (&own.newest if newer == NULL else &newer.older)[0] = hole


cdef inline void unlink_by_age(Holdings* own, Block* hole) noexcept nogil:
    (&own.oldest if hole.older == NULL else &hole.older.newer)[0] = hole.newer
    (&own.newest if hole.newer == NULL else &hole.newer.older)[0] = hole.older


cdef inline void add_hole(Holdings* own, Block* hole) noexcept nogil:
    hole.state = HOLE
    bins_add(&own.holes, hole)
    cdef uint64_t idle = whole_page_bytes(hole)
    if idle:
        own.idle += idle
        link_by_age(own, hole, own.newest, NULL)


cdef inline void remove_hole(Holdings* own, Block* hole) noexcept nogil:
    bins_remove(&own.holes, hole)
    cdef uint64_t idle = whole_page_bytes(hole)
    if idle:
        own.idle -= idle
        unlink_by_age(own, hole)


cdef inline Block* take_hole(
    Holdings* own, Block* hole, uint64_t start, uint64_t end
) noexcept nogil:
    """The part of a hole from `start` to `end`, as TAKEN."""
    remove_hole(own, hole)
    if start > hole.offset:
        hole = split_at(hole, start)
        add_hole(own, hole.below)
    if end < end_of(hole):
        add_hole(own, split_at(hole, end))
    hole.state = TAKEN
    return hole


cdef inline void end_huge_pages(Block* block) noexcept nogil:
    """The huge pages that the block has stay as they are."""
    cdef uint64_t start = round_down(block.offset, space.page)
    if block.huge:
        advise_small_pages(<void*>start, round_up(end_of(block), space.page) - start)
        block.huge = False


cdef inline Block* make_hole(Holdings* own, Block* block) noexcept nogil:
    """Make a taken block a hole, and return it merged with its neighbours."""
    end_huge_pages(block)
    if owns_hole(own, block.above):
        remove_hole(own, block.above)
        join_above(block)
    if owns_hole(own, block.below):
        block = block.below
        remove_hole(own, block)
        join_above(block)
    add_hole(own, block)
    return block


cdef inline bint release(Holdings* own, Block* hole, uint64_t start, uint64_t end) noexcept nogil:
    """Give the system the whole pages of a hole from `start` to `end`. False if it took none."""
    start = round_up(max(start, hole.offset), space.page)
    end = round_down(min(end, end_of(hole)), space.page)
    if start >= end or not stock_nodes():
        return False
    if discard_pages(<void*>start, end - start):
        unmap_if_worthwhile(make_vacant(disown(own, take_hole(own, hole, start, end))))
    elif unmap_pages(<void*>start, end - start):  # locked pages, and emulators, allow only this
        forget(disown(own, take_hole(own, hole, start, end)))
    else:
        return False
    return True


cdef inline void release_down_to(Holdings* own, uint64_t held) noexcept nogil:
    """Release the holes that have been idle longest, each from its end."""
    cdef Block* hole
    cdef uint64_t start, end
    while own.held > held and own.oldest != NULL:
        hole = own.oldest
        start, end = round_up(hole.offset, space.page), round_down(end_of(hole), space.page)
        if own.held - held >= end - start or round_down(end - (own.held - held), GRANULE) <= start:
            if not release(own, hole, start, end):
                return
        elif release(own, hole, round_down(end - (own.held - held), GRANULE), end):
            unlink_by_age(own, hole)  # what is left of it is as old as it was
            link_by_age(own, hole, NULL, own.oldest)
        else:
            return
