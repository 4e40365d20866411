cimport cython
from cpython.ref cimport PyObject

cdef enum:
    WATCHED_FIELDS = 4

cdef enum Kind:
    OBJECT  # the queue, or a parameter
    HOST_ARRAY
    DEVICE_ARRAY


@cython.final
cdef class Operand:
    cdef object given  # what layers get; None while it has no memory
    cdef Kind kind
    cdef bint writable
    cdef tuple shape
    cdef object dtype, info
    cdef Py_ssize_t offset
    # On the device, `given` is a copy of `original`, which no layer gets.
    cdef object original, queue, cut, key
    cdef dict fields, original_fields  # the attributes of `given`, and what they should be
    cdef Py_ssize_t positions[WATCHED_FIELDS]
    cdef PyObject* watched[WATCHED_FIELDS]  # borrowed from `original_fields`

    cpdef int place(self, memory) except -1
    cpdef void clear(self) noexcept
    cdef int give_copy_of(self, array) except -1
    cdef int view_at(self, base, char* data) except -1
    cdef bint is_intact(self) noexcept
    cdef int renew(self) except -1


@cython.final
cdef class Calls:
    cdef tuple layers, functions
    cdef object check_result
    cdef Py_ssize_t* numbers  # for each call: a count, where its outputs start, and its operands
    cdef PyObject** arguments  # borrowed from the operands, which nothing changes during a call
    cdef object harmless_type  # of the last result that was no array

    cdef int run(self, list operands) except -1


cdef list new_operands(program, sizes, queue)
