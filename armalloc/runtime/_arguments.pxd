cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

from armalloc.runtime._mutex cimport Ticket
from armalloc.runtime._ports cimport Port, Shapes


cdef bint is_cl_array(memory) except -1


@cython.final
cdef class Argument:
    cdef readonly Port port
    cdef readonly cnp.ndarray array
    cdef readonly object adapter
    cdef readonly bint is_made_by_runtime  # so a copy of it needs no warning
    # For an output, whether it overlaps any other argument. For an input, whether it overlaps
    # another input that is not the very same.
    cdef readonly bint overlaps
    cdef object result  # what `run` returns for it
    cdef bint in_opencl  # it is a pyopencl Array
    # It spans [low, high) of `space`; None is the host's address space.
    cdef readonly object space
    cdef readonly uintptr_t low, high
    cdef object cached_key
    # During a run: the import that it uses, or whether it goes through a staging buffer.
    cdef object imported
    cdef bint is_staged
    cdef bint needs_end  # the import's `begin` was called

    cdef int take(self, memory) except -1
    cdef object make_key(self)
    cdef bint is_as_expected(self) except -1
    cdef void measure(self) noexcept


@cython.final
cdef class Request:
    cdef Shapes shapes
    cdef list arguments  # inputs first
    cdef list parameters  # None if the network has none
    cdef object state  # likewise; its buffers
    cdef Ticket ticket  # its place among the runs on that state
    cdef double deadline  # of its waits
    cdef Py_ssize_t bytes_copied  # by `map`, before the run
    cdef dict results  # once its layers have run


@cython.final
cdef class RequestReader:
    cdef dict input_names, output_names
    cdef list parameters
    cdef object cache
    cdef Py_ssize_t axis_count  # of all resizable inputs

    cpdef Request read(self, inputs, outputs, state)
    cdef int refuse_missing(self, dict given) except -1
    cdef bytes key_of(self, dict given)
