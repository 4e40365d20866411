"""Every wait for a queue, and every look at an event.

The driver's own waits can neither time out nor hear Ctrl-C, so these put a marker on the queue and
watch it. A marker that fails proves nothing: it may fail with one command while others have yet to
run, and on PoCL a later marker then overtakes those. Only `clFinish` still waits for them all.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, nanosleep, timespec

from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc.opencl._driver.entry_points cimport WaitListCall, check, cl

import os
import threading

from armalloc.opencl._driver.quirks import (
    forgets_flushed_work,
    prefers_sleeping_waits,
    runs_commands_at_once,
)


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    QUEUE_DEVICE = 0x1091
    QUEUE_PROPERTIES = 0x1093
    OUT_OF_ORDER = 1
    EVENT_COMMAND_EXECUTION_STATUS = 0x11D3

cdef enum:  # a driver's habits
    SLEEPS = 1
    FORGETS = 2
    RUNS_AT_ONCE = 4

cdef dict habits_by_device = {}

# A wait spins at first, then yields, then sleeps for a small share of the time that it has waited.
cdef double BUSY_SECONDS = 0.00002
cdef double SPIN_SECONDS = 0.002
cdef double SLEEP_SHARE = 1.0 / 256
cdef double LONGEST_SLEEP_SECONDS = 0.005
cdef double SIGNAL_SECONDS = 0.02  # between two looks for Ctrl-C

cdef unsigned long main_thread  # the only one that hears signals
cdef sem_t marker_ended  # only the main thread waits on it
sem_init(&marker_ended, 0, 0)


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
            if time - start >= BUSY_SECONDS:
                sched_yield()
        else:
            pause.tv_nsec = <long>(1e9 * min((time - start) * SLEEP_SHARE, LONGEST_SLEEP_SECONDS))
            nanosleep(&pause, NULL)
        state = state_of(event)
    return state


cdef void sleep_on(sem_t* semaphore, double seconds) noexcept nogil:
    """Until it is posted, a signal comes, or `seconds` (under 1) have gone by."""
    cdef timespec until
    clock_gettime(CLOCK_REALTIME, &until)
    until.tv_nsec += <long>(seconds * 1e9)
    until.tv_sec += until.tv_nsec >= 1_000_000_000
    until.tv_nsec %= 1_000_000_000
    sem_timedwait(semaphore, &until)


cdef void ring(void* _event, int32_t _status, void* _user_data) noexcept nogil:
    sem_post(&marker_ended)


cdef int habits_of(queue) except -1:
    """Those of its device. Each run of a network asks, so this makes no pyopencl object."""
    cdef uintptr_t device = 0
    cl.clGetCommandQueueInfo(handle_of(queue), QUEUE_DEVICE, sizeof(device), &device, NULL)
    habits = habits_by_device.get(device)
    if habits is None:
        habits = habits_by_device[device] = (
            SLEEPS * prefers_sleeping_waits(queue.device)
            | FORGETS * forgets_flushed_work(queue.device)
            | RUNS_AT_ONCE * runs_commands_at_once(queue.device)
        )
    return habits


cdef bint is_in_order(void* queue) noexcept:
    cdef uint64_t properties = OUT_OF_ORDER
    cl.clGetCommandQueueInfo(queue, QUEUE_PROPERTIES, sizeof(properties), &properties, NULL)
    return not properties & OUT_OF_ORDER


cdef int32_t submit(void* queue, int habits) noexcept:
    """Flush a queue. Call it with the GIL."""
    if not habits & FORGETS:
        with nogil:
            return cl.clFlush(queue)
    # Leave an unflushed marker for the program's next `finish`, which the GIL holds off meanwhile.
    return cl.clFlush(queue) or cl.clEnqueueMarkerWithWaitList(queue, 0, NULL, NULL)


cdef int32_t finish_in_driver(queue) except? -1:
    cdef void* handle = handle_of(queue)
    cdef int32_t status
    if habits_of(queue) & FORGETS:
        status = cl.clEnqueueMarkerWithWaitList(handle, 0, NULL, NULL)
        if status:
            return status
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

    def __cinit__(self, queues, bint is_urgent=False):
        cdef WaitListCall enqueue
        cdef void* handle
        cdef int32_t status
        cdef int habits
        self.queues = tuple(queues)
        self.markers = <void**>calloc(len(self.queues) + 1, sizeof(void*))
        if self.markers == NULL:
            raise MemoryError
        for queue in self.queues:
            handle, habits = handle_of(queue), habits_of(queue)
            if habits & RUNS_AT_ONCE:  # nothing is pending, and a marker could deadlock it
                continue
            enqueue = cl.clEnqueueMarkerWithWaitList
            if is_urgent and not habits and is_in_order(handle):
                # There a barrier means the same, and NVIDIA's ends sooner.
                enqueue = cl.clEnqueueBarrierWithWaitList
            with nogil:
                status = enqueue(handle, 0, NULL, &self.markers[self.count])
            check(status, "clEnqueueMarker")
            self.count += 1
            check(submit(handle, habits), "clFlush")  # or the marker might never start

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
        if interpreter_is_exiting():  # no thread would start, and `start` may wait for ever
            return False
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
            if self.failure and interpreter_is_exiting():
                return False
            elif self.failure:
                self.drain.join(until - time)
                if not (self.drain.is_alive() or self.drain.succeeded):
                    return False  # the queues are beyond waiting for
            elif self.rings:  # a post that is left from an earlier wait only costs an iteration
                with nogil:
                    sleep_on(&marker_ended, until - time)
            else:
                with nogil:
                    state = poll(self.markers[self.reached], start, until)
                self.reached += state == 0
            time = now()
        return True


cpdef bint is_complete(event) except -1:
    """Whether a pyopencl Event has ended well, so that its writes can be relied on."""
    return state_of(handle_of(event)) == 0


def flush(queue):
    """As `queue.flush()`, after which some drivers' `finish` would not wait."""
    check(submit(handle_of(queue), habits_of(queue)), "clFlush")


cpdef finish(queue):
    """Wait for all work on `queue`. Unlike the driver's own wait, this hears Ctrl-C."""
    if hears_signals():
        await_fence(Fence.__new__(Fence, (queue,), True), queue)
    else:
        check(finish_in_driver(queue), "clFinish")


cdef bint hears_signals() noexcept:
    return <unsigned long>PyThread_get_thread_ident() == main_thread


cdef int finish_at(queue, void* event) except -1:
    """As `finish`, with no marker: `event` is the last on an in-order queue. This releases it."""
    cdef Fence fence = Fence.__new__(Fence, ())
    fence.markers[0], fence.count, fence.queues = event, 1, (queue,)
    check(submit(handle_of(queue), habits_of(queue)), "clFlush")
    return await_fence(fence, queue)


cdef int await_fence(Fence fence, queue) except -1:
    if fence.count and habits_of(queue) & SLEEPS:  # asked last, while the device is at work
        fence.rings = cl.clSetEventCallback(fence.markers[0], 0, ring, NULL) == 0
    if not fence.wait(INFINITY) and interpreter_is_exiting():
        finish_in_driver(queue)  # in place of the fence's thread
    return check(fence.failure, "a command on the queue")
