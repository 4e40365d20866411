# Allocates offsets within regions that the core supplies. Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.bins cimport Bins
from armalloc._dropin.block cimport Block, HeapRegion, bit, level_of, round_up


cdef enum:
    CLASS_BITS = 6  # 64 size classes to each power of two, so rounding adds under 1/64
    CLASS_MASK = (1 << CLASS_BITS) - 1
    FILTER_BITS = 10

# The kinds of region. The blocks of the first two tile it, from `first` through `above`.
cdef enum:
    SMALL  # made for requests under 32 KiB, so that those pin no large region
    LARGE
    DRAINING  # it takes no new blocks, and is returned when its last block is freed

cdef struct Heap:
    uint64_t granule  # a power of two that divides every offset and size
    uint64_t regions_made
    uint64_t held  # bytes of the regions in `busy` and `empty`
    uint64_t held_by_kind[DRAINING + 1]
    uint64_t empty_bytes
    uint64_t max_empty_bytes
    uint64_t taken  # bytes of the blocks that are not holes
    uint64_t most_taken
    int replacements  # that are left; at 0 the program counts as repeating itself
    int shrinks  # that are left. A new pair of sizes resets both
    bint is_shrinking  # it has returned its empty regions, and has yet to take one in their place
    HeapRegion busy  # heads of two rings; the longest empty comes first
    HeapRegion empty
    HeapRegion* returned  # a chain of regions for the core to close
    Block* spare_nodes
    Bins holes[DRAINING]  # of each kind
    uint64_t last_size
    uint64_t pair_count
    uint64_t pairs_seen[1 << FILTER_BITS]  # a Bloom filter of successive requests' size classes

cdef Heap* heap_new(uint64_t granule, uint64_t max_empty_bytes) noexcept nogil
# Every region must have been returned.
cdef void heap_delete(Heap* heap) noexcept nogil

# Each of these gives NULL where it finds no room.
cdef Block* heap_fit(Heap* heap, uint64_t size) noexcept nogil
cdef Block* heap_fit_tightly(Heap* heap, uint64_t size, bint anywhere) noexcept nogil
cdef Block* heap_grow(Heap* heap, HeapRegion* region, uint64_t size) noexcept nogil

cdef void heap_give(Heap* heap, Block* block) noexcept nogil

cdef uint64_t heap_tight_size(Heap* heap, uint64_t size) noexcept nogil
cdef uint64_t heap_prepare_growth(
    Heap* heap, uint64_t size, uint64_t limit, uint64_t largest
) noexcept nogil
cdef void heap_divide(Heap* heap, Block* lower, Block* upper) noexcept nogil
cdef void heap_drain(Heap* heap, HeapRegion* region) noexcept nogil
cdef void heap_trim(Heap* heap) noexcept nogil
cdef void heap_return(Heap* heap, HeapRegion* region) noexcept nogil


cdef inline int class_of(uint64_t size) noexcept nogil:
    cdef int level = level_of(size)
    return level << CLASS_BITS | (size >> (level - CLASS_BITS)) & CLASS_MASK


cdef inline uint64_t class_size(Heap* heap, uint64_t size) noexcept nogil:
    """A request, rounded up to its size class, so that similar requests fit each other's holes."""
    size = round_up(size, heap.granule)
    return round_up(size, bit(level_of(size) - CLASS_BITS))
