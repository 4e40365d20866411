from libc.stdint cimport uint64_t


cdef struct Range:
    char* address
    size_t size
    const uint64_t* users  # the contents matter only while this is not 0; NULL if they always do
    char* copy  # during a fork
    Range* previous
    Range* next


cdef class ForkCopy:
    cdef Range range
    cdef object owner
    cdef bint is_inherited(self) noexcept nogil


cdef unsigned count_forks() noexcept nogil
