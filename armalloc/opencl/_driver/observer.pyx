"""Tells the recorders and `trimming` of each buffer and image that is made, by Python or by C.

A drop-in pool records its blocks itself, so its regions are left out.
"""

cimport cython
from libc.stdint cimport uint32_t

from armalloc._recorder.lines cimport NO_LINE, Origin, find_origin
from armalloc._recorder.recorder cimport DEVICE, record_end, record_start, running
from armalloc._recorder.trimming cimport LARGE, count_end, count_start, is_counted, make_room
from armalloc.opencl._driver.entry_points cimport cl
from armalloc.opencl._driver.tracking cimport report_allocations_to

from contextlib import suppress
from functools import wraps

import pyopencl

from armalloc.opencl._driver.tracking import patch_driver, patch_platform


cdef extern from "Python.h":
    void* PyGILState_GetThisThreadState() nogil

cdef extern from *:
    """
    static __thread int unrecorded_depth;
    /* Odd, and so no address. A handle may be in use again before its destructor callback comes. */
    static uintptr_t last_key = 1;
    #define new_key() ((void *)__atomic_add_fetch(&last_key, 2, __ATOMIC_RELAXED))
    /* nanobind's classes construct through this, and so pass by an __init__ that is set later. */
    static void drop_vectorcall(PyObject *kind) {
        Py_ssize_t offset = Py_TYPE(kind)->tp_vectorcall_offset;
        if (offset > 0) *(void **)((char *)kind + offset) = NULL;
    }
    """
    int unrecorded_depth
    void* new_key() nogil
    void drop_vectorcall(object kind)

cdef enum:
    MEM_SIZE = 0x1102

cdef bint is_observing = False
cdef set answers = set()  # of `uses_host_memory`, for the devices that were seen


def observe(bint existing):
    """From now on. For `existing` contexts too, it must load the drivers at once.

    Else each is patched at its first context, since a program may first set its variables or fork.
    """
    global is_observing
    if is_observing:
        return
    is_observing = True
    make_context = pyopencl.Context.__init__

    @wraps(make_context)
    def __init__(context, *arguments, **keywords):
        make_context(context, *arguments, **keywords)
        patch_driver(context)
        note_devices(context.devices)

    pyopencl.Context.__init__ = __init__
    drop_vectorcall(pyopencl.Context)
    with suppress(pyopencl.Error):  # there is no driver
        for platform in pyopencl.get_platforms() if existing else ():
            patch_platform(platform, platform)
            with suppress(pyopencl.Error):  # it has no device
                note_devices(platform.get_devices())


cdef int note_devices(devices) except -1:
    answers.update(map(uses_host_memory, devices))
    return 0


def uses_host_memory(device):
    with suppress(pyopencl.Error):
        if device.host_unified_memory:
            return True
    return bool(device.type & pyopencl.device_type.CPU)


def saw_only_host_memory():
    """Whether the devices' buffers are part of the process's resident memory."""
    return answers == {True}


@cython.final
cdef class Unrecorded:
    """Within it, the buffers that this thread makes are not recorded."""

    def __enter__(self):
        global unrecorded_depth
        unrecorded_depth += 1

    def __exit__(self, *_):
        global unrecorded_depth
        unrecorded_depth -= 1


cdef inline bint may_take_gil() noexcept nogil:
    """A library's own thread must not wait for it: its holder may be waiting for that thread."""
    return PyGILState_GetThisThreadState() != NULL


cdef void on_coming(size_t size) noexcept nogil:
    """A driver may take and fill the memory at once, so there must be room before."""
    if size >= LARGE and is_counted[DEVICE] and not unrecorded_depth and may_take_gil():
        with gil:
            make_room(size, DEVICE)


cdef void on_created(void* mem) noexcept nogil:
    cdef size_t size = 0
    cdef Origin origin
    if unrecorded_depth or not (running[DEVICE] or is_counted[DEVICE]):
        return
    cl.clGetMemObjectInfo(mem, <uint32_t>MEM_SIZE, sizeof(size), &size, NULL)
    cdef bint counts = size >= LARGE and is_counted[DEVICE]
    cdef void* key = new_key()
    if not (counts or running[DEVICE]):
        return
    if cl.clSetMemObjectDestructorCallback(mem, on_destroyed, key):
        return
    origin.user = origin.library = NO_LINE
    origin.in_worker = False
    if counts:
        count_start(key, size)
    if may_take_gil():
        with gil:
            if counts:
                make_room(0, DEVICE)
            if running[DEVICE]:
                origin = find_origin()
    record_start(DEVICE, key, size, origin)


cdef void on_destroyed(void* _mem, void* key) noexcept nogil:
    record_end(DEVICE, key)
    count_end(key)


report_allocations_to(on_coming, on_created)
