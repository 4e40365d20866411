cdef class View:
    # What a tensor's accessors return. None where this kind of memory has no such thing.
    cdef public object array
    cdef public object buffer
    cdef public object cl_array
    cdef public object queue  # the queue that `cl_array` is bound to

    cdef object lock  # guards the four fields below
    cdef public object host  # what `map` returns
    cdef object temporary  # what `map_temporary` returns
    cdef readonly Py_ssize_t maps
    cdef bint written
