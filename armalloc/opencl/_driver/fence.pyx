"""Every wait for a queue, and every look at an event.

The driver's own waits can neither time out nor hear Ctrl-C, so these put a marker on the queue and
poll it. A marker that fails proves nothing: it may fail with one command while others have yet to
run, and on PoCL a later marker then overtakes those. Only `clFinish` still waits for them all.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uintptr_t
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

from armalloc.opencl._driver.entry_points cimport check, cl

import os
import threading


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    EVENT_COMMAND_EXECUTION_STATUS = 0x11D3

# A wait spins at first, then sleeps for a small share of the time that it has waited.
cdef double SPIN_SECONDS = 0.002
cdef double SLEEP_SHARE = 1.0 / 256
cdef double LONGEST_SLEEP_SECONDS = 0.005
cdef double SIGNAL_SECONDS = 0.02  # between two looks for Ctrl-C

cdef unsigned long main_thread  # the only one that hears signals


def _note_main_thread():
    global main_thread
    main_thread = threading.main_thread().ident


_note_main_thread()
os.register_at_fork(after_in_child=_note_main_thread)


cdef inline void* handle_of(wrapper) except NULL:
    return <void*><uintptr_t>wrapper.int_ptr


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef int32_t state_of(void* event) noexcept nogil:
    """Positive while pending, 0 once complete, and negative if the event or this query failed."""
    cdef int32_t state = 1
    cdef int32_t status = cl.clGetEventInfo(
        event, EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL
    )
    if status or state:
        return status or state
    # This returns at once. Unlike the query, it makes the command's writes visible.
    return cl.clWaitForEvents(1, &event)


cdef int32_t poll(void* event, double start, double until) noexcept nogil:
    """The event's state when it ends, or at `until`, for a wait that began at `start`."""
    cdef int32_t state = state_of(event)
    cdef timespec pause
    cdef double time
    pause.tv_sec = 0
    while state > 0:
        time = now()
        if time >= until:
            break
        if time - start < SPIN_SECONDS:
            sched_yield()
        else:
            pause.tv_nsec = <long>(1e9 * min((time - start) * SLEEP_SHARE, LONGEST_SLEEP_SECONDS))
            nanosleep(&pause, NULL)
        state = state_of(event)
    return state


cdef int32_t finish_in_driver(queue) except? -1:
    cdef void* handle = handle_of(queue)
    with nogil:
        return cl.clFinish(handle)


class _Drain(threading.Thread):
    """Calls `clFinish` on queues, for a caller that may not block."""

    def __init__(self, queues):
        super().__init__(name="armalloc-drain", daemon=True)
        self.queues, self.succeeded = queues, False
        self.start()

    def run(self):
        self.succeeded = not any([finish_in_driver(queue) for queue in self.queues])


@cython.final
cdef class Fence:
    """Passes once all that the queues hold now has ended, in order or not. It holds nothing back.

    One thread at a time may use it.
    """

    def __cinit__(self, queues):
        cdef void* handle
        cdef int32_t status
        self.queues = tuple(queues)
        self.markers = <void**>calloc(len(self.queues) + 1, sizeof(void*))
        if self.markers == NULL:
            raise MemoryError
        for queue in self.queues:
            handle = handle_of(queue)
            with nogil:
                status = cl.clEnqueueMarkerWithWaitList(handle, 0, NULL, &self.markers[self.count])
                if status == 0:
                    self.count += 1
                    status = cl.clFlush(handle)  # or the marker might never start
            check(status, "clEnqueueMarker")

    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.count):
            cl.clReleaseEvent(self.markers[index])
        free(self.markers)

    cpdef bint has_passed(self) except -1:
        cdef int32_t state
        while self.reached < self.count and not self.failure:
            state = state_of(self.markers[self.reached])
            if state > 0:
                return False
            self.reached += state == 0
            self.failure = state
        if not self.failure:
            return True
        if self.drain is None or not (self.drain.is_alive() or self.drain.succeeded):
            self.drain = _Drain(self.queues)
        return self.drain.succeeded

    cpdef bint wait(self, double seconds) except -1:
        """Whether it passes within `seconds`. A queue may wait for its caller's user event."""
        cdef double start = now(), time = start, until
        cdef int32_t state
        while not self.has_passed():
            if time - start >= seconds:
                self.waited += time - start
                return False
            PyErr_CheckSignals()
            until = min(time + SIGNAL_SECONDS, start + seconds)
            if self.failure:
                self.drain.join(until - time)
                if not (self.drain.is_alive() or self.drain.succeeded):
                    return False  # the queues are beyond waiting for
            else:
                with nogil:
                    state = poll(self.markers[self.reached], start, until)
                self.reached += state == 0
            time = now()
        return True


cpdef bint is_complete(event) except -1:
    """Whether a pyopencl Event has ended well, so that its writes can be relied on."""
    return state_of(handle_of(event)) == 0


cpdef finish(queue):
    """Wait for all work on `queue`. Unlike the driver's own wait, this hears Ctrl-C."""
    if <unsigned long>PyThread_get_thread_ident() != main_thread:
        check(finish_in_driver(queue), "clFinish")
        return
    cdef Fence fence = Fence.__new__(Fence, (queue,))
    fence.wait(INFINITY)
    check(fence.failure, "a command on the queue")
