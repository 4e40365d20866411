"""Tells the recorders of each buffer and image that a driver makes, for Python or for C.

A drop-in pool records its blocks itself, so its regions are left out.
"""

cimport cython
from libc.stdint cimport uint32_t

from armalloc._recorder.lines cimport NO_LINE, Origin, find_origin
from armalloc._recorder.recorder cimport DEVICE, record_end, record_start, running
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
    /* nanobind's classes construct through this, and so pass by an __init__ that is set later. */
    static void drop_vectorcall(PyObject *kind) {
        Py_ssize_t offset = Py_TYPE(kind)->tp_vectorcall_offset;
        if (offset > 0) *(void **)((char *)kind + offset) = NULL;
    }
    """
    int unrecorded_depth
    void drop_vectorcall(object kind)

cdef enum:
    MEM_SIZE = 0x1102

cdef bint is_observing = False
cdef set uses_host_memory = set()  # the answers of the devices that were seen


def observe(bint existing):
    """From now on. For `existing` contexts too, it must load the drivers at once.

    Else each is patched at its first context, since a program may first set its variables or fork.
    """
    global is_observing
    if is_observing:
        return
    is_observing = True
    report_allocations_to(on_created)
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
    for device in devices:
        is_unified = False
        with suppress(pyopencl.Error):
            is_unified = bool(device.host_unified_memory)
        uses_host_memory.add(is_unified or bool(device.type & pyopencl.device_type.CPU))
    return 0


def saw_only_host_memory():
    """Whether the devices' buffers are part of the process's resident memory."""
    return uses_host_memory == {True}


@cython.final
cdef class Unrecorded:
    """Within it, the buffers that this thread makes are not recorded."""

    def __enter__(self):
        global unrecorded_depth
        unrecorded_depth += 1

    def __exit__(self, *_):
        global unrecorded_depth
        unrecorded_depth -= 1


cdef void on_created(void* mem) noexcept nogil:
    cdef size_t size = 0
    cdef Origin origin
    if not running[DEVICE] or unrecorded_depth:
        return
    origin.user = origin.library = NO_LINE
    origin.in_worker = False
    # A library's own thread must not wait for the GIL: its holder may be waiting for that thread.
    if PyGILState_GetThisThreadState() != NULL:
        with gil:
            origin = find_origin()
    cl.clGetMemObjectInfo(mem, <uint32_t>MEM_SIZE, sizeof(size), &size, NULL)
    if not cl.clSetMemObjectDestructorCallback(mem, on_destroyed, NULL):
        record_start(DEVICE, mem, size, origin)


cdef void on_destroyed(void* mem, void* _data) noexcept nogil:
    record_end(DEVICE, mem)
