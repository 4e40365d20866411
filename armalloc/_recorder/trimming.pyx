"""Trims the pools of a whole program when their idle memory would raise its peak.

A program that knows of no pool expects a freed device array to leave room for an image, a raw
buffer or another context's array; and for a NumPy array, where the device's memory is the host's.
Below the peak nothing is trimmed, so a loop keeps its memory.

Within NumPy's allocator, no Python code may run and the GIL must be kept: NumPy counts on that to
read a list that another thread appends to. So this calls only the pools' compiled cores.
"""

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport uint64_t, uintptr_t

from armalloc._native.address_map cimport AddressMap, address_map_add, address_map_pop
from armalloc._native.collector cimport pause_collector, resume_collector
from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc._native.spinlock cimport assign_lock, lock, try_lock, unlock
from armalloc._recorder.recorder cimport DEVICE, HOST

import os

from armalloc.errors import ArmallocError


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void*) except -1, void* argument)

cdef enum:
    # Idle memory may raise the peak by the larger of these: bytes, and a share of the peak.
    SLACK_BYTES = 4 << 20
    SLACK_SHARE = 16
    OVERHEAD_SHARE = 4  # of its live bytes, what a pool may need beside them for rounding and holes

cdef int* mutex = assign_lock()  # guards the next two
cdef AddressMap sizes
cdef uint64_t counted_bytes = 0

cdef bint counted_memories[2]
is_counted = counted_memories
cdef tuple device_cores = ()
cdef object numpy_core = None
cdef uint64_t peak = 0  # of the bytes that were needed
cdef int busy = 0  # one thread trims at a time, and none waits for another


def set_device_pools(tuple pools not None, bint use_host_memory):
    global device_cores
    device_cores = tuple([pool._core for pool in pools])
    is_counted[DEVICE] = True
    is_counted[HOST] |= use_host_memory


def set_numpy_pool(pool):
    global numpy_core
    numpy_core = pool._core


def _forget_after_fork():
    """A forked child must not call its parent's driver."""
    global device_cores, busy
    device_cores, busy = (), 0


os.register_at_fork(after_in_child=_forget_after_fork)


cdef void count_start(void* key, size_t size) noexcept nogil:
    global counted_bytes
    count_end(key)  # NumPy may have freed the last one under a wrong size
    lock(mutex)
    if address_map_add(&sizes, key, <void*><uintptr_t>size):
        counted_bytes += size
    unlock(mutex)


cdef void count_end(void* key) noexcept nogil:
    global counted_bytes
    lock(mutex)
    counted_bytes -= <uintptr_t>address_map_pop(&sizes, key)
    unlock(mutex)


cdef void make_room(size_t coming, source) noexcept:
    cdef PyObject* pending[3]
    if not try_lock(&busy):
        return
    cdef bint in_numpy = source == HOST
    cdef bint collects = in_numpy and pause_collector()
    PyErr_Fetch(&pending[0], &pending[1], &pending[2])
    try:
        if not interpreter_is_exiting():
            trim_if_above_peak(coming, source, in_numpy)
    except (ArmallocError, MemoryError):
        pass  # the pool's own next call will meet it
    except BaseException as error:  # as from a signal's handler. An allocator cannot raise it.
        Py_INCREF(error)
        Py_AddPendingCall(raise_later, <void*>error)
    if collects:
        resume_collector()
    unlock(&busy)
    PyErr_Restore(pending[0], pending[1], pending[2])


cdef int raise_later(void* reference) except -1:
    error = <object>reference
    Py_DECREF(error)
    raise error


cdef int trim_if_above_peak(size_t coming, source, bint in_numpy) except -1:
    global peak
    cdef uint64_t live, idle, spare = 0
    cdef list to_trim = []
    lock(mutex)
    cdef uint64_t needed = counted_bytes
    unlock(mutex)
    cores = device_cores
    if numpy_core is not None and is_counted[HOST] and not in_numpy:
        cores += (numpy_core,)
    for core in cores:
        counts = core.count(keep_gil=in_numpy)
        live = counts["active_bytes"] + counts["waiting_bytes"]
        idle = max(counts["managed_bytes"] - live, 0)
        if core is not numpy_core:  # whose arrays are counted one by one
            needed += live
        if core is source:
            needed += min(idle, live // OVERHEAD_SHARE)
        elif idle >= LARGE:
            spare += idle
            to_trim.append(core)
    peak = max(peak, needed)  # without `coming`, which the driver may refuse
    cdef uint64_t bound = max(peak, needed + coming)
    if needed + coming + spare > bound + max(bound // SLACK_SHARE, <uint64_t>SLACK_BYTES):
        for core in to_trim:
            core.trim(keep_gil=in_numpy)
    return 0
