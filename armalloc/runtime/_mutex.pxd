cimport cython


@cython.final
cdef class Ticket:
    cdef unsigned long thread  # 0 until a thread waits with it
    cdef set worker_threads  # of a submitted run: the threads that may wait with it; or None
    cdef unsigned forks  # the process's fork count when it was made
    cdef bint is_ready
    cdef object gate  # the lock that its thread sleeps on, or None


@cython.final
cdef class Mutex:
    cdef str what
    cdef list tickets  # oldest first, and the first holds the mutex. The critical section guards it
    cdef object __weakref__

    cdef Ticket enqueue(self, bint for_this_thread, bint is_ready)
    cdef int wait(self, Ticket ticket, double deadline, bint only_until_ready) except -1
    cdef int set_ready(self, Ticket ticket) except -1
    cdef int leave(self, Ticket ticket) except -1
    cdef Ticket held_ticket(self)
    cdef bint is_next(self, Ticket ticket, bint only_until_ready) except -1
    cdef int wake(self) except -1


cdef double deadline_after(timeout) except -1
cdef object seconds_until(double deadline)
