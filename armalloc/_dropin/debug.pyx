"""The records of `debug=True`: where each live block was allocated, and which were overrun."""

cimport cython
from cpython.exc cimport PyErr_WarnEx

import sys

LIBRARIES = frozenset(["armalloc", "numpy", "pyopencl", "pytools"])
POISON_PATTERN = bytes([POISON])
GUARD_PATTERN = bytes([GUARD] * GUARD_BYTES)


cdef bint is_intact(const unsigned char* guard) noexcept nogil:
    cdef int index
    for index in range(GUARD_BYTES):
        if guard[index] != GUARD:
            return False
    return True


cdef bint is_in_library(frame) except -1:
    module = frame.f_globals.get("__name__")
    return isinstance(module, str) and module.partition(".")[0] in LIBRARIES


cdef str find_origin():
    """The innermost line that is the user's.

    Python looks for Ctrl-C when it turns an object into text, and NumPy's allocator could not pass
    that on. So this formats only strings and a C integer.
    """
    try:
        frame = sys._getframe()
    except ValueError:
        return "a thread that runs no Python"
    while frame.f_back and is_in_library(frame):
        frame = frame.f_back
    cdef int line = frame.f_lineno or 0
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"


cdef str describe_overrun(tuple entry):
    return f"something wrote past the end of the {entry[0]:,} bytes allocated at {entry[1]}"


@cython.final
cdef class Ledger:
    def __cinit__(self):
        self.live = {}
        self.overruns = {}

    cpdef tuple add(self, key, size):
        entry = self.live[key] = (size, find_origin())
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
