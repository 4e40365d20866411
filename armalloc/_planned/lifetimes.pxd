cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Lifetimes:
    cdef readonly list lives
    cdef readonly Py_ssize_t number  # its place in its lifetime manager, and so in each pool
    # Unique in the process, and new after every change: a pool serves only the version it planned.
    cdef readonly int64_t version
    cdef readonly bint retired
    cdef object clock
