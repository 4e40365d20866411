cdef enum:
    POISON = 0xFF  # reads as NaN, or as -1
    GUARD = 0xA5
    GUARD_BYTES = 128

cdef bint is_intact(const unsigned char* guard) noexcept nogil


cdef class DebugInfo:
    cdef readonly dict live  # a key of the pool's choice -> (size, origin)
    cdef dict overruns

    cpdef tuple add(self, key, size)
    cpdef int report(self, tuple entry, bint warn) except -1
