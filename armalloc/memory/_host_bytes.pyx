"""A range of host memory, and whatever keeps it valid."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc._native.pages cimport map_pages, page_size, unmap_pages

from armalloc._native.finalizer import finalizer
from armalloc.errors import OutOfMemoryError


cdef extern from *:
    """
    #include <unistd.h>
    #ifdef _SC_LEVEL1_DCACHE_LINESIZE
    #define reported_cache_line() sysconf(_SC_LEVEL1_DCACHE_LINESIZE)
    #else
    #define reported_cache_line() 0
    #endif
    """
    long reported_cache_line()

PAGE_SIZE = page_size()
# Some systems report no line size. 64 bytes also suit the widest vector loads.
CACHE_LINE = max(reported_cache_line(), 64)

# From here up, memory goes back to the system as soon as it is freed.
cdef size_t PAGES_FROM = 128 << 10


@cython.final
cdef class Lease:
    """Calls `give_back(handle)` once: at `end`, or else when it dies."""

    cdef object give_back, handle
    cdef object __weakref__  # cleared only after that call

    def __cinit__(self, give_back, handle):
        self.give_back, self.handle = give_back, handle

    def end(self):
        give_back, self.give_back = self.give_back, None
        if give_back is not None:
            give_back(self.handle)

    def __del__(self):
        try:
            end_at_death(self)
        except Exception:
            # At exit a user's `free` may find its own globals gone.
            if not interpreter_is_exiting():
                raise


cdef object end_at_death = finalizer(Lease.end)


# Hidden from the collector, which therefore never takes its owner or lease apart before it dies.
@cython.final
@cython.no_gc
cdef class HostBytes:
    """Exports `size` bytes at `address`. Every array over them has this object as its base.

    `owner` and `lease` live as long as this object, so an array over it is always valid.
    """

    cdef readonly uintptr_t address
    cdef readonly Py_ssize_t size
    cdef object owner
    cdef Lease lease
    cdef object __weakref__

    def __cinit__(self, uintptr_t address, Py_ssize_t size, owner=None, Lease lease=None):
        self.address = address
        self.size = size
        self.owner = owner
        self.lease = lease

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.address, self.size, False, flags)


def owner_of(HostBytes host_bytes not None):
    return host_bytes.owner


def lease_of(HostBytes host_bytes not None):
    return host_bytes.lease


@cython.final
cdef class Allocation:
    """Fresh, aligned memory from the system, until this object dies."""

    cdef readonly uintptr_t address
    cdef size_t mapped_size  # 0 where the C library gave the memory

    def __cinit__(self, size_t size, size_t alignment):
        cdef void* memory = NULL
        if max(size, alignment) >= PAGES_FROM:
            self.mapped_size = size or 1
            memory = map_pages(self.mapped_size, alignment)
        elif posix_memalign(&memory, max(alignment, sizeof(void*)), size or 1):
            memory = NULL
        if memory == NULL:
            raise OutOfMemoryError(
                f"the host has no {size:,} bytes aligned to {alignment:,}; ask for less"
            )
        self.address = <uintptr_t>memory

    def __dealloc__(self):
        if not self.mapped_size:
            free(<void*>self.address)
        elif self.address:
            unmap_pages(<void*>self.address, self.mapped_size)


def new_host_bytes(size, alignment):
    allocation = Allocation(size, alignment)
    return HostBytes(allocation.address, size, allocation)
