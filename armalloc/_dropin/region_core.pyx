# cython: cdivision=True
"""The core of a pool whose memory comes from a driver, in regions that cannot move or shrink."""

cimport cython
from libc.stdlib cimport calloc, free

from armalloc._dropin.core cimport HeapWalk
from armalloc._dropin.heap cimport (
    CLASS_BITS,
    CLASS_MASK,
    class_of,
    class_size,
    heap_delete,
    heap_divide,
    heap_fit,
    heap_fit_tightly,
    heap_give,
    heap_grow,
    heap_new,
    heap_prepare_growth,
    heap_return,
    heap_tight_size,
    heap_trim,
)
from armalloc._dropin.heap_check cimport walk_heap
from armalloc._dropin.suballocation cimport can_afford
from armalloc._native.spinlock cimport lock, unlock


@cython.no_gc_clear
cdef class RegionCore(Core):
    """A subclass supplies the regions, calls `setup` and `make_heap` first and `close` last."""

    cdef int make_heap(self, uint64_t granule) except -1:
        self.heap = heap_new(granule, self.max_idle)
        if self.heap == NULL:
            raise MemoryError
        self.spare_nodes = &self.heap.spare_nodes
        self.alignment = max(self.alignment, self.heap.granule)
        return 0

    cdef void close(self) noexcept:
        if self.heap == NULL:
            return
        lock(self.mutex)
        self.forget_plan()
        while self.heap.held:
            heap_trim(self.heap)
            if self.heap.held:
                heap_return(self.heap, self.heap.busy.next)
        self.unlock_and_close()
        heap_delete(self.heap)

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        """Set `region.handle` to `region.size` bytes; or return 0, where there are none."""
        return 0

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        pass

    cdef void unlock_and_close(self) noexcept nogil:
        cdef HeapRegion* region = self.heap.returned
        cdef HeapRegion* following
        self.heap.returned = NULL
        unlock(self.mutex)
        while region != NULL:
            following = region.next
            self.close_region(region)
            free(region)
            region = following

    cdef HeapRegion* supply(self, uint64_t size) except? NULL nogil:
        """Open a region within the limit. It unlocks meanwhile, and raises unlocked."""
        if size > self.max_region_size or self.heap.held + self.promised + size > self.limit:
            return NULL
        cdef HeapRegion* region = <HeapRegion*>calloc(1, sizeof(HeapRegion))
        if region == NULL:
            return NULL
        cdef bint opened = False
        region.size = size
        self.promised += size
        self.unlock_and_close()
        try:
            opened = self.open_region(region)
        finally:
            if not opened:
                free(region)
                lock(self.mutex)
                self.promised -= size
                unlock(self.mutex)
        lock(self.mutex)
        if not opened:
            return NULL
        self.promised -= size
        self.counters.driver_calls += 1
        self.counters.peak_managed_bytes = max(
            self.counters.peak_managed_bytes, self.heap.held + size
        )
        return region

    cdef Block* fit(self, uint64_t size, bint exact) noexcept nogil:
        return heap_fit_tightly(self.heap, size, False) if exact else heap_fit(self.heap, size)

    cdef Block* grow(self, uint64_t size, bint exact) except? NULL nogil:
        """In turn: fit, grow by the heap's rule, trim and grow by the least, or use any hole."""
        cdef Block* block = NULL if exact else heap_fit(self.heap, size)
        if block == NULL:
            block = heap_fit_tightly(self.heap, size, False)
        if block != NULL or size > self.max_region_size:
            return block
        cdef HeapRegion* region = NULL
        if not exact:
            region = self.supply(
                heap_prepare_growth(self.heap, size, self.limit, self.max_region_size)
            )
        if region == NULL:
            # Other arenas may need the empty regions, so keep them while the budget allows.
            if not (exact and can_afford(self, size + self.heap.empty_bytes)):
                heap_trim(self.heap)
            region = self.supply(heap_tight_size(self.heap, size))
        if region == NULL:
            return heap_fit_tightly(self.heap, size, True)
        block = heap_grow(self.heap, region, size)
        self.counters.growths += block != NULL
        return block

    cdef void put_back(self, Block* block) noexcept nogil:
        heap_give(self.heap, block)

    cdef void divide(self, Block* lower, Block* upper) noexcept nogil:
        heap_divide(self.heap, lower, upper)

    cdef Block* reshape(self, Block* block, uint64_t size) noexcept nogil:
        return block if block.size - block.size // 8 <= size <= block.size else NULL

    cdef void shrink(self) noexcept nogil:
        self.heap.max_empty_bytes = self.max_idle
        heap_trim(self.heap)

    cdef uint64_t held_bytes(self) noexcept nogil:
        return self.heap.held

    cdef uint64_t pinned_bytes(self) noexcept nogil:
        return self.heap.held - self.heap.empty_bytes

    cdef void walk(self, HeapWalk* found) noexcept nogil:
        walk_heap(self.heap, found)
        if self.heap.held > self.limit:
            found.fault = "the limit is passed"

    def bin_number(self, uint64_t size):
        return class_of(class_size(self.heap, max(size, <uint64_t>1)))

    def alloc_size(self, bin_number):
        steps = (1 << CLASS_BITS) + (bin_number & CLASS_MASK)
        return steps << (bin_number >> CLASS_BITS) >> CLASS_BITS
