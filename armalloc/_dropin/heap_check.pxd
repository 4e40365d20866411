from libc.stdint cimport uint64_t

from armalloc._dropin.heap cimport Heap


cdef struct Census:
    uint64_t regions
    uint64_t idle_blocks
    uint64_t largest_hole
    uint64_t taken_blocks
    const char* fault  # a broken invariant, or NULL

# Walks the whole heap. The caller locks.
cdef Census take_census(Heap* heap) noexcept nogil
