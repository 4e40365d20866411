cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Port:
    cdef readonly str name
    cdef readonly object info
    cdef readonly bint is_output
    cdef readonly Py_ssize_t home  # its number
    cdef readonly bint on_device
    cdef readonly bint is_plain  # a pyopencl Array of its shape is all that layers need
    cdef readonly bint resizable
    cdef readonly object largest  # an info
    cdef readonly dict imports  # by key: what import_inputs or import_outputs set up
    cdef tuple shape
    cdef object dtype
    cdef Py_ssize_t nbytes

    cpdef int require(self, shape, dtype, bint writable) except -1
    cpdef int require_within(self, tuple shape) except -1


@cython.final
cdef class Shapes:
    cdef readonly object sizes
    cdef readonly list inputs, outputs  # their ports
    cdef readonly int64_t bytes_copied  # by the copying layers of one run
    cdef public int64_t last_used  # by the clock of its RequestReader
