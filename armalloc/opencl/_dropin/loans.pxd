from libc.stdint cimport uint64_t

from armalloc._dropin.heap cimport Block


# A sub-buffer of a region, kept for the next block of the same offset and size. Whoever owns that
# block owns the cut, so a cut needs no lock.
cdef class Cut:
    cdef object cutter
    cdef uint64_t offset
    cdef uint64_t size
    cdef object owner  # the pool's own reference to the sub-buffer
    cdef void* mem
    cdef unsigned references  # the driver's count while only the pool and its wrappers hold it
    cdef bint by_map_count  # queued commands raise that count too, so ask the driver for maps
    cdef bint exposed  # the program read `int_ptr` in this loan, so it may have made a handle
    cdef bint broken  # someone released a wrapper behind the pool's back
    cdef object spare  # a wrapper that nothing else refers to
    cdef object released  # a wrapper that the program released, and may still refer to
    cdef tuple size_and_hash  # what a released wrapper still tells
    cdef list parts  # (sub-buffer, count at rest) for each get_sub_region
    cdef Py_ssize_t prune_at
    cdef Block* block
    cdef bint empty  # it stands for a request of no bytes
    cdef object core  # set only while lent, so that idle cuts make no cycle
    cdef void (*on_return)(Cut) noexcept

    cdef object lend(self)
    cdef object new_wrapper(self)
    cdef int keep_released(self, wrapper) except -1
    cdef object make_part(self, origin, size, flags)
    cdef bint is_shared(self) except -1

cdef Cut new_cut(cutter, uint64_t offset, uint64_t size)
