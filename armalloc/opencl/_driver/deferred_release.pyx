"""Keeps the memory behind an OpenCL buffer for as long as a command may touch it.

That takes two steps. The driver's destructor callback says that no new command can name the buffer.
It should also mean that the old ones have ended, but Rusticl calls it as soon as it has submitted
them. So a fence on every queue that has used the buffer must then pass.

The callback comes on any thread, perhaps under the driver's locks or after the interpreter has
gone. So it only links its release into a list, and `reap` does the rest.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, uintptr_t

from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc.opencl._driver.entry_points cimport check, cl
from armalloc.opencl._driver.fence cimport Fence, sem_init, sem_post, sem_t, sem_wait, sleep_on

import threading
import time
from collections import deque

from armalloc.errors import ArmallocError
from armalloc.opencl._driver.quirks import kernels_hold_arguments


cdef extern from *:
    """
    #define swap_if_unchanged(place, expected, value) \
        __atomic_compare_exchange_n(place, expected, value, 1, __ATOMIC_RELEASE, __ATOMIC_RELAXED)
    #define take_all(place) __atomic_exchange_n(place, NULL, __ATOMIC_ACQUIRE)
    """
    bint swap_if_unchanged(Link** place, Link** expected, Link* value) nogil
    Link* take_all(Link** place) nogil

# Only time tells an idle queue from a busy one: on either, a marker takes a moment.
IDLE_SECONDS = 0.1
# Drivers destroy a buffer a moment after its last command ends, unless something still holds it.
DESTRUCTION_SECONDS = 0.25

cdef double RETRY_SECONDS = 0.1  # a marker that fails may call no callback

cdef struct Link:
    Link* next
    void* release  # owns one reference

cdef Link* destroyed = NULL  # a lock-free stack, so that neither fork nor exit finds a lock held
cdef sem_t wake_reaper
sem_init(&wake_reaper, 0, 0)
cdef dict reapers = {}
cdef object fenced = deque()  # of FencedReleases. A thread pops one before it touches it.
cdef set unfinished = set()  # the same FencedReleases, popped or not


cdef void on_destroyed(void* _mem, void* user_data) noexcept nogil:
    cdef Link* link = <Link*>user_data
    link.next = NULL
    while not swap_if_unchanged(&destroyed, &link.next, link):
        pass
    sem_post(&wake_reaper)


cdef void on_marker(void* _event, int32_t _status, void* _user_data) noexcept nogil:
    sem_post(&wake_reaper)


@cython.no_gc
cdef class FencedRelease:
    """Owners that are dropped once a fence on some queues has passed."""

    cdef list owners
    cdef dict queues  # by handle
    cdef object context  # on Intel's driver, a queue does not keep its context alive
    cdef Fence fence
    cdef bint started, done

    cdef int start(self) except -1:
        self.started = True
        if not self.queues:
            return self.end()
        unfinished.add(self)
        fenced.append(self)
        return sem_post(&wake_reaper)

    cdef bint has_passed(self) except -1:
        """After a failure of the driver, the next call tries again."""
        cdef Py_ssize_t index
        try:
            if self.fence is None:
                self.fence = Fence.__new__(Fence, list(self.queues.values()))
                for index in range(self.fence.count):  # where this fails, the reaper looks anyway
                    cl.clSetEventCallback(self.fence.markers[index], 0, on_marker, NULL)
            return self.fence.has_passed()
        except (ArmallocError, MemoryError, RuntimeError):  # the last: no thread could be started
            return False

    cdef int end(self) except -1:
        unfinished.discard(self)
        self.fence = None
        self.queues.clear()
        self.owners.clear()
        self.context, self.done = None, True
        return 0


@cython.final
@cython.no_gc
cdef class DeferredRelease(FencedRelease):
    """Holds `owner` until the driver has destroyed `buffer`, and the queues have caught up.

    Memory must be kept by a parent: PoCL may report a sub-buffer destroyed while a kernel uses it.
    """

    cdef Link link
    cdef object tracker

    def __cinit__(self, buffer, owner, tracker=None):
        start_reaper()
        self.owners, self.queues = [owner], {}
        self.tracker, self.context = tracker, buffer.context
        self.link.release = <void*>self
        cdef void* mem = <void*><uintptr_t>buffer.int_ptr
        check(
            cl.clSetMemObjectDestructorCallback(mem, on_destroyed, &self.link),
            "clSetMemObjectDestructorCallback",
        )
        Py_INCREF(self)

    cdef int start(self) except -1:
        self.queues, self.tracker = self.queues_in_use(), None
        return FencedRelease.start(self)

    cdef dict queues_in_use(self):
        tracker = self.tracker
        return self.queues.copy() if tracker is None else by_handle(tracker.queues())

    def wait(self):
        """Drop the owner before returning, if the queues are idle and nothing holds the buffer."""
        reap()
        context = self.context
        if context is None or not are_idle(self.queues_in_use()):
            return
        is_often_held = not self.started and kernels_hold_arguments(context.devices[0])
        deadline = time.monotonic() + DESTRUCTION_SECONDS / (10 if is_often_held else 1)
        while not self.done and time.monotonic() < deadline:
            time.sleep(1e-5)
            reap()


cpdef dict by_handle(list queues):
    return {queue.int_ptr: queue for queue in queues}


def keep_until_idle(list queues not None, list owners not None):
    """Empty `owners` once the work now on `queues` is done; at exit, or on an error, never."""
    Py_INCREF(owners)
    if interpreter_is_exiting():
        return
    start_reaper()
    cdef FencedRelease release = FencedRelease.__new__(FencedRelease)
    release.owners, release.queues = owners, by_handle(queues)
    release.context = queues[0].context if queues else None
    release.start()
    Py_DECREF(owners)
    reap()


def drop_when_idle(tracker, list owners not None):
    """As `keep_until_idle` for a tracker's queues, but before returning if those are idle."""
    if interpreter_is_exiting():
        return keep_until_idle([], owners)
    queues = tracker.queues()
    if are_idle(by_handle(queues)):
        owners.clear()
    else:
        keep_until_idle(queues, owners)


cpdef bint are_idle(dict queues) except -1:
    """Queues that prove busy are remembered until they catch up, and so are waited for once."""
    cdef FencedRelease busy
    for busy in unfinished.copy():
        if not busy.owners and busy.queues and busy.queues.keys() <= queues.keys():
            return False
    busy = FencedRelease.__new__(FencedRelease)
    busy.owners, busy.queues = [], queues
    if busy.has_passed() or busy.fence is not None and busy.fence.wait(IDLE_SECONDS):
        return True
    busy.context = next(iter(queues.values())).context
    busy.start()
    return False


cdef int pass_fences() except -1:
    cdef FencedRelease release
    cdef bint passed
    for _ in range(len(fenced)):
        try:
            release = fenced.popleft()
        except IndexError:  # another thread was quicker
            break
        passed = False
        try:
            passed = release.has_passed()
        finally:
            if not passed:
                fenced.append(release)
        if passed:
            release.end()
    return 0


cdef int start_destroyed() except -1:
    cdef Link* link = take_all(&destroyed)
    cdef DeferredRelease release
    while link != NULL:
        release = <DeferredRelease>link.release
        link = link.next
        release.start()
        Py_DECREF(release)
        if link == NULL:  # an owner may have been a buffer with a deferred release of its own
            link = take_all(&destroyed)
    return 0


cpdef reap():
    """Drop the owners that have been kept long enough. A dying interpreter keeps them all."""
    if interpreter_is_exiting():
        return
    start_destroyed()
    if fenced:
        pass_fences()
        start_destroyed()  # so that a chain of sub-buffers goes before the next is begun


def reap_forever():
    cdef bint has_fences
    while True:
        has_fences = len(unfinished)
        with nogil:
            if has_fences:
                sleep_on(&wake_reaper, RETRY_SECONDS)
            else:
                sem_wait(&wake_reaper)
        reap()


cdef int start_reaper() except -1:
    if not reapers and not interpreter_is_exiting():  # there `start` may wait for ever
        thread = threading.Thread(target=reap_forever, name="armalloc-reaper", daemon=True)
        if reapers.setdefault("only", thread) is thread:
            thread.start()
    return 0
