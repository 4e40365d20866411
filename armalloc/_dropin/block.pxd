# The metadata of a range of memory, shared by both heaps. It is stored outside that memory.

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc


cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long) nogil
    int lowest_bit "__builtin_ctzll"(unsigned long long) nogil

cdef enum:
    SIZE_BITS = 56  # larger requests are refused, so that no sum overflows
    LARGE_ALIGNMENT = 512  # of every block from 32 KiB up, which suits any device

cdef enum State:
    HOLE  # idle memory
    TAKEN
    VACANT  # addresses with no pages under them
    CLAIMED  # vacant, and about to be filled

cdef struct HeapRegion:
    void* handle  # set by the core that opened the region
    char* address  # where the host sees it, if it does
    uint64_t size
    uint64_t serial  # rises with each region that a heap takes
    uint64_t users  # blocks that are not holes
    int kind
    bint retired  # the heap returns it to the driver as soon as it is empty
    Block* first  # the lowest block
    HeapRegion* previous
    HeapRegion* next

# Neighbours in memory form a chain through `below` and `above`, in which no two holes touch.
cdef struct Block:
    HeapRegion* region  # NULL in a heap of pages, where the offset is the address
    uint64_t offset
    uint64_t size
    Block* below
    Block* above
    Block* previous  # these two link a list or tree of holes; while TAKEN they are the taker's
    Block* next
    State state
    # For a heap of pages:
    bint huge  # huge pages were asked for
    bint fresh  # the heap grew for it, so its pages may never have been touched
    void* owner  # the holdings that it is part of, or NULL
    Block* older  # these two link a pool's holes by their last use
    Block* newer
    # For the core that allocated it:
    uint64_t requested
    uint64_t tick  # the position of its allocation in the pass log, or 0 if it was not logged
    void* arena  # the arena that contains this suballocation, or NULL


cdef inline uint64_t bit(int index) noexcept nogil:
    return <uint64_t>1 << index


cdef inline int level_of(uint64_t size) noexcept nogil:
    return 63 - leading_zeros(size)


cdef inline uint64_t round_down(uint64_t size, uint64_t unit) noexcept nogil:
    return size & ~(unit - 1)


cdef inline uint64_t round_up(uint64_t size, uint64_t unit) noexcept nogil:
    return round_down(size + unit - 1, unit)


cdef inline uint64_t end_of(Block* block) noexcept nogil:
    return block.offset + block.size


cdef inline char* address_of(Block* block) noexcept nogil:
    return <char*>block.offset if block.region == NULL else block.region.address + block.offset


cdef inline Block* new_node(Block** spares, HeapRegion* region, uint64_t offset) noexcept nogil:
    cdef Block* block = spares[0]
    if block != NULL:
        spares[0] = block.next
    else:
        block = <Block*>malloc(sizeof(Block))
        if block == NULL:
            return NULL
    block.region, block.offset = region, offset
    block.below = block.above = NULL
    block.arena = NULL
    return block


cdef inline void drop_node(Block** spares, Block* block) noexcept nogil:
    block.state = HOLE
    block.next = spares[0]
    spares[0] = block


cdef inline void free_nodes(Block** spares) noexcept nogil:
    cdef Block* block
    while spares[0] != NULL:
        block = spares[0]
        spares[0] = block.next
        free(block)


cdef inline void split_block(Block* lower, Block* upper) noexcept nogil:
    """Give a new node the part of `lower` that starts at its offset."""
    upper.size, upper.state = end_of(lower) - upper.offset, lower.state
    upper.below, upper.above = lower, lower.above
    if upper.above != NULL:
        upper.above.below = upper
    lower.size, lower.above = lower.size - upper.size, upper


cdef inline void unchain(Block** spares, Block* block) noexcept nogil:
    """Drop a node whose bytes now belong to a neighbour."""
    if block.below != NULL:
        block.below.above = block.above
    if block.above != NULL:
        block.above.below = block.below
    drop_node(spares, block)


cdef inline void absorb_above(Block** spares, Block* block) noexcept nogil:
    block.size += block.above.size
    unchain(spares, block.above)


cdef inline void push_block(Block** head, Block* block) noexcept nogil:
    block.previous, block.next = NULL, head[0]
    if block.next != NULL:
        block.next.previous = block
    head[0] = block


cdef inline void remove_block(Block** head, Block* block) noexcept nogil:
    if block.next != NULL:
        block.next.previous = block.previous
    if block.previous != NULL:
        block.previous.next = block.next
    else:
        head[0] = block.next
