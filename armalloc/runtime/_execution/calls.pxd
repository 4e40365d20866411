cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

cdef enum Kind:
    OBJECT  # the queue, or a parameter
    HOST_ARRAY
    DEVICE_ARRAY


@cython.final
cdef class ArrayCopy:
    cdef object array, original
    cdef dict fields, original_fields  # the attributes of `array`, and what they should be
    cdef uint64_t checked_edition  # of `fields`

    cdef int renew(self) except -1
    cdef int keep_intact(self) except -1


@cython.final
cdef class Operand:
    cdef object given  # what layers get; None while it has no memory
    cdef Kind kind
    cdef bint writable
    cdef ArrayCopy copy  # on the device: what `given` comes from
    cdef int rank
    cdef cnp.npy_intp* lengths
    cdef object dtype, info
    cdef Py_ssize_t offset
    cdef object queue, cut, key  # on the device

    cpdef int place(self, memory) except -1
    cpdef void clear(self) noexcept
    cdef int give_copy_of(self, array) except -1
    cdef int view_at(self, base, char* data) except -1
    cdef inline bint is_same_view(self) noexcept
    cdef inline int keep_intact(self) except -1


@cython.final
cdef class Calls:
    cdef tuple layers, functions
    cdef object check_result
    cdef Py_ssize_t* numbers  # for each call: a count, where its outputs start, and its operands
    cdef PyObject** arguments  # borrowed from the operands, which nothing changes during a call
    cdef list checked_types  # for each call, that of the last result that was looked at

    cdef int run(self, list operands) except -1


cdef list new_operands(program, sizes, queue)
