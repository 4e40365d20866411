cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t


@cython.final
cdef class Port:
    cdef readonly str name
    cdef readonly object info
    cdef readonly bint is_output
    cdef readonly Py_ssize_t slot
    cdef readonly dict imports  # by key: what import_inputs or import_outputs set up
    cdef tuple shape
    cdef object dtype

    cpdef int require(self, shape, dtype, bint writable) except -1


@cython.final
cdef class Argument:
    cdef readonly Port port
    cdef readonly cnp.ndarray array
    cdef readonly object carrier
    cdef readonly bint is_fresh  # the runtime made it, since the caller passed none
    cdef readonly bint overlaps  # an output: anything else. An input: part of an earlier input
    cdef object result  # what `run` returns for it
    cdef bint in_opencl  # the carrier is a ClArrayCarrier
    # It spans [low, high) of `space`; None is the host's address space.
    cdef object space
    cdef uintptr_t low, high
    # During a run: the import that it has begun, or whether it goes through a copy.
    cdef object begun
    cdef bint is_staged

    cdef tuple make_key(self)
    cdef bint is_as_expected(self) except -1
    cdef void measure(self) noexcept


cpdef cnp.ndarray read_only(cnp.ndarray array)
