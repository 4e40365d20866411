cimport cython
from cpython.ref cimport Py_REFCNT
from libc.stdint cimport int64_t, uint64_t

from armalloc.memory._view cimport View


cdef enum Holder:
    NOBODY
    CALLER  # through lock_pool
    GROUP


@cython.final
cdef class ViewEntry:
    cdef View view
    cdef uint64_t checked_acquisition  # the last in which the view's arrays were found intact
    cdef tuple shape
    cdef object dtype
    cdef object cl_array
    cdef tuple cl_fields  # what `cl_array` was made with
    cdef void* used_before  # the entry that was first used before this one, in this acquisition

    cdef bint renew(self) except -1
    cdef bint is_intact(self) except -1


@cython.final
cdef class ViewTable:
    cdef int64_t version  # of the lifetimes that were planned
    cdef uint64_t acquisition  # counts the times that a group has acquired this table's pool
    cdef list entries  # by tensor; None until first used
    cdef void* last_used  # the head of a list of the entries that this acquisition has used
    cdef tuple lives
    cdef tuple regions
    cdef object placement

    cdef View view(self, Py_ssize_t index, manager)
    cdef int note_cl_array(self, Py_ssize_t index, array) except -1
    cdef list renew_views(self)
    cdef list take_kept_arrays(self)


cdef class PlannedPool:
    cdef readonly tuple regions
    cdef list tables  # by lifetimes number; None for a group that was not planned
    # Its PoolManager's critical section guards these six.
    cdef bint registered
    cdef Holder holder
    cdef void* next_free
    cdef uint64_t returns  # counts the calls of `unlock_pool` for it
    cdef unsigned long block_thread  # whose `with` block holds it, or 0
    cdef unsigned block_forks  # the process's fork count when that block began
    # Only its holder touches these three.
    cdef object order
    cdef object asked_queue  # what the last holder asked for: the same object needs no ordering
    cdef object queue


cdef class PoolManager:
    # The critical section guards all fields, and runs no Python code, so neither the garbage
    # collector nor a signal handler can enter it. While a pool is free and threads wait, the
    # first of them is alert, so it will come and look.
    cdef list pools  # never replaced, so that its length may be read from outside
    cdef void* top_free  # a stack of pools, borrowed from `pools`
    cdef list waiters  # oldest first
    cdef double served_at  # when the first waiter began to wait, or the one before it was served
    cdef uint64_t overtaken  # counts the releases that passed the waiters by

    cdef PlannedPool take(self, timeout, Holder holder, bint as_block)
    cdef void give_back(self, PlannedPool pool) noexcept
    cdef PlannedPool take_by_override(self, timeout, bint as_block)
    cdef int give_back_by_override(self, PlannedPool pool) except -1
    cdef PlannedPool wait(self, waiter, double seconds)
    cdef bint has_waiters(self) noexcept
    cdef void serve_waiters(self) noexcept
    cdef int refuse_endless_wait(self) except -1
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
    (<PlannedPool>pool).block_thread = 0
    (<PlannedPool>pool).holder = NOBODY
    (<PlannedPool>pool).next_free = manager.top_free
    manager.top_free = pool


cdef inline bint is_array_kept(void* entry) noexcept:
    """Whether more than the view's `array` and `host` refer to its NumPy array."""
    cdef void* array = <void*>(<ViewEntry>entry).view.array
    return array != <void*>None and Py_REFCNT(<object>array) > 2


cdef inline bint is_cl_array_kept(void* entry) noexcept:
    """Whether more than the entry, the view's `cl_array` and its cache refer to that Array."""
    cdef void* array = <void*>(<ViewEntry>entry).cl_array
    return array != <void*>None and Py_REFCNT(<object>array) > 3


cdef inline void begin_acquisition(void* table) noexcept:
    (<ViewTable>table).acquisition += 1
    (<ViewTable>table).last_used = NULL  # another thread may have used a tensor during the release


cdef inline bint skip_unkept_entries(void* table) noexcept:
    """Forget which entries were used, up to one whose arrays the program has kept.

    Each step here was paid for by the first use of a tensor in this acquisition.
    """
    cdef void* entry = (<ViewTable>table).last_used
    while entry != NULL and not is_array_kept(entry) and not is_cl_array_kept(entry):
        entry = (<ViewEntry>entry).used_before
    (<ViewTable>table).last_used = entry
    return entry == NULL


cdef inline void mark_block(void* pool) noexcept:
    (<PlannedPool>pool).block_thread = PyThread_get_thread_ident()
    (<PlannedPool>pool).block_forks = fork_count()
