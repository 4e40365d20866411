cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

from armalloc.runtime._execution.ports cimport Port, Shapes


@cython.final
cdef class Argument:
    cdef readonly Port port
    cdef readonly cnp.ndarray array
    cdef readonly object carrier
    cdef readonly bint is_temporary  # the runtime made the array, so a copy is no news
    cdef readonly bint overlaps  # an output: anything else. An input: part of another input
    cdef object result  # what `run` returns for it
    cdef bint in_opencl  # the carrier is a ClArrayCarrier
    # It spans [low, high) of `space`; None is the host's address space.
    cdef object space
    cdef readonly uintptr_t low
    cdef uintptr_t high
    cdef object made_key
    # During a run: the import that it has begun, or whether it goes through a copy.
    cdef object begun
    cdef bint is_staged, needs_end

    cdef object make_key(self)
    cdef bint is_as_expected(self) except -1
    cdef void measure(self) noexcept


@cython.final
cdef class Request:
    cdef Shapes shapes
    cdef list arguments  # inputs first
    cdef list parameters  # None if the network has none
    cdef readonly object state  # likewise
    cdef readonly dict results  # once its layers have run

    cdef int name_results(self) except -1
