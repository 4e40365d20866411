from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block


# A sub-buffer of a region, kept for the next block of the same offset and size. Whoever owns that
# block owns the cut, so a cut needs no lock.
cdef class Cut:
    cdef readonly object cutter
    cdef readonly uint64_t offset
    cdef readonly uint64_t size
    cdef object owner  # the pool's own reference to the sub-buffer
    cdef void* mem
    cdef unsigned references  # the driver's count while only the pool holds it
    cdef bint by_map_count  # queued commands raise that count too, so ask the driver for maps
    cdef public bint exposed  # the program read `int_ptr` in this loan, so it may have a handle
    cdef bint broken  # someone released a wrapper behind the pool's back
    cdef list parts  # (sub-buffer, count at rest) for each get_sub_region
    cdef Py_ssize_t prune_at
    cdef Block* block
    cdef bint empty  # it stands for a request of no bytes
    cdef object core  # set only while lent, so that idle cuts make no cycle
    cdef void (*on_return)(Cut) noexcept

    cdef object lend(self)
    cdef bint is_shared(self) except -1

cdef long count_references(void* mem) except -1
