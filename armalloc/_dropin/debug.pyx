"""The metadata of `debug=True`: where each live block was allocated, and which were overrun."""

cimport cython
from cpython.exc cimport PyErr_WarnEx

from armalloc._recorder.lines cimport describe_caller

POISON_PATTERN = bytes([POISON])
GUARD_PATTERN = bytes([GUARD] * GUARD_BYTES)


cdef bint is_intact(const unsigned char* guard) noexcept nogil:
    cdef int index
    for index in range(GUARD_BYTES):
        if guard[index] != GUARD:
            return False
    return True


cdef str describe_overrun(tuple entry):
    return f"something wrote past the end of the {entry[0]:,} bytes allocated at {entry[1]}"


@cython.final
cdef class DebugInfo:
    def __cinit__(self):
        self.live = {}
        self.overruns = {}

    cpdef tuple add(self, key, size):
        entry = self.live[key] = (size, describe_caller())
        return entry

    cpdef int report(self, tuple entry, bint warn) except -1:
        self.overruns[entry] = None
        if warn:
            PyErr_WarnEx(RuntimeWarning, describe_overrun(entry).encode(errors="replace"), 1)
        return 0

    def take_overruns(self):
        entries = list(self.overruns)
        for entry in entries:
            self.overruns.pop(entry, None)
        return [describe_overrun(entry) for entry in entries]
