cimport cython

from armalloc.runtime._mutex cimport Mutex


@cython.final
cdef class View:
    cdef readonly Py_ssize_t slot, offset
    cdef readonly object info
    cdef readonly Py_ssize_t capacity  # its bytes at the largest shapes
    cdef tuple shape
    cdef object dtype
    cdef bint writable
    cdef bint is_fixed  # its slot has the same memory in every run

    cpdef object array(self, memory, device_arrays)


cdef class RunQueue:
    cdef void* last_event  # of the kernel that ended a run, until the run waits for it
    cdef list kept  # kernel arguments of the user's that must live until the queue is idle

    cdef int wait(self) except -1
    cdef void* enter(self) noexcept
    cdef void leave(self, void* outer) noexcept


cdef class Bound:
    cdef object op
    cdef bint needs_layer_lock
    cdef bint ends_run  # nothing comes between it and the run's wait for the queue

    cdef int run(self) except -1


@cython.final
cdef class BoundSequence(Bound):
    cdef list bound_ops  # of Bound
    cdef Mutex layer_lock
    cdef RunQueue run_queue


cpdef View view_of(operand, sizes)
