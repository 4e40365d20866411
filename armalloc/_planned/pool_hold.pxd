cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

from armalloc._planned.lifetimes cimport Lifetimes
from armalloc._pool cimport (
    GROUP,
    PlannedPool,
    PoolManager,
    ViewTable,
    mark_block,
    pop_free,
    push_free,
)
from armalloc.memory._view cimport View


cdef enum SeatState:
    IDLE
    WAITING
    HELD
    LEAVING


# Hidden from the collector, which therefore never clears `pools` while a hold borrows from it.
@cython.final
@cython.no_gc
cdef class PoolHold:
    cdef readonly object lifetime_manager
    cdef PoolManager pools
    cdef readonly object queue
    cdef bint debug
    # The critical section of `pools` guards the rest.
    cdef Lifetimes _lifetimes
    cdef SeatState state
    # Both are borrowed, since a held pool cannot be removed. An empty group is HELD without them.
    cdef void* pool
    cdef void* table
    cdef Py_ssize_t open_maps

    cdef int acquire_slowly(self, timeout, bint as_block) except -1
    cdef int release_slowly(self) except -1
    cdef void leave(self) noexcept
    cdef View view(self, Py_ssize_t index)
    cdef object pool_queue(self)


cdef inline void* planned_table(void* pool, void* lifetimes) noexcept:
    """The pool's table for exactly this version of the lifetimes, or NULL."""
    cdef void* tables = <void*>(<PlannedPool>pool).tables
    if (<Lifetimes>lifetimes).number >= PyList_GET_SIZE(<object>tables):
        return NULL
    cdef void* table = PyList_GET_ITEM(<object>tables, (<Lifetimes>lifetimes).number)
    if table == <void*>None or (<ViewTable>table).version != (<Lifetimes>lifetimes).version:
        return NULL
    return table


# The two fast paths. Each does the whole job and returns true, or else changes nothing.

cdef inline bint acquire_quickly(PoolHold hold, PoolManager pools, bint as_block) noexcept:
    cdef void* table = NULL
    with cython.critical_section(pools):
        if hold.state == IDLE and pools.top_free != NULL:
            if (<PlannedPool>pools.top_free).asked_queue is hold.queue:
                table = planned_table(pools.top_free, <void*>hold._lifetimes)
        if table != NULL:
            hold.pool = pop_free(pools, GROUP)
            hold.table = table
            hold.state = HELD
            if as_block:
                mark_block(hold.pool)
    return table != NULL


cdef inline bint release_quickly(PoolHold hold, PoolManager pools) noexcept:
    cdef bint is_plain
    with cython.critical_section(pools):
        is_plain = hold.state == HELD and hold.pool != NULL and not (
            hold.open_maps or hold.debug or PyList_GET_SIZE(<object><void*>pools.waiters)
        )
        if is_plain:
            push_free(pools, hold.pool)
            hold.pool = hold.table = NULL
            hold.state = IDLE
    return is_plain
