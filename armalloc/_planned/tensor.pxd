cimport cython

from armalloc._planned.pool_hold cimport PoolHold
from armalloc.memory._view cimport View


cdef class Tensor:
    cdef object _info
    cdef readonly object alignment
    cdef readonly object name
    cdef object allocator
    # A tensor has a hold, or a view of its own, or neither. Its critical section guards all three.
    cdef PoolHold hold
    cdef Py_ssize_t index  # in the hold's lifetimes
    cdef View own_view
    cdef bint imported
    cdef readonly PoolHold _joining  # the group's, while `manage` calls the lifetime manager
    cdef object __weakref__

    cdef PoolHold current_hold(self)

    @cython.final
    cdef View view(self)
    cdef object queue(self)
    cdef int require_unbound(self, str action) except -1
    cdef int bind(self, PoolHold hold, Py_ssize_t index, View view) except -1


cdef Tensor tensor_in(PoolHold hold, Py_ssize_t index)
