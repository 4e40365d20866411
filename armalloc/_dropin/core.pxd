from libc.stdint cimport uint64_t

from armalloc._dropin.debug cimport Ledger
from armalloc._dropin.heap cimport ARENA, Block, Heap, HeapRegion, heap_give, heap_take
from armalloc._dropin.tape cimport TapeStep, Tape, tape_listens


# Counters that change together are kept apart: compilers would merge neighbours into one vector
# load, which stalls behind the separate stores.
cdef struct Counters:
    uint64_t active_bytes
    uint64_t peak_active_bytes
    uint64_t active_blocks
    uint64_t peak_managed_bytes
    uint64_t allocations
    uint64_t growths
    uint64_t waiting_bytes
    uint64_t driver_calls
    uint64_t waiting_blocks
    uint64_t replayed
    uint64_t missed
    uint64_t bad_frees


# A block is active from `take` or `obtain` until `retire`, which is the program's free. It then
# waits, for as long as something else may touch it, until `recycle`.
cdef class Core:
    cdef readonly uint64_t limit
    cdef readonly uint64_t max_region_size
    cdef readonly Ledger ledger  # None unless debugging
    cdef readonly uint64_t guard  # bytes after each request; 0 unless debugging
    cdef readonly uint64_t stagger  # bytes by which to set large blocks apart in the cache, or 0
    cdef int* mutex  # guards the fields below
    cdef Heap* heap
    cdef Tape tape
    cdef Counters counters
    cdef uint64_t promised  # bytes of regions that are being opened
    cdef HeapRegion** arenas  # of the plan in `tape.steps`
    cdef size_t arena_count
    cdef uint64_t active_planned  # active blocks of those arenas
    cdef uint64_t arena_start  # the tick from which planned blocks belong to them
    cdef Block* waiting_planned

    # For subclasses to define. Called without the lock.
    cdef int open_region(self, HeapRegion* region) except -1 nogil
    cdef void close_region(self, HeapRegion* region) noexcept nogil

    # For a subclass that keeps freed blocks: give them to the heap. Called with the lock.
    cdef void empty_cache(self) noexcept nogil

    # Call these with the lock.
    cdef Block* take_in_pass(self, uint64_t size) noexcept nogil
    cdef void record_allocation(self, Block* block) noexcept nogil
    cdef void record_free(self, Block* block) noexcept nogil
    cdef bint is_obstructed(self, TapeStep* step) noexcept nogil
    cdef void stop_waiting(self, Block* block) noexcept nogil
    cdef void drop_arenas(self) noexcept nogil
    cdef bint resize(self, Block* block, uint64_t size) noexcept nogil
    cdef void release_idle(self) noexcept nogil
    cdef void unlock_and_close(self) noexcept nogil
    cdef HeapRegion* supply(self, uint64_t size) except? NULL nogil

    # Call these without it.
    cdef int setup(self, uint64_t granule, uint64_t max_idle, uint64_t limit, bint debug) except -1
    cdef Block* obtain(self, uint64_t size) except? NULL nogil
    cdef void close(self) noexcept


# The steady path. Call these with the lock, and `unlock_and_close` after `recycle`.

cdef inline void activate(Core core, Block* block, uint64_t size) noexcept nogil:
    cdef Counters* counters = &core.counters
    block.requested, block.tick = size, 0
    counters.allocations += 1
    counters.active_blocks += 1
    counters.active_bytes += size
    if counters.active_bytes > counters.peak_active_bytes:
        counters.peak_active_bytes = counters.active_bytes


cdef inline void deactivate(Core core, Block* block) noexcept nogil:
    core.counters.active_blocks -= 1
    core.counters.active_bytes -= block.requested


cdef inline Block* take(Core core, uint64_t size) noexcept nogil:
    """A block from the memory at hand, or NULL. `size` is from 1 to 2**SIZE_BITS."""
    if tape_listens(&core.tape):
        return core.take_in_pass(size)
    cdef Block* block = heap_take(core.heap, size + core.guard)
    if block != NULL:
        activate(core, block, size)
    return block


cdef inline void retire(Core core, Block* block) noexcept nogil:
    deactivate(core, block)
    core.counters.waiting_blocks += 1
    core.counters.waiting_bytes += block.requested
    if block.tick:
        core.record_free(block)


cdef inline void recycle(Core core, Block* block) noexcept nogil:
    core.counters.waiting_blocks -= 1
    core.counters.waiting_bytes -= block.requested
    if block.tick and block.region.tier == ARENA:
        core.stop_waiting(block)
    heap_give(core.heap, block)


cdef inline void give(Core core, Block* block) noexcept nogil:
    """Free a block that need not wait."""
    if block.tick:
        retire(core, block)
        recycle(core, block)
        return
    deactivate(core, block)
    heap_give(core.heap, block)
