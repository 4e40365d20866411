from libc.stdint cimport uint64_t

from armalloc._dropin.block cimport Block, HeapRegion
from armalloc._dropin.core cimport Core, activate, count_free
from armalloc._dropin.heap cimport Heap, heap_fit, heap_give
from armalloc._dropin.pass_log cimport is_logging


cdef class RegionCore(Core):
    cdef Heap* heap
    cdef uint64_t promised  # bytes of regions that are being opened

    # For subclasses to define. Called without the lock.
    cdef int open_region(self, HeapRegion* region) except -1 nogil
    cdef void close_region(self, HeapRegion* region) noexcept nogil

    # Call this with the lock.
    cdef HeapRegion* supply(self, uint64_t size) except? NULL nogil

    # Call these without it.
    cdef int make_heap(self, uint64_t granule) except -1
    cdef void close(self) noexcept


# The steady path, free of indirect calls. Call these with the lock, and `unlock_and_close` after
# `give`.

cdef inline Block* take(RegionCore core, uint64_t size) noexcept nogil:
    """As `Core.take`."""
    if is_logging(&core.log):
        return core.take(size)
    cdef Block* block = heap_fit(core.heap, size + core.guard)
    if block != NULL:
        activate(core, block, size)
    return block


cdef inline void give(RegionCore core, Block* block) noexcept nogil:
    """Free a block that need not wait."""
    if block.tick:
        core.deactivate(block)
        core.recycle(block)
        return
    count_free(&core.counters, block.requested)
    heap_give(core.heap, block)
