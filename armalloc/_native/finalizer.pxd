cdef bint interpreter_is_exiting() except -1
