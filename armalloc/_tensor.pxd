from armalloc._seat cimport Seat
from armalloc._view cimport View


cdef class Tensor:
    cdef object _info
    cdef readonly object alignment
    cdef readonly object name
    cdef object allocator
    # A tensor has a seat, or a view of its own, or neither. Its critical section guards all three.
    cdef Seat seat
    cdef Py_ssize_t index  # in the seat's layout
    cdef View own_view
    cdef bint imported
    cdef object __weakref__

    cdef Seat current_seat(self)
    cdef View view(self)
    cdef object queue(self)
    cdef int require_unbound(self, str action) except -1
    cdef int bind(self, Seat seat, Py_ssize_t index, View view) except -1


cdef Tensor tensor_in(Seat seat, Py_ssize_t index)
