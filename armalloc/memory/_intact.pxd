# An array object is made once and then given to many users, and any of them can change it in
# place: `array.shape = ...`, `array.flags.writeable = False`. These checks tell when to make anew.

from cpython.long cimport PyLong_AsSsize_t
from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport uint64_t, uintptr_t


# Only accessors of fields, which work without NumPy's import_array().
cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyArrayObject
    int PyArray_NDIM(PyArrayObject* array)
    int PyArray_FLAGS(PyArrayObject* array)
    Py_ssize_t PyArray_DIM(PyArrayObject* array, int axis)
    void* PyArray_DESCR(PyArrayObject* array)
    enum:
        NPY_ARRAY_ALIGNED
        NPY_ARRAY_C_CONTIGUOUS
        NPY_ARRAY_OWNDATA
        NPY_ARRAY_WRITEABLE


cdef inline uint64_t mix(uint64_t digest, uint64_t word) noexcept:
    return (digest ^ word) * 0x9E3779B97F4A7C15ULL


cdef inline uint64_t array_digest(PyObject* array, uint64_t digest) noexcept:
    """Add a NumPy array's type, flags and shape to `digest`. Keep its first dtype alive."""
    cdef PyArrayObject* fields = <PyArrayObject*>array
    cdef int axis, rank = PyArray_NDIM(fields)
    digest = mix(digest, <uintptr_t>PyArray_DESCR(fields))
    digest = mix(digest, <uint64_t>PyArray_FLAGS(fields) << 8 | rank)
    for axis in range(rank - 1):  # a view keeps its size, so the last length follows
        digest = mix(digest, PyArray_DIM(fields, axis))
    return digest


cdef inline bint array_is_intact(array, tuple shape, dtype, bint writable) noexcept:
    """Whether a NumPy `array` is still the dense view that was made with this very `dtype`."""
    cdef PyArrayObject* fields = <PyArrayObject*><PyObject*>array
    cdef int axis, dense = NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
    cdef int flags = PyArray_FLAGS(fields) & (dense | NPY_ARRAY_WRITEABLE | NPY_ARRAY_OWNDATA)
    if flags != dense | (NPY_ARRAY_WRITEABLE if writable else 0):
        return False
    if PyArray_DESCR(fields) != <void*>dtype or PyArray_NDIM(fields) != PyTuple_GET_SIZE(shape):
        return False
    for axis in range(PyArray_NDIM(fields)):
        if PyArray_DIM(fields, axis) != PyLong_AsSsize_t(<object>PyTuple_GET_ITEM(shape, axis)):
            return False
    return True


cdef inline bint cl_array_is_intact(array, tuple fields) except -1:
    """Whether a pyopencl Array still has the `cl_array_fields` that it was made with."""
    return (
        array.base_data is fields[0]
        and array.queue is fields[1]
        and array.shape is fields[2]
        and array.strides is fields[3]
        and array.dtype is fields[4]
        and array.offset is fields[5]
    )


cdef inline tuple cl_array_fields(array):
    return array.base_data, array.queue, array.shape, array.strides, array.dtype, array.offset
