# cython: cdivision=True
"""The addresses that a pool has mapped, and which of them have pages."""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from posix.resource cimport RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit, rlimit
from posix.stdlib cimport posix_memalign

from armalloc._dropin.block cimport (
    CLAIMED,
    HOLE,
    TAKEN,
    VACANT,
    drop_node,
    end_of,
    new_node,
    round_down,
    round_up,
    split_block,
    unchain,
)
from armalloc._native.pages cimport (
    HUGE_FROM,
    advise_huge_pages,
    discard_pages,
    make_usable,
    map_addresses,
    unmap_pages,
)
from armalloc.numpy._pages.bins cimport BINS, bins_add, bins_remove, first_below, next_smaller


cdef extern from *:
    """
    #define add_atomically(counter, amount) __atomic_add_fetch(counter, amount, __ATOMIC_RELAXED)
    """
    int64_t add_atomically(int64_t* counter, int64_t amount) nogil

cdef enum:
    NODE_STOCK = 8
    SMALL_POOL = 1 << 20  # so small a pool has neither a frontier nor huge pages
    LEAST_MAPPING = 256 << 10
    LEAST_FRONTIER = 256 << 20
    FRUGAL_FRONTIER = 16 << 20
    # These two are for the whole process, which may have thousands of pools, 39 bits of addresses
    # and, as Linux has by default, 65,530 mappings. At worst, each granule becomes one.
    MOST_FRONTIERS = 32
    MOST_GRANULES = 16384

cdef int64_t frontiers = 0
cdef int64_t mapped_by_all = 0


cdef bint mappings_to_spare() noexcept nogil:
    return add_atomically(&mapped_by_all, 0) // GRANULE < MOST_GRANULES


cdef inline void count_mapped(Space* space, int64_t change) noexcept nogil:
    space.mapped += change
    add_atomically(&mapped_by_all, change)


# The books

cdef inline Bins* bins_for(Space* space, State state) noexcept nogil:
    return &space.holes if state == HOLE else &space.vacancies


cdef bint stock_nodes(Space* space) noexcept nogil:
    cdef Block* node = space.spare_nodes
    cdef int count = 0
    while node != NULL and count < NODE_STOCK:
        node, count = node.next, count + 1
    for _ in range(NODE_STOCK - count):
        node = <Block*>malloc(sizeof(Block))
        if node == NULL:
            return False
        drop_node(&space.spare_nodes, node)
    return True


cdef Block* split_at(Space* space, Block* block, uint64_t address) noexcept nogil:
    cdef Block* upper = new_node(&space.spare_nodes, NULL, address)
    split_block(block, upper)
    if space.top == block:
        space.top = upper
    return upper


cdef void join_above(Space* space, Block* block) noexcept nogil:
    if space.top == block.above:
        space.top = block
    block.size += block.above.size
    unchain(&space.spare_nodes, block.above)


cdef Block* isolate(Space* space, Block* block, uint64_t start, uint64_t end) noexcept nogil:
    cdef Bins* bins = bins_for(space, block.state)
    bins_remove(bins, block)
    if start > block.offset:
        block = split_at(space, block, start)
        bins_add(bins, block.below)
    if end < end_of(block):
        bins_add(bins, split_at(space, block, end))
    block.state = TAKEN if block.state == HOLE else CLAIMED
    return block


cdef Block* settle(Space* space, Block* block, State state) noexcept nogil:
    cdef Bins* bins = bins_for(space, state)
    if block.above != NULL and block.above.state == state:
        bins_remove(bins, block.above)
        join_above(space, block)
    if block.below != NULL and block.below.state == state:
        block = block.below
        bins_remove(bins, block)
        join_above(space, block)
    block.state = state
    bins_add(bins, block)
    return block


cdef void cut_out(Space* space, Block* block) noexcept nogil:
    space.chains += (block.below != NULL) + (block.above != NULL) - 1
    if block.below != NULL:
        block.below.above = NULL
    if block.above != NULL:
        block.above.below = NULL
    if space.top == block:
        space.top = NULL
    count_mapped(space, -block.size)
    drop_node(&space.spare_nodes, block)


cdef Block* new_chain(Space* space, uint64_t address, uint64_t size) noexcept nogil:
    cdef Block* block = new_node(&space.spare_nodes, NULL, address)
    block.size, block.state = size, TAKEN
    space.chains += 1
    count_mapped(space, size)
    return block


# Taking addresses

cdef bint is_limited(int resource) noexcept nogil:
    cdef rlimit limits
    return getrlimit(resource, &limits) == 0 and limits.rlim_cur != RLIM_INFINITY


cdef Block* extend(Space* space, uint64_t size) noexcept nogil:
    size = round_up(size, GRANULE)
    # Here the kernel counts the memory, and refuses what it could never provide.
    if space.frontier + size > space.frontier_end or not make_usable(<void*>space.frontier, size):
        return NULL
    cdef Block* block = new_chain(space, space.frontier, size)
    if space.top != NULL:
        block.below, space.top.above = space.top, block
        space.chains -= 1
    space.top = block
    space.frontier += size
    return settle(space, block, VACANT)


cdef Block* map_with_frontier(Space* space, uint64_t size) noexcept nogil:
    cdef uint64_t length = max(4 * (space.held + size), <uint64_t>LEAST_FRONTIER)
    if space.frugal:
        length = size + space.held // 16 + FRUGAL_FRONTIER
    length = round_up(length, GRANULE)
    drop_frontier(space)
    unmap_vacancies(space)
    if space.frontier_end:
        return NULL
    if add_atomically(&frontiers, 1) <= MOST_FRONTIERS:
        space.frontier = <uint64_t>map_addresses(length, GRANULE, False)
    if space.frontier == 0:
        add_atomically(&frontiers, -1)
        return NULL
    space.frontier_end = space.frontier + length
    if space.huge:
        advise_huge_pages(<void*>space.frontier, length)
    cdef Block* block = extend(space, size)
    if block == NULL:
        drop_frontier(space)
    return block


cdef Block* map_exactly(Space* space, uint64_t size) noexcept nogil:
    """The kernel joins such mappings with their neighbours, so small pools cost it none."""
    cdef bint huge = space.huge and size >= HUGE_FROM
    cdef void* address = map_addresses(size, GRANULE if huge and not space.frugal else 0, True)
    if address == NULL:
        return NULL
    if huge:
        advise_huge_pages(address, size)
    return settle(space, new_chain(space, <uint64_t>address, size), VACANT)


cdef Block* borrow(Space* space, uint64_t size) noexcept nogil:
    """At the kernel's limit on mappings, the C library can still grow its heap."""
    cdef void* address = NULL
    if posix_memalign(&address, space.page, size):
        return NULL
    if not discard_pages(address, size):
        free(address)
        return NULL
    cdef Block* block = new_chain(space, <uint64_t>address, size)
    block.borrowed = True
    return settle(space, block, VACANT)


cdef Block* map_more(Space* space, uint64_t size) noexcept nogil:
    cdef Block* block = extend(space, size)
    if block != NULL:
        return block
    size = round_up(max(size, <uint64_t>LEAST_MAPPING), space.page)
    space.frugal = space.strict or is_limited(RLIMIT_AS) or is_limited(RLIMIT_DATA)
    if space.reserves and space.held + size > SMALL_POOL:
        block = map_with_frontier(space, size)
    if block == NULL:
        block = map_exactly(space, size)
    return block if block != NULL else borrow(space, size)


# Giving back

cdef bint is_whole_chain(Block* block) noexcept nogil:
    return block.below == NULL and block.above == NULL


cdef void release(
    Space* space, Block* hole, uint64_t start, uint64_t end, bint unmap
) noexcept nogil:
    start, end = round_up(start, space.page), round_down(end, space.page)
    if start >= end or not stock_nodes(space):
        return
    cdef Block* block = isolate(space, hole, start, end)
    if discard_pages(<void*>start, end - start):
        space.held -= end - start
        block = settle(space, block, VACANT)
        if unmap or space.frugal or (is_whole_chain(block) and block != space.top):
            unmap_vacant(space, block)
    elif not block.borrowed and unmap_pages(<void*>start, end - start):  # as locked pages need
        space.held -= end - start
        cut_out(space, block)
    else:
        settle(space, block, HOLE)


cdef void unmap_vacant(Space* space, Block* block) noexcept nogil:
    """Cut a chain only at granules, so that there are never more mappings than those."""
    cdef uint64_t start = block.offset, end = end_of(block)
    if block.borrowed:
        if is_whole_chain(block):
            bins_remove(&space.vacancies, block)
            cut_out(space, block)
            free(<void*>start)
        return
    if block.below != NULL:
        start = round_up(start, GRANULE)
    if block.above != NULL:
        end = round_down(end, GRANULE)
    if start >= end or not stock_nodes(space):
        return
    if block.below != NULL and block.above != NULL:
        if not (mappings_to_spare() or end - start >= 32 * GRANULE):
            return
    if unmap_pages(<void*>start, end - start):
        cut_out(space, isolate(space, block, start, end))


cdef void unmap_vacancies(Space* space) noexcept nogil:
    cdef Block* following = first_below(&space.vacancies, BINS)
    cdef Block* block
    while following != NULL:
        block, following = following, next_smaller(&space.vacancies, following)
        unmap_vacant(space, block)


cdef void drop_frontier(Space* space) noexcept nogil:
    cdef uint64_t length = space.frontier_end - space.frontier
    if space.frontier_end and (length == 0 or unmap_pages(<void*>space.frontier, length)):
        space.frontier, space.frontier_end, space.top = 0, 0, NULL
        add_atomically(&frontiers, -1)
