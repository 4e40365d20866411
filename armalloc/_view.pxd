cdef class View:
    # What a tensor's accessors return. None where this kind of memory has no such thing.
    cdef public object array
    cdef public object buffer
    cdef public object cl_array
    cdef public object queue  # the queue that `cl_array` is bound to
