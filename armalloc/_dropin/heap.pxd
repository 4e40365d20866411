# Offsets within regions that someone else supplies. Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport QUICK, TAKEN, Block, HeapRegion, bit, level_of, round_up


cdef enum:
    STEP_BITS = 6  # 64 size classes to each power of two, so rounding adds under 1/64
    STEP_MASK = (1 << STEP_BITS) - 1
    LEVELS = 58
    TIERS = 8
    SEALED = TIERS  # the tier of a region that serves no more, and goes with its last block
    QUICK_CLASSES = 9  # blocks of up to 8 granules are kept whole, for the next request
    QUICK_DEPTH = 16
    RECENT_GROWTHS = 32

# The blocks of a region tile it, from `first` through `above`. Those of a sealed region are not
# chained, and leave no holes.

# Regions made for requests of like size. A request looks in its own tier and the next, so a
# block pins no region that dwarfs it. A bit is set exactly where the bin or level has holes.
cdef struct Tier:
    uint64_t level_bits
    uint64_t step_bits[LEVELS]
    Block* bins[LEVELS << STEP_BITS]
    uint64_t held
    uint64_t empty  # bytes of regions with no users
    bint evicted  # it lost regions to another tier's growth
    bint recurs  # and then had to grow again

cdef struct Heap:
    uint64_t granule  # a power of two that divides every offset and size
    int granule_bits
    uint64_t held  # bytes of the regions in `busy` and `empty`
    uint64_t empty_bytes
    uint64_t max_empty_bytes
    uint64_t taken  # bytes of the blocks that are not holes
    uint64_t most_taken
    int swaps  # times that it may yet return regions to keep its budget
    int oldest_growth
    uint64_t recent_growths[RECENT_GROWTHS]  # a ring of the requests that it grew for, all unlike
    HeapRegion busy  # heads of two rings; the longest empty comes first
    HeapRegion empty
    HeapRegion* returned  # a chain of regions for the supplier to take back
    Block* spare_nodes
    Block* quick[QUICK_CLASSES]
    int quick_count[QUICK_CLASSES]
    int quick_depth
    Tier tiers[TIERS]

cdef Heap* heap_new(uint64_t granule, uint64_t max_empty_bytes) noexcept nogil
# Every region must have been returned.
cdef void heap_delete(Heap* heap) noexcept nogil

# Each of these gives NULL where it finds no room.
cdef Block* heap_fit(Heap* heap, uint64_t size) noexcept nogil
cdef Block* heap_fit_tightly(Heap* heap, uint64_t size, bint any_tier) noexcept nogil
cdef Block* heap_grow(Heap* heap, HeapRegion* region, uint64_t size) noexcept nogil
# False, with nothing changed, for a block that is not taken.
cdef bint heap_merge(Heap* heap, Block* block) noexcept nogil

cdef uint64_t heap_tight_size(Heap* heap, uint64_t size) noexcept nogil
cdef uint64_t heap_prepare_growth(Heap* heap, uint64_t size) noexcept nogil
cdef void heap_divide(Heap* heap, Block* lower, Block* upper) noexcept nogil
cdef void heap_keep_at_most(Heap* heap, uint64_t max_empty_bytes) noexcept nogil
cdef void heap_seal(Heap* heap, HeapRegion* region) noexcept nogil
cdef void heap_flush(Heap* heap) noexcept nogil
cdef void heap_trim(Heap* heap) noexcept nogil
cdef void heap_return(Heap* heap, HeapRegion* region) noexcept nogil


cdef inline int bin_of(uint64_t size) noexcept nogil:
    cdef int level = level_of(size)
    return level << STEP_BITS | (size >> (level - STEP_BITS)) & STEP_MASK


cdef inline uint64_t class_size(Heap* heap, uint64_t size) noexcept nogil:
    """The least size, from `size` up, that starts a bin: every hole of that bin fits it."""
    size = round_up(size, heap.granule)
    return round_up(size, bit(level_of(size) - STEP_BITS))


cdef inline Block* heap_take(Heap* heap, uint64_t size) noexcept nogil:
    cdef uint64_t granules = (size + heap.granule - 1) >> heap.granule_bits
    if granules >= QUICK_CLASSES or heap.quick[granules] == NULL:
        return heap_fit(heap, size)
    cdef Block* block = heap.quick[granules]
    heap.quick[granules] = block.next
    heap.quick_count[granules] -= 1
    block.state = TAKEN
    return block


cdef inline bint heap_give(Heap* heap, Block* block) noexcept nogil:
    cdef uint64_t granules = block.size >> heap.granule_bits
    if (
        granules >= QUICK_CLASSES
        or heap.quick_count[granules] >= heap.quick_depth
        or block.region.tier != 0
        or block.state != TAKEN
    ):
        return heap_merge(heap, block)
    block.state = QUICK
    block.next = heap.quick[granules]
    heap.quick[granules] = block
    heap.quick_count[granules] += 1
    return True
