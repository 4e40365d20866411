from libc.stdint cimport int64_t, uint64_t

from armalloc._dropin.arena cimport Arena
from armalloc._dropin.block cimport Block
from armalloc._dropin.debug cimport DebugInfo
from armalloc._dropin.pass_log cimport PassLog


# Counters that change together are not neighbours. A compiler would merge their loads into one
# vector load, which stalls behind the separate stores.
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

# What a walk through a whole heap finds.
cdef struct HeapWalk:
    uint64_t regions
    uint64_t idle_blocks
    uint64_t largest_hole
    uint64_t taken_blocks
    const char* fault  # a broken invariant, or NULL

# Addresses that are known to read as zeros.
cdef struct Zeros:
    uint64_t start
    uint64_t end

# Callbacks to the NumPy handler, which divides blocks into cells and counts each cell as a block.
cdef struct SlabCallbacks:
    void* context
    void (*return_idle)(void* context) noexcept nogil
    # Checks the slabs, and returns the live cells less the heap's blocks that the handler holds.
    int64_t (*check)(void* context, HeapWalk* found) noexcept nogil


# A block is active from `take` or `obtain` until the program frees it, which calls `deactivate`. It
# then waits while a queue or a map may still touch it, until `recycle` makes it idle.
cdef class Core:
    cdef readonly uint64_t limit
    cdef readonly uint64_t max_region_size
    cdef readonly DebugInfo debug_info  # None unless debugging
    cdef readonly uint64_t guard  # bytes after each request; 0 unless debugging
    cdef readonly uint64_t alignment  # of arenas and their suballocations
    cdef readonly bint supports_arenas  # else `planned()` only records
    cdef SlabCallbacks slab_callbacks
    cdef int* mutex  # guards the fields below, and the heap
    cdef Block** spare_nodes  # the heap's
    cdef uint64_t max_idle
    cdef PassLog log
    cdef Counters counters
    cdef Arena* arenas
    cdef size_t arena_count
    cdef size_t arenas_held
    cdef uint64_t suballocations  # active or waiting
    cdef uint64_t planned_peak  # the most bytes that a planned pass may take
    cdef uint64_t expected_peak  # `planned_peak` plus the bytes live when this pass began

    # Call these with the lock. The first group is the heap, for a subclass to define.
    cdef Block* fit(self, uint64_t size, bint exact) noexcept nogil
    cdef Block* grow(self, uint64_t size, bint exact) except? NULL nogil
    cdef void put_back(self, Block* block) noexcept nogil
    cdef void divide(self, Block* lower, Block* upper) noexcept nogil
    cdef Block* reshape(self, Block* block, uint64_t size) noexcept nogil
    cdef Zeros known_zeros(self, Block* block) noexcept nogil
    cdef void shrink(self) noexcept nogil
    cdef uint64_t held_bytes(self) noexcept nogil
    cdef uint64_t pinned_bytes(self) noexcept nogil
    cdef void walk(self, HeapWalk* found) noexcept nogil
    cdef void unlock_and_close(self) noexcept nogil

    cdef Block* take(self, uint64_t size) noexcept nogil
    cdef Block* obtain(self, uint64_t size) except? NULL nogil
    cdef Block* find_room(self, uint64_t size) except? NULL nogil
    cdef Block* resize(self, Block* block, uint64_t size) noexcept nogil
    cdef void deactivate(self, Block* block) noexcept nogil
    cdef void recycle(self, Block* block) noexcept nogil
    cdef void release_idle(self) noexcept nogil
    cdef void flush_caches(self) noexcept nogil
    cdef uint64_t record_allocation(self, int64_t event, bint in_arena) noexcept nogil
    cdef void forget_plan(self) noexcept nogil

    # Call these without it.
    cdef int setup(self, uint64_t limit, uint64_t max_idle, bint debug) except -1
    cdef void clear(self, Block* block, Zeros zeros) noexcept nogil


cdef inline void require(HeapWalk* found, bint holds, const char* fault) noexcept nogil:
    if not holds and found.fault == NULL:
        found.fault = fault


cdef inline void count_allocation(Counters* counters, uint64_t size) noexcept nogil:
    counters.allocations += 1
    counters.active_blocks += 1
    counters.active_bytes += size
    if counters.active_bytes > counters.peak_active_bytes:
        counters.peak_active_bytes = counters.active_bytes


cdef inline void count_free(Counters* counters, uint64_t size) noexcept nogil:
    counters.active_blocks -= 1
    counters.active_bytes -= size


cdef inline void activate(Core core, Block* block, uint64_t size) noexcept nogil:
    block.requested, block.tick = size, 0
    count_allocation(&core.counters, size)
