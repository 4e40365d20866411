cimport cython
from libc.stdint cimport int64_t

from armalloc.memory._view cimport View


cdef enum Holder:
    NOBODY
    CALLER  # through lock_pool
    GROUP


@cython.final
cdef class ViewTable:
    cdef int64_t version  # of the lifetimes that was planned
    cdef list views  # by tensor; None until first used
    cdef tuple lives
    cdef tuple regions
    cdef object placement

    cdef View make_view(self, Py_ssize_t index)
    cdef list renew_views(self)


cdef class PlannedPool:
    cdef readonly tuple regions
    cdef list tables  # by lifetimes number; None for a group that was not planned
    # Its PoolManager's critical section guards these five.
    cdef bint registered
    cdef Holder holder
    cdef void* next_free
    cdef unsigned long block_thread  # whose `with` block holds it, or 0
    cdef unsigned block_forks  # the process's fork count when that block began
    # Only its holder touches these three.
    cdef object order
    cdef object asked_queue  # what the last holder asked for: the same object needs no ordering
    cdef object queue


cdef class PoolManager:
    # The critical section guards all three, and runs no Python code, so neither the garbage
    # collector nor a signal handler can enter it. A pool is free only while nobody waits.
    cdef list pools  # never replaced, so that its length may be read from outside
    cdef void* top_free  # a stack of pools, borrowed from `pools`
    cdef list waiters

    cdef PlannedPool take(self, timeout, Holder holder, bint as_block)
    cdef void give_back(self, PlannedPool pool) noexcept
    cdef PlannedPool wait(self, waiter, double seconds)
    cdef bint waits_for_itself(self) noexcept
    cdef int require_all_free(self, str action) except -1


cdef unsigned fork_count() noexcept


cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() noexcept nogil


# Call these in the manager's critical section. They pass bare pointers, to count no references.

cdef inline void* pop_free(PoolManager manager, Holder holder) noexcept:
    """A pool must be free."""
    cdef void* pool = manager.top_free
    manager.top_free = (<PlannedPool>pool).next_free
    (<PlannedPool>pool).holder = holder
    return pool


cdef inline void push_free(PoolManager manager, void* pool) noexcept:
    """Nobody may be waiting."""
    (<PlannedPool>pool).block_thread = 0
    (<PlannedPool>pool).holder = NOBODY
    (<PlannedPool>pool).next_free = manager.top_free
    manager.top_free = pool


cdef inline void mark_block(void* pool) noexcept:
    (<PlannedPool>pool).block_thread = PyThread_get_thread_ident()
    (<PlannedPool>pool).block_forks = fork_count()
