cimport cython

from armalloc._layout cimport Layout
from armalloc._pool cimport Pool, PoolManager, Table
from armalloc._view cimport View


cdef enum SeatState:
    IDLE
    WAITING
    HELD
    LEAVING


@cython.final
@cython.no_gc_clear
cdef class Seat:
    cdef readonly object lifetimes
    cdef readonly Layout layout
    cdef PoolManager pools
    cdef readonly object queue
    cdef bint debug
    # The critical section of `pools` guards the rest. `pool` and `table` are set together, and
    # only while HELD; an empty group is HELD without them.
    cdef SeatState state
    cdef Pool pool
    cdef Table table
    cdef Py_ssize_t open_maps

    cdef int acquire(self, timeout, bint as_block) except -1
    cdef int acquire_slowly(self, timeout, bint as_block) except -1
    cdef int release(self) except -1
    cdef int release_and_report(self) except -1
    cdef View view(self, Py_ssize_t index)
