"""The core of a pool whose arrays are allocated in a driver's memory.

A forked child gets a private copy of that memory, and goes on with ordinary pages.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport HeapRegion, round_up
from armalloc._dropin.region_core cimport RegionCore
from armalloc._native.fork_copies cimport ForkCopy, count_forks
from armalloc._native.pages cimport (
    HUGE_FROM,
    advise_huge_pages,
    discard_pages,
    map_addresses,
    page_size,
    unmap_pages,
)

from contextvars import Context

from armalloc.errors import ArmallocError


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void*) except -1, void* argument)


@cython.final
@cython.no_gc_clear
cdef class SharedCore(RegionCore):
    """`borrow(size)` gives an object that keeps whole pages at its `address`.

    Where it refuses, ordinary pages serve instead, and `complain` is called with the error.
    """

    cdef object borrow, complain
    cdef unsigned forks
    cdef bint huge

    def __cinit__(
        self,
        uint64_t limit,
        uint64_t max_idle,
        bint debug,
        uint64_t alignment,
        bint huge,
        borrow,
        complain,
    ):
        self.borrow, self.complain, self.forks, self.huge = borrow, complain, count_forks(), huge
        self.setup(limit, max_idle, debug)
        self.make_heap(alignment)

    def __dealloc__(self):
        self.close()

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        with gil:
            self.find_pages(region, round_up(region.size, page_size()))
        return region.address != NULL

    cdef void find_pages(self, HeapRegion* region, size_t size) noexcept:
        """Python runs in an empty context, so that any arrays that it makes come from no pool."""
        refusal = interruption = None
        while self.forks == count_forks() and region.address == NULL and refusal is None:
            try:
                back_with(region, size, Context().run(self.borrow, size))
            except (ArmallocError, MemoryError) as error:
                refusal = reason_of(error)
            except BaseException as error:
                # A signal's handler may raise anything, as for a timeout. An error that comes
                # again is no signal's.
                if isinstance(error, Exception) and isinstance(interruption, Exception):
                    refusal, interruption = reason_of(error), None
                else:
                    interruption = error
        if region.address == NULL:
            region.address = <char*>map_addresses(size, 0, True)
            if region.address != NULL and self.huge and size >= HUGE_FROM:
                advise_huge_pages(region.address, size)
        try:
            if refusal is not None and region.address != NULL:
                Context().run(self.complain, refusal)
        except (KeyboardInterrupt, SystemExit) as error:
            interruption = error
        if interruption is not None:  # from a signal's handler. An allocator cannot raise it.
            Py_INCREF(interruption)
            Py_AddPendingCall(raise_later, <void*>interruption)

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        if region.handle == NULL:
            unmap_pages(region.address, round_up(region.size, page_size()))
            return
        with gil:
            if (<ForkCopy>region.handle).is_inherited():  # the driver still lists these addresses
                discard_pages(region.address, round_up(region.size, page_size()))
            Py_DECREF(<object>region.handle)


cdef str reason_of(error):
    return str(error) or type(error).__name__


cdef int raise_later(void* reference) except -1:
    error = <object>reference
    Py_DECREF(error)
    raise error


cdef int back_with(HeapRegion* region, size_t size, object owner) except -1:
    """A region of a driver's pages has a ForkCopy as its handle, and any other has none."""
    cdef ForkCopy pages = ForkCopy(owner.address, size, owner)
    pages.range.users = &region.users
    Py_INCREF(pages)
    region.address, region.handle = pages.range.address, <void*>pages
    return 0
