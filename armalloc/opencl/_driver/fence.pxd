from libc.stdint cimport int32_t
from posix.time cimport timespec


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)
    int sem_timedwait(sem_t*, const timespec*)

cdef void sleep_on(sem_t* semaphore, double seconds) noexcept nogil


cdef class Fence:
    cdef tuple queues
    cdef void** markers
    cdef Py_ssize_t count  # of the markers
    cdef Py_ssize_t reached  # so many of them are known to be complete
    cdef int32_t failure  # the status of the first marker that failed, or 0
    cdef object drain  # after a failure, the thread that waits in the markers' place
    cdef bint rings  # its one marker posts `marker_ended`, so a wait need not poll
    cdef readonly double waited  # seconds spent in waits that ran out

    cpdef bint has_passed(self) except -1
    cpdef bint wait(self, double seconds) except -1

cpdef bint is_complete(event) except -1
cpdef finish(queue)
cdef bint hears_signals() noexcept
cdef int finish_at(queue, void* event) except -1
