"""Direct calls into the OpenCL loader, for what pyopencl does not offer."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uintptr_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

import ctypes
import threading

import pyopencl

from armalloc.errors import ArmallocError, OutOfMemoryError


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    # A wait spins at first, then sleeps for a small share of the time it has waited.
    SPIN_NANOSECONDS = 2_000_000
    SLEEP_SHARE = 256
    LONGEST_SLEEP_NANOSECONDS = 5_000_000
    SIGNAL_NANOSECONDS = 20_000_000

# pyopencl's wheels bundle their own loader; its extension module leads to the right one.
loader = ctypes.CDLL(pyopencl._cl.__file__)
OUT_OF_MEMORY_STATUSES = (-4, -5, -6)


cdef void* entry_point(str name) except NULL:
    return <void*><uintptr_t>ctypes.cast(loader[name], ctypes.c_void_p).value


cl.clFlush = <HandleCall>entry_point("clFlush")
cl.clFinish = <HandleCall>entry_point("clFinish")
cl.clReleaseEvent = <HandleCall>entry_point("clReleaseEvent")
cl.clGetEventInfo = <InfoCall>entry_point("clGetEventInfo")
cl.clGetMemObjectInfo = <InfoCall>entry_point("clGetMemObjectInfo")
cl.clEnqueueMarkerWithWaitList = <WaitListCall>entry_point("clEnqueueMarkerWithWaitList")
cl.clEnqueueMapBuffer = <MapCall>entry_point("clEnqueueMapBuffer")
cl.clEnqueueUnmapMemObject = <UnmapCall>entry_point("clEnqueueUnmapMemObject")
cl.clSetEventCallback = <EventCallbackCall>entry_point("clSetEventCallback")
cl.clSetMemObjectDestructorCallback = <MemCallbackCall>entry_point(
    "clSetMemObjectDestructorCallback"
)


cdef int check(int32_t status, str call) except -1:
    if status in OUT_OF_MEMORY_STATUSES:
        raise OutOfMemoryError(f"{call} ran out of memory or resources (OpenCL error {status})")
    if status < 0:
        raise ArmallocError(f"{call} failed with OpenCL error {status}")
    return 0


cdef int64_t nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef int32_t poll(void* event, int64_t start) noexcept nogil:
    """Return the event's status once it has ended, or once signals are due a look."""
    cdef int32_t state = 1, status
    cdef int64_t now = nanoseconds(), until = now + SIGNAL_NANOSECONDS
    cdef timespec pause
    pause.tv_sec = 0
    while now < until:
        status = cl.clGetEventInfo(
            event, EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL
        )
        if status or state <= 0:
            return status or state
        if now - start < SPIN_NANOSECONDS:
            sched_yield()
        else:
            pause.tv_nsec = min((now - start) // SLEEP_SHARE, LONGEST_SLEEP_NANOSECONDS)
            nanosleep(&pause, NULL)
        now = nanoseconds()
    return state


def finish(queue):
    """Wait for all work on `queue`. Unlike the driver's own wait, this hears Ctrl-C."""
    cdef void* handle = <void*><uintptr_t>queue.int_ptr
    cdef void* marker = NULL
    cdef int32_t state = 1
    cdef int64_t start = nanoseconds()
    if threading.get_ident() != threading.main_thread().ident:  # no signal reaches this thread
        with nogil:
            state = cl.clFinish(handle)
        check(state, "clFinish")
        return
    check(cl.clEnqueueMarkerWithWaitList(handle, 0, NULL, &marker), "clEnqueueMarker")
    try:
        check(cl.clFlush(handle), "clFlush")
        while state > 0:
            PyErr_CheckSignals()
            with nogil:
                state = poll(marker, start)
        check(state, "a command on the queue")
    finally:
        cl.clReleaseEvent(marker)
