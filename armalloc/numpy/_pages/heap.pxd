# Where a pool's blocks lie in the space, and where their pages come from. Needs no GIL; the caller
# locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block
from armalloc.numpy._pages.holdings cimport Holdings


cdef enum:
    # The C library maps every block of this size afresh, so untouched pages cost NumPy nothing.
    ALWAYS_FRESH = 32 << 20

cdef struct PageHeap:
    Holdings own
    uint64_t unit  # a power of two that divides every address and size
    uint64_t limit  # on the bytes taken; the bytes held may fill the last page
    uint64_t max_idle
    uint64_t peak_used  # the most bytes of pages that taken blocks have been on
    uint64_t discarded_size  # of the last large block that was freed mostly untouched
    uint64_t refills  # times that it came to hold more
    uint64_t zeros_start  # pages of the block taken last that are known to read as zeros
    uint64_t zeros_end
    bint huge  # large blocks ask for huge pages
    bint moves  # it moves pages, until a move fails

# `heap` is all zeros.
cdef void pages_setup(
    PageHeap* heap, uint64_t unit, uint64_t limit, uint64_t max_idle, bint huge
) noexcept nogil

# Each of these gives NULL where it finds no room.
cdef Block* pages_fit(PageHeap* heap, uint64_t size) noexcept nogil
cdef Block* pages_grow(PageHeap* heap, uint64_t size) noexcept nogil
cdef Block* pages_reshape(PageHeap* heap, Block* block, uint64_t size) noexcept nogil

cdef void pages_give(PageHeap* heap, Block* block) noexcept nogil
cdef void pages_trim(PageHeap* heap) noexcept nogil
# For a taken block that has untouched pages. Its taker needs no lock for this.
cdef void ask_for_huge_pages(PageHeap* heap, Block* block) noexcept nogil


cdef inline uint64_t taken_bytes(PageHeap* heap) noexcept nogil:
    return heap.own.held - heap.own.holes.bytes
