cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Port:
    cdef readonly str name
    cdef readonly object value, info
    cdef readonly bint is_output
    cdef readonly Py_ssize_t slot  # its number
    cdef readonly bint on_device
    cdef readonly bint resizable
    cdef readonly object largest  # an info
    cdef readonly dict imports  # by an argument's key: what import_inputs or import_outputs keep
    cdef tuple shape
    cdef object dtype
    cdef Py_ssize_t nbytes

    cpdef int require(self, shape, dtype, bint writable) except -1
    cpdef int require_within(self, tuple shape) except -1


@cython.final
cdef class Shapes:
    cdef readonly object sizes
    cdef readonly list inputs, outputs  # their ports
    cdef dict bound  # by context: its ops, bound at these shapes
    cdef int64_t last_used  # by the cache's clock


@cython.final
cdef class ShapeCache:
    cdef readonly Shapes largest
    cdef list resizable  # a port for each resizable input
    cdef object sizes_for
    cdef dict recent  # by key
    cdef int64_t clock  # threads may race on it; it only ranks the entries

    cdef Shapes get(self, bytes key)
    cdef Shapes add(self, bytes key)
