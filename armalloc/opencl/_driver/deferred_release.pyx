"""Keeps the memory behind an OpenCL buffer until the driver has destroyed the buffer.

The destructor callback comes on any thread, perhaps under the driver's locks or after the
interpreter has gone. So it only links its keeper into a list, and `reap` runs the Python side.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, uintptr_t

from armalloc.opencl._driver.entry_points cimport check, cl
from armalloc.opencl._driver.fence cimport Fence

import threading
import time
from collections import deque
from sys import is_finalizing


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)

cdef extern from *:
    """
    #define swap_if_unchanged(place, expected, value) \
        __atomic_compare_exchange_n(place, expected, value, 1, __ATOMIC_RELEASE, __ATOMIC_RELAXED)
    #define take_all(place) __atomic_exchange_n(place, NULL, __ATOMIC_ACQUIRE)
    """
    bint swap_if_unchanged(Link** place, Link** expected, Link* value) nogil
    Link* take_all(Link** place) nogil

cdef struct Link:
    Link* next
    void* keeper  # owns one reference

cdef Link* destroyed = NULL  # a lock-free stack, so that neither fork nor exit finds a lock held
cdef sem_t wake_reaper
sem_init(&wake_reaper, 0, 0)
cdef dict reapers = {}
cdef object fenced = deque()  # of (fence, owners)
cdef object interpreter_is_exiting = is_finalizing  # module globals are gone by then


cdef void on_destroyed(void* _mem, void* user_data) noexcept nogil:
    cdef Link* link = <Link*>user_data
    link.next = NULL
    while not swap_if_unchanged(&destroyed, &link.next, link):
        pass
    sem_post(&wake_reaper)


cdef void on_marker(void* _event, int32_t _status, void* _user_data) noexcept nogil:
    sem_post(&wake_reaper)


@cython.final
@cython.no_gc
cdef class Keeper:
    """Holds `owner` until the driver has destroyed `buffer`.

    Memory must be kept by a parent: PoCL may report a sub-buffer destroyed while a kernel uses it.
    """

    cdef Link link
    cdef object owner
    cdef bint done

    def __cinit__(self, buffer, owner):
        cdef void* mem = <void*><uintptr_t>buffer.int_ptr
        if not reapers:
            start_reaper()
        self.owner = owner
        self.link.keeper = <void*>self
        check(
            cl.clSetMemObjectDestructorCallback(mem, on_destroyed, &self.link),
            "clSetMemObjectDestructorCallback",
        )
        Py_INCREF(self)

    def wait(self, double seconds):
        """Wait until the owner has been dropped, for at most `seconds`."""
        deadline = time.monotonic() + seconds
        reap()
        while not self.done and time.monotonic() < deadline:
            time.sleep(1e-5)
            reap()


def keep_until_idle(list queues not None, list owners not None):
    """Empty `owners` once the work now on `queues` is done; at exit, or on an error, never."""
    cdef Py_ssize_t index
    Py_INCREF(owners)
    if interpreter_is_exiting():
        return
    cdef Fence fence = Fence(queues)
    fenced.append((fence, owners))
    Py_DECREF(owners)
    for index in range(fence.count):
        check(cl.clSetEventCallback(fence.markers[index], 0, on_marker, NULL), "clSetEventCallback")
    reap()


cdef int pass_fences() except -1:
    cdef Fence fence
    for _ in range(len(fenced)):
        try:
            fence, owners = fenced.popleft()
        except IndexError:  # another thread was quicker
            break
        if not fence.has_passed():
            fenced.append((fence, owners))
            if not fence.has_passed():  # else the reaper may have looked just too early
                continue
        owners.clear()
    return 0


cpdef reap():
    """Drop the owners that have been kept long enough."""
    if fenced and not interpreter_is_exiting():
        pass_fences()
    cdef Link* link = take_all(&destroyed)
    cdef Keeper keeper
    while link != NULL:
        keeper = <Keeper>link.keeper
        link = link.next
        keeper.owner = None
        keeper.done = True
        Py_DECREF(keeper)
        if link == NULL:  # an owner may have been a buffer with a keeper of its own
            link = take_all(&destroyed)


def reap_forever():
    while True:
        with nogil:
            sem_wait(&wake_reaper)
        reap()


cdef start_reaper():
    thread = threading.Thread(target=reap_forever, name="armalloc-reaper", daemon=True)
    if reapers.setdefault("only", thread) is thread:
        thread.start()
