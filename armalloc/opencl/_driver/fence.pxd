cdef class Fence:
    cdef void** markers
    cdef Py_ssize_t count
    cdef bint overdue  # a wait for it has run out of time

    cdef bint has_passed(self) except -1
    cdef bint wait(self, double seconds) except -1
