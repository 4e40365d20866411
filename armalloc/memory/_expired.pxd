# An array that a program keeps after its memory has passed to another user must not show that
# user's data. It is changed in place into one that has no data, and whose type says why.

from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject


cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyArrayObject_fields:
        int nd
        Py_ssize_t* strides
        void* descr
        int flags
    enum:
        NPY_ARRAY_WRITEABLE


cdef inline void make_read_only(array) noexcept:
    (<PyArrayObject_fields*><PyObject*>array).flags &= ~NPY_ARRAY_WRITEABLE


cdef inline void expire(array, dtype) noexcept:
    """Give a NumPy array a `dtype` of no bytes. Its base stays, as its slices rely on that."""
    cdef PyArrayObject_fields* fields = <PyArrayObject_fields*><PyObject*>array
    cdef void* old = fields.descr
    cdef int axis
    make_read_only(array)
    for axis in range(fields.nd):
        fields.strides[axis] = 0
    Py_INCREF(dtype)
    fields.descr = <void*>dtype
    Py_DECREF(<object>old)
