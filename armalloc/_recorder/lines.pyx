"""Finds the lines of Python behind an allocation.

This runs inside NumPy's `malloc`, so it executes no Python code and starts no garbage collection.
The GIL guards the tables. Where there is no GIL, a critical section on `numbers` does.
"""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.pystate cimport PyThreadState, PyThreadState_Get, PyThreadState_Next
from cpython.ref cimport Py_XDECREF, Py_XINCREF, PyObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from armalloc._native.collector cimport pause_collector, resume_collector
from armalloc._native.spinlock cimport FREE_THREADED

import os
import sys


cdef extern from "frameobject.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    """
    ctypedef struct PyFrameObject:
        pass

    ctypedef struct PyCodeObject:
        PyObject* co_filename
        PyObject* co_linetable
        int co_firstlineno

    # These three return new references.
    PyFrameObject* PyThreadState_GetFrame(PyThreadState* thread)
    PyFrameObject* PyFrame_GetBack(PyFrameObject* frame)
    PyCodeObject* PyFrame_GetCode(PyFrameObject* frame)
    int PyFrame_GetLasti(PyFrameObject* frame)
    int PyFrame_GetLineNumber(PyFrameObject* frame)

cdef enum:
    MOST_LINES = 1 << 15  # any further line has index 0
    CACHED_CALLS = 1 << 13

# Finding a frame's line takes time in proportion to its code, so answers are cached. The cache
# keeps no code object, since dropping one may run the callback of a weak reference.
cdef struct CachedCall:
    PyObject* file  # two references, so that nothing else gets their addresses
    PyObject* line_table
    int first_line, instruction
    uint32_t line

cdef frozenset ARRAY_LIBRARIES = frozenset(["armalloc", "numpy", "pyopencl", "pytools"])
cdef tuple CELLS = ("<ipython-input-", "<python-input-", "<stdin", "<timed ", "<doctest ")
# `multiprocessing` starts its workers with `python -c`, and that code is not the user's.
cdef bint IS_SPAWNED = any(
    ".spawn import spawn_main" in word or ".forkserver import main" in word
    for word in sys.orig_argv
)
cdef tuple STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""),)

cdef tuple own_prefixes = (), library_prefixes = STANDARD_LIBRARY
cdef dict numbers = {}  # of lines, by their place
cdef list places = [None]  # the file, line number and function of each index
cdef CachedCall calls[CACHED_CALLS]
cdef int recorders = 0  # that exist: one that has stopped still refers to its lines by index


def start_afresh(tuple own not None, tuple libraries not None):
    """Forget all lines, and take the prefixes of the user's files and of further libraries'.

    It does nothing while a recorder exists.
    """
    global own_prefixes, library_prefixes
    cdef size_t index
    with cython.critical_section(numbers):
        if recorders:
            return
        own_prefixes, library_prefixes = own, STANDARD_LIBRARY + libraries
        for index in range(CACHED_CALLS):
            calls[index].instruction = -2  # of no frame
        numbers.clear()
        del places[1:]


cdef void count_recorders(int change) noexcept:
    global recorders
    with cython.critical_section(numbers):
        recorders += change


cpdef tuple place_of(uint32_t line):
    """The file, line number and function. None for no line, and for one that found no room."""
    cdef Py_ssize_t index = line >> KIND_BITS
    return places[index] if index < len(places) else None


cdef uint32_t kind_of(file, module) except 0:
    if file.startswith(own_prefixes):
        return USER
    if file.startswith("<"):  # typed in, or else frozen or generated
        is_typed = module == "__main__" and not IS_SPAWNED or file.startswith(CELLS)
        return USER if is_typed else ARRAY_LIBRARY
    if isinstance(module, str) and module.partition(".")[0] in ARRAY_LIBRARIES:
        return ARRAY_LIBRARY
    if file.startswith(library_prefixes) or "/site-packages/" in file or "/dist-packages/" in file:
        return LIBRARY
    return USER


cdef uint32_t look_up(PyFrameObject* frame, code) noexcept:
    cdef uint32_t line = USER
    try:
        names, file = <dict>(<object>frame).f_globals, code.co_filename
        if file == "<dynamic-code>":  # cloudpickle has sent it to a worker of Dask or joblib
            file = names.get("__file__", file)
        line = kind_of(file, names.get("__name__"))
        place = file, PyFrame_GetLineNumber(frame), code.co_name
        # A comprehension is a function of its own, but no line of its own. The kind tells the
        # user's "<string>" from a library's.
        key = file, place[1], line
        if key not in numbers and len(places) < MOST_LINES:
            places.append(place)
            numbers[key] = (len(places) - 1) << KIND_BITS | line
        return numbers.get(key, line)
    except Exception:
        return line


cdef inline uint32_t line_of(PyFrameObject* frame) noexcept:
    cdef PyCodeObject* code = PyFrame_GetCode(frame)
    cdef PyObject* error[3]
    cdef int instruction = PyFrame_GetLasti(frame)
    cdef uint64_t mixed = <uint64_t><uintptr_t>code * 31 + instruction
    cdef CachedCall* call = &calls[(mixed * 0x9E3779B97F4A7C15ULL >> 32) & (CACHED_CALLS - 1)]
    cdef uint32_t line = call.line
    if not is_same_call(call, code, instruction):
        PyErr_Fetch(&error[0], &error[1], &error[2])
        line = look_up(frame, <object>code)
        PyErr_Restore(error[0], error[1], error[2])
        Py_XDECREF(call.file)
        Py_XDECREF(call.line_table)
        call.file, call.line_table = code.co_filename, code.co_linetable
        Py_XINCREF(call.file)
        Py_XINCREF(call.line_table)
        call.first_line, call.instruction, call.line = code.co_firstlineno, instruction, line
    Py_XDECREF(<PyObject*>code)
    return line


cdef inline bint is_same_call(CachedCall* call, PyCodeObject* code, int instruction) noexcept:
    return (
        call.instruction == instruction
        and call.line_table == code.co_linetable
        and call.first_line == code.co_firstlineno
        and call.file == code.co_filename
    )


cdef inline Origin walk(PyThreadState* thread) noexcept:
    cdef Origin origin = Origin(NO_LINE, NO_LINE, False)
    cdef PyFrameObject* frame = PyThreadState_GetFrame(thread)
    cdef PyFrameObject* caller
    cdef uint32_t line
    while frame != NULL:
        line = line_of(frame)
        if line & KIND_MASK == USER:
            origin.user = line
        elif origin.library & KIND_MASK != LIBRARY:
            origin.library = line
        caller = NULL if origin.user else PyFrame_GetBack(frame)
        Py_XDECREF(<PyObject*>frame)
        frame = caller
    return origin


cdef Origin find_origin() noexcept:
    cdef PyThreadState* thread = PyThreadState_Get()
    cdef bint collects = pause_collector()
    cdef Origin origin
    with cython.critical_section(numbers):
        origin = walk(thread)
        # Without a GIL, only a thread itself may read its frames.
        if not origin.user and not FREE_THREADED and PyThreadState_Next(thread) != NULL:
            while PyThreadState_Next(thread) != NULL:  # the main thread is the oldest, so the last
                thread = PyThreadState_Next(thread)
            origin.user = walk(thread).user
            origin.in_worker = origin.user != NO_LINE
    if collects:
        resume_collector()
    return origin


cdef str describe_caller():
    """The innermost line outside the array libraries, as "file:line in function".

    Python looks for Ctrl-C when it turns an object into text, and NumPy's allocator could not pass
    that on. So this formats only strings and a C integer.
    """
    cdef Origin origin = find_origin()
    cdef uint32_t line = origin.user
    if origin.library & KIND_MASK == LIBRARY or origin.in_worker or line == NO_LINE:
        line = origin.library
    place = place_of(line)
    if place is None:
        return "a thread that runs no Python" if line == NO_LINE else "one of too many lines"
    cdef int number = place[1]
    return f"{place[0]}:{number} in {place[2]}"
