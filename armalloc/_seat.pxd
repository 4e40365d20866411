cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

from armalloc._layout cimport Layout
from armalloc._pool cimport GROUP, Pool, PoolManager, Table, mark_block, pop_free, push_free
from armalloc._view cimport View


cdef enum SeatState:
    IDLE
    WAITING
    HELD
    LEAVING


# Hidden from the collector, which therefore never clears `pools` while a seat borrows from it.
@cython.final
@cython.no_gc
cdef class Seat:
    cdef readonly object lifetimes
    cdef PoolManager pools
    cdef readonly object queue
    cdef bint debug
    # The critical section of `pools` guards the rest.
    cdef Layout _layout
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


cdef inline void* planned_table(void* pool, void* layout) noexcept:
    """The pool's table for exactly this version of the layout, or NULL."""
    cdef void* tables = <void*>(<Pool>pool).tables
    if (<Layout>layout).slot >= PyList_GET_SIZE(<object>tables):
        return NULL
    cdef void* table = PyList_GET_ITEM(<object>tables, (<Layout>layout).slot)
    if table == <void*>None or (<Table>table).version != (<Layout>layout).version:
        return NULL
    return table


# The two fast paths. Each does the whole job and returns true, or else changes nothing.

cdef inline bint acquire_quickly(Seat seat, PoolManager pools, bint as_block) noexcept:
    cdef void* table = NULL
    with cython.critical_section(pools):
        if seat.state == IDLE and pools.top_free != NULL:
            if (<Pool>pools.top_free).asked_queue is seat.queue:
                table = planned_table(pools.top_free, <void*>seat._layout)
        if table != NULL:
            seat.pool = pop_free(pools, GROUP)
            seat.table = table
            seat.state = HELD
            if as_block:
                mark_block(seat.pool)
    return table != NULL


cdef inline bint release_quickly(Seat seat, PoolManager pools) noexcept:
    cdef bint is_plain
    with cython.critical_section(pools):
        is_plain = seat.state == HELD and seat.pool != NULL and not (
            seat.open_maps or seat.debug or PyList_GET_SIZE(<object><void*>pools.waiters)
        )
        if is_plain:
            push_free(pools, seat.pool)
            seat.pool = seat.table = NULL
            seat.state = IDLE
    return is_plain
