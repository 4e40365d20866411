# Blocks in bins by size, with a bitmap. Small, since a program may have thousands of pools.
# Each bin is a list here; `hole_tree.pxd` keeps a tree in each instead.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport (
    Block,
    State,
    bit,
    level_of,
    lowest_bit,
    push_block,
    remove_block,
)


cdef enum:
    LEAST_LEVEL = 6  # no block is under 64 bytes
    STEP_BITS = 3
    WORDS = 4
    BINS = 64 * WORDS  # the last takes all that are 240 GiB or more
    BIN_SEARCH = 8  # blocks to look at in one bin

# All zeros is empty. A bit is set exactly where its list has blocks.
cdef struct Bins:
    uint64_t bytes
    uint64_t bits[WORDS]
    Block* lists[BINS]


cdef inline int bin_of(uint64_t size) noexcept nogil:
    cdef int level = level_of(size), step = (size >> (level - STEP_BITS)) & (bit(STEP_BITS) - 1)
    return min((level - LEAST_LEVEL) << STEP_BITS | step, BINS - 1)


cdef inline void bins_add(Bins* bins, Block* block) noexcept nogil:
    cdef int index = bin_of(block.size)
    push_block(&bins.lists[index], block)
    bins.bits[index >> 6] |= bit(index & 63)
    bins.bytes += block.size


cdef inline void bins_remove(Bins* bins, Block* block) noexcept nogil:
    cdef int index = bin_of(block.size)
    remove_block(&bins.lists[index], block)
    if bins.lists[index] == NULL:
        bins.bits[index >> 6] &= ~bit(index & 63)
    bins.bytes -= block.size


cdef inline Block* first_from(Bins* bins, int index) noexcept nogil:
    """The first block of the lowest list, from `index` up, that has one."""
    cdef uint64_t word
    while index < BINS:
        word = bins.bits[index >> 6] >> (index & 63)
        if word:
            return bins.lists[index + lowest_bit(word)]
        index = (index | 63) + 1
    return NULL


cdef inline Block* first_below(Bins* bins, int index) noexcept nogil:
    """The first block of the highest list, under `index`, that has one."""
    cdef uint64_t word
    while index > 0:
        index -= 1
        word = bins.bits[index >> 6] << (63 - (index & 63))
        if word:
            return bins.lists[index - 63 + level_of(word)]
        index &= ~63
    return NULL


cdef inline Block* next_larger(Bins* bins, Block* block) noexcept nogil:
    return block.next if block.next != NULL else first_from(bins, bin_of(block.size) + 1)


cdef inline Block* next_smaller(Bins* bins, Block* block) noexcept nogil:
    return block.next if block.next != NULL else first_below(bins, bin_of(block.size))


cdef inline Block* good_fit(Bins* bins, uint64_t size, size_t search) noexcept nogil:
    """The best among the first few of the size's own bin, or else one of the next bin."""
    cdef int index = bin_of(size)
    cdef Block* best = NULL
    cdef Block* block = bins.lists[index]
    while block != NULL and search:
        if block.size == size:
            return block
        if block.size > size and (best == NULL or block.size < best.size):
            best = block
        block, search = block.next, search - 1
    return best if best != NULL else first_from(bins, index + 1)


cdef inline bint check_bins(Bins* bins, State state) noexcept nogil:
    """Whether the lists, the bitmap and the total agree, and all blocks are in this state."""
    cdef uint64_t total = 0
    cdef Block* block
    cdef int index
    for index in range(BINS):
        block = bins.lists[index]
        if (block != NULL) != (bins.bits[index >> 6] & bit(index & 63) != 0):
            return False
        while block != NULL:
            if block.state != state or bin_of(block.size) != index:
                return False
            if block.next != NULL and block.next.previous != block:
                return False
            total, block = total + block.size, block.next
    return total == bins.bytes
