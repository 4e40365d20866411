from libc.stdint cimport int32_t


cdef class Fence:
    cdef tuple queues
    cdef void** markers
    cdef Py_ssize_t count  # of the markers
    cdef Py_ssize_t reached  # so many of them are known to be complete
    cdef int32_t failure  # the status of the first marker that failed, or 0
    cdef object drain  # after a failure, the thread that waits in the markers' place
    cdef readonly double waited  # seconds spent in waits that ran out

    cpdef bint has_passed(self) except -1
    cpdef bint wait(self, double seconds) except -1

cpdef bint is_complete(event) except -1
cpdef finish(queue)
