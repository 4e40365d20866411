# cython: cdivision=True
"""The addresses that the NumPy pools have mapped, and which of them are vacant."""

from libc.stdlib cimport malloc
from posix.resource cimport RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit, rlimit

from armalloc._dropin.bins cimport BINS, bins_add, bins_remove, first_below, next_smaller
from armalloc._dropin.block cimport (
    CLAIMED,
    TAKEN,
    VACANT,
    bit,
    drop_node,
    end_of,
    new_node,
    round_down,
    round_up,
    split_block,
    unchain,
)
from armalloc._native.pages cimport map_addresses, map_heap, page_size, unmap_pages
from armalloc._native.spinlock cimport assign_lock


cdef enum:
    NODE_STOCK = 8
    ROOM_BITS = 35  # a new frontier starts 32 GiB below the process's other mappings
    ROOMS_TO_TRY = 4
    # Linux allows a process 65,530 mappings by default. At worst each granule that moves becomes
    # one, and so does each chain.
    MOST_GRANULES = 16384
    MOST_CHAINS = 256
    LARGE_VACANCY = 32 << 20  # smaller ones stay mapped, for reuse

space.mutex, space.page = assign_lock(), page_size()


cdef bint mappings_to_spare() noexcept nogil:
    return space.mapped // GRANULE < MOST_GRANULES


# Metadata

cdef bint stock_nodes() noexcept nogil:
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


cdef Block* split_at(Block* block, uint64_t address) noexcept nogil:
    cdef Block* upper = new_node(&space.spare_nodes, NULL, address)
    split_block(block, upper)
    upper.owner, upper.huge, upper.fresh = block.owner, block.huge, block.fresh
    if space.top == block:
        space.top = upper
    return upper


cdef void join_above(Block* block) noexcept nogil:
    if space.top == block.above:
        space.top = block
    block.size += block.above.size
    unchain(&space.spare_nodes, block.above)


cdef Block* take_vacancy(Block* block, uint64_t start, uint64_t end) noexcept nogil:
    bins_remove(&space.vacancies, block)
    if start > block.offset:
        block = split_at(block, start)
        bins_add(&space.vacancies, block.below)
    if end < end_of(block):
        bins_add(&space.vacancies, split_at(block, end))
    block.state = CLAIMED
    return block


cdef Block* make_vacant(Block* block) noexcept nogil:
    if block.above != NULL and block.above.state == VACANT:
        bins_remove(&space.vacancies, block.above)
        join_above(block)
    if block.below != NULL and block.below.state == VACANT:
        block = block.below
        bins_remove(&space.vacancies, block)
        join_above(block)
    block.state = VACANT
    bins_add(&space.vacancies, block)
    return block


cdef void forget(Block* block) noexcept nogil:
    space.chains += (block.below != NULL) + (block.above != NULL) - 1
    if block.below != NULL:
        block.below.above = NULL
    if block.above != NULL:
        block.above.below = NULL
    if space.top == block:
        space.top, space.frontier = block.below, block.offset
    space.mapped -= block.size
    drop_node(&space.spare_nodes, block)


cdef Block* new_chain(uint64_t address, uint64_t size) noexcept nogil:
    cdef Block* block = new_node(&space.spare_nodes, NULL, address)
    block.size, block.state, block.owner = size, TAKEN, NULL
    block.huge = block.fresh = False
    space.chains += 1
    space.mapped += size
    return block


# Mapping

cdef bint is_limited(int resource) noexcept nogil:
    cdef rlimit limits
    return getrlimit(resource, &limits) == 0 and limits.rlim_cur != RLIM_INFINITY


cdef Block* add_at_frontier(uint64_t address, uint64_t size) noexcept nogil:
    cdef Block* block = new_chain(address, size)
    if space.top != NULL and space.frontier == address:
        block.below, space.top.above = space.top, block
        space.chains -= 1
    space.top, space.frontier = block, address + size
    return make_vacant(block)


cdef Block* extend(uint64_t size) noexcept nogil:
    space.frugal = space.strict or is_limited(RLIMIT_AS) or is_limited(RLIMIT_DATA)
    size = round_up(size, GRANULE)
    if space.frontier == 0 or map_heap(<void*>space.frontier, size) == NULL:
        return NULL
    return add_at_frontier(space.frontier, size)


cdef Block* map_more(uint64_t size) noexcept nogil:
    cdef Block* block = extend(size)
    if block != NULL:
        return block
    # The kernel places mappings from the top down, so those well below its next one stay free.
    size = round_up(size, GRANULE)
    cdef uint64_t address = <uint64_t>map_addresses(size, 0, False)
    if address == 0:
        return NULL
    unmap_pages(<void*>address, size)
    for _ in range(ROOMS_TO_TRY):
        address = round_down(address - min(bit(ROOM_BITS), address // 4), GRANULE)
        if map_heap(<void*>address, size) != NULL:
            return add_at_frontier(address, size)
    address = <uint64_t>map_heap(NULL, size)
    return add_at_frontier(address, size) if address else NULL


# Unmapping

cdef void unmap_vacancy(Block* block) noexcept nogil:
    """A chain is split only at granules, so that there are never more mappings than those."""
    cdef uint64_t start = block.offset, end = end_of(block)
    if block.below != NULL:
        start = round_up(start, GRANULE)
    if block.above != NULL:
        end = round_down(end, GRANULE)
    if start < end and stock_nodes() and unmap_pages(<void*>start, end - start):
        forget(take_vacancy(block, start, end))


cdef void unmap_if_worthwhile(Block* vacancy) noexcept nogil:
    cdef int neighbours = (vacancy.below != NULL) + (vacancy.above != NULL)
    if neighbours == 0 or (space.frugal and mappings_to_spare()):
        unmap_vacancy(vacancy)
    elif vacancy.size >= LARGE_VACANCY and (neighbours == 1 or space.chains < MOST_CHAINS):
        unmap_vacancy(vacancy)


cdef void unmap_vacancies(bint urgent) noexcept nogil:
    if space.top != NULL and space.top.state == VACANT:
        unmap_vacancy(space.top)
    cdef uint64_t least = GRANULE if urgent or space.frugal else LARGE_VACANCY
    cdef Block* following = first_below(&space.vacancies, BINS)
    cdef Block* block
    while following != NULL and following.size >= least:
        block, following = following, next_smaller(&space.vacancies, following)
        if urgent:
            unmap_vacancy(block)
        else:
            unmap_if_worthwhile(block)
