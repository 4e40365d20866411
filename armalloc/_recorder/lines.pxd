from libc.stdint cimport uint32_t

# A line is a number: its index in one table for the whole process, and its kind in the low bits.
cdef enum:
    NO_LINE = 0
    USER = 1
    LIBRARY = 2  # the standard library, and installed packages
    ARRAY_LIBRARY = 3  # NumPy, PyOpenCL and armalloc, which allocate only when asked to
    KIND_BITS = 2
    KIND_MASK = 3

cdef struct Origin:
    uint32_t user  # the innermost line of the user's code
    # The innermost line of a library that it called, or else the outermost of an array library.
    uint32_t library
    bint in_worker  # this thread runs none of the user's code, so `user` is the main thread's line

cdef void count_recorders(int change) noexcept
cdef Origin find_origin() noexcept
cdef str describe_caller()
