# Where blocks lie in a space, and whence their pages come. Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block
from armalloc.numpy._pages.space cimport Space


cdef struct PageHeap:
    Space space
    uint64_t unit  # a power of two that divides every address and size
    uint64_t limit  # on the bytes taken; the bytes held may fill the last page
    uint64_t max_idle
    uint64_t peak_taken  # since the last trim
    uint64_t refills  # times that it came to hold more
    uint64_t zeros_start  # pages of the block taken last that are known to read as zeros
    uint64_t zeros_end
    bint moves  # until one fails

# `heap` is all zeros.
cdef void pages_setup(
    PageHeap* heap, uint64_t unit, uint64_t limit, uint64_t max_idle, bint huge, bint strict
) noexcept nogil
cdef void pages_keep_at_most(PageHeap* heap, uint64_t max_idle) noexcept nogil

# Each of these gives NULL where it finds no room.
cdef Block* pages_fit(PageHeap* heap, uint64_t size) noexcept nogil
cdef Block* pages_grow(PageHeap* heap, uint64_t size) noexcept nogil
cdef Block* pages_reshape(PageHeap* heap, Block* block, uint64_t size) noexcept nogil

cdef void pages_give(PageHeap* heap, Block* block) noexcept nogil
cdef void pages_trim(PageHeap* heap) noexcept nogil


cdef inline uint64_t taken_bytes(PageHeap* heap) noexcept nogil:
    return heap.space.held - heap.space.holes.bytes
