"""The core of a pool whose arrays are born in memory that a device shares."""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Restore, PyErr_SetInterrupt
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from armalloc._dropin.block cimport HeapRegion
from armalloc._dropin.region_core cimport RegionCore
from armalloc._native.pages cimport map_addresses, replace_pages, unmap_pages

from contextvars import Context


@cython.final
@cython.no_gc_clear
cdef class SharedCore(RegionCore):
    """`lease(size)` gives an object with an `address`, which holds the memory while it lives."""

    cdef object lease
    cdef object __weakref__

    def __cinit__(self, lease, uint64_t alignment, uint64_t limit, uint64_t max_idle, bint debug):
        self.lease = lease
        self.setup(limit, max_idle, debug)
        self.make_heap(alignment)

    def __dealloc__(self):
        self.close()

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        cdef PyObject* kind
        cdef PyObject* value
        cdef PyObject* traceback
        with gil:
            PyErr_Fetch(&kind, &value, &traceback)
            self.take_lease(region)
            PyErr_Restore(kind, value, traceback)
        return region.handle != NULL

    cdef void take_lease(self, HeapRegion* region) noexcept:
        cdef bint interrupted = False
        while region.handle == NULL:
            try:
                # In an empty context, so that any arrays made on the way come from no pool.
                lease = Context().run(self.lease, region.size)
                region.address = <char*><uintptr_t>lease.address
                Py_INCREF(lease)
                region.handle = <void*>lease
            except KeyboardInterrupt:  # an allocator cannot raise it, so it is put off
                interrupted = True
            except MemoryError:
                break
        if interrupted:
            PyErr_SetInterrupt()

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        with gil:
            Py_DECREF(<object>region.handle)


@cython.final
cdef class Snapshot:
    """A private copy of whole pages, which can take their place in a forked child."""

    cdef void* original
    cdef void* copy
    cdef size_t size

    def __cinit__(self, uintptr_t address, size_t size):
        self.original, self.size = <void*>address, size
        self.copy = map_addresses(size, 0, True)
        if self.copy == NULL:
            raise MemoryError
        memcpy(self.copy, self.original, size)

    def __dealloc__(self):
        if self.copy != NULL:
            unmap_pages(self.copy, self.size)

    def take_place(self):
        if self.copy == NULL or not replace_pages(self.copy, self.original, self.size):
            return False
        self.copy = NULL
        return True


def keep_for_ever(thing):
    """Not even the interpreter's exit drops it."""
    Py_INCREF(thing)
