# cython: cdivision=True
"""The life of a drop-in pool's blocks, and their counts, over a heap that a subclass supplies."""

cimport cython
from libc.stdlib cimport free
from libc.string cimport memset

from armalloc._dropin.block cimport (
    LARGE_ALIGNMENT,
    SIZE_BITS,
    address_of,
    bit,
    drop_node,
    push_block,
    remove_block,
)
from armalloc._dropin.debug cimport GUARD_BYTES
from armalloc._dropin.pass_log cimport (
    LASTING,
    PlanStep,
    is_logging,
    next_planned_step,
    log_event,
    log_free,
)
from armalloc._dropin.suballocation cimport (
    suballocate,
    check_arena,
    release_arenas,
    release_if_off_plan,
    back_arena,
    make_way,
    next_arena,
)
from armalloc._native.spinlock cimport assign_lock, lock, unlock

from armalloc.errors import ArmallocError, OutOfMemoryError

MAX_SIZE = bit(SIZE_BITS)

cdef enum:
    FLUSH_CACHES_FROM = 1 << 20  # a request of this size first empties the slab allocator's caches


@cython.no_gc_clear
cdef class Core:
    """A subclass supplies the heap, calls `setup` first and `forget_plan` last."""

    cdef int setup(self, uint64_t limit, uint64_t max_idle, bint debug) except -1:
        self.mutex = assign_lock()
        self.limit = self.max_region_size = limit
        self.max_idle, self.alignment = max_idle, LARGE_ALIGNMENT
        if debug:
            self.debug_info, self.guard = DebugInfo(), GUARD_BYTES
        self.log.start = 1
        return 0

    def __dealloc__(self):
        free(self.log.events)

    # The heap

    cdef Block* fit(self, uint64_t size, bint exact) noexcept nogil:
        """A block of idle memory, or NULL. With `exact`, its size is not rounded to a class."""
        return NULL

    cdef Block* grow(self, uint64_t size, bint exact) except? NULL nogil:
        """A block, growing within the limit if need be. It may unlock, and raises unlocked."""
        return NULL

    cdef void put_back(self, Block* block) noexcept nogil:
        pass

    cdef void divide(self, Block* lower, Block* upper) noexcept nogil:
        """Split a taken block at the new node's offset. If that is its start, drop `lower`."""
        pass

    cdef Block* reshape(self, Block* block, uint64_t size) noexcept nogil:
        """The block at another size, with its contents; or NULL, where it is best copied."""
        return NULL

    cdef Zeros known_zeros(self, Block* block) noexcept nogil:
        """The part of the block taken last that already reads as zeros."""
        return Zeros(0, 0)

    cdef void clear(self, Block* block, Zeros zeros) noexcept nogil:
        memset(address_of(block), 0, block.requested)

    cdef void shrink(self) noexcept nogil:
        """Give back all idle memory, and from now on keep to `max_idle` as it is now."""
        pass

    cdef uint64_t held_bytes(self) noexcept nogil:
        return 0

    cdef uint64_t pinned_bytes(self) noexcept nogil:
        """The bytes of regions that have a live block, and so cannot be returned."""
        return 0

    cdef void walk(self, HeapWalk* found) noexcept nogil:
        pass

    cdef void unlock_and_close(self) noexcept nogil:
        """Unlock, then close the regions that were returned, since that calls the driver."""
        unlock(self.mutex)

    # A block's life

    cdef Block* take(self, uint64_t size) noexcept nogil:
        """A block from the memory at hand, or NULL. `size` is from 1 to 2**SIZE_BITS."""
        release_if_off_plan(self, size)
        cdef Arena* arena = next_arena(self, size)
        if arena != NULL and arena.block == NULL:
            return NULL
        cdef Block* block = NULL if arena == NULL else suballocate(self, arena, size)
        if block == NULL:
            block = self.fit(size + self.guard, False)
        if block == NULL:
            return NULL
        activate(self, block, size)
        block.tick = self.record_allocation(size, block.arena != NULL)
        return block

    cdef Block* obtain(self, uint64_t size) except? NULL nogil:
        """As `take`, but the heap may grow. It may unlock meanwhile, and raises unlocked."""
        back_arena(self, size)
        cdef Block* block = self.take(size)
        if block == NULL:
            block = self.find_room(size + self.guard)
            if block != NULL:
                activate(self, block, size)
                block.tick = self.record_allocation(size, False)
        return block

    cdef Block* find_room(self, uint64_t size) except? NULL nogil:
        """An uncounted block. Arenas and cached small blocks are released if it needs them."""
        make_way(self, size)
        if size >= FLUSH_CACHES_FROM:
            self.flush_caches()
        cdef Block* block = self.fit(size, False)
        if block == NULL:
            block = self.grow(size, False)
        if block == NULL and (self.arenas_held or self.slab_callbacks.context != NULL):
            release_arenas(self)
            self.flush_caches()
            block = self.grow(size, False)
        return block

    cdef Block* resize(self, Block* block, uint64_t size) noexcept nogil:
        """An active block at another size, perhaps elsewhere; or NULL, with nothing changed."""
        cdef uint64_t old_size = block.requested, tick = block.tick
        block = self.reshape(block, size + self.guard)
        if block != NULL:
            count_free(&self.counters, old_size)
            log_free(&self.log, tick)
            activate(self, block, size)
            block.tick = self.record_allocation(size, False)
        return block

    cdef void deactivate(self, Block* block) noexcept nogil:
        count_free(&self.counters, block.requested)
        self.counters.waiting_blocks += 1
        self.counters.waiting_bytes += block.requested
        log_free(&self.log, block.tick)
        if block.arena != NULL:
            remove_block(&(<Arena*>block.arena).active, block)
            push_block(&(<Arena*>block.arena).waiting, block)

    cdef void recycle(self, Block* block) noexcept nogil:
        self.counters.waiting_blocks -= 1
        self.counters.waiting_bytes -= block.requested
        if block.arena == NULL:
            self.put_back(block)
            return
        remove_block(&(<Arena*>block.arena).waiting, block)
        drop_node(self.spare_nodes, block)
        self.suballocations -= 1

    cdef void flush_caches(self) noexcept nogil:
        if self.slab_callbacks.context != NULL:
            self.slab_callbacks.return_idle(self.slab_callbacks.context)

    cdef void release_idle(self) noexcept nogil:
        release_arenas(self)
        self.flush_caches()
        self.shrink()

    def trim(self, bint keep_gil=False):
        """With `keep_gil`, it waits for no queue."""
        lock(self.mutex)
        cdef uint64_t before = self.held_bytes()
        self.release_idle()
        cdef uint64_t returned = before - self.held_bytes()
        self.unlock_and_close()
        return returned

    def stop_holding(self):
        lock(self.mutex)
        self.max_idle = 0
        self.forget_plan()
        self.release_idle()
        self.unlock_and_close()

    cdef uint64_t record_allocation(self, int64_t event, bint in_arena) noexcept nogil:
        """Log an allocation and return its tick, or return 0 outside a pass."""
        if not is_logging(&self.log):
            return 0
        cdef PlanStep* step = next_planned_step(&self.log, event)
        if step == NULL:
            self.counters.missed += self.log.start > 1
        elif step.arena >= 0 and not in_arena:
            self.counters.missed += 1
        else:
            self.counters.replayed += step.arena != LASTING
        cdef uint64_t tick = self.log.start + self.log.length
        log_event(&self.log, event)
        return tick

    cdef void forget_plan(self) noexcept nogil:
        cdef int index
        release_arenas(self)
        for index in range(self.log.planned_count):
            free(self.log.planned[index])
        free(self.arenas)
        self.arenas = NULL
        self.arena_count = self.planned_peak = 0
        self.log.planned_count = self.log.matching = 0

    # Statistics and checks

    def recycle_waiting(self, bint keep_gil=False):
        """Recycle the waiting blocks that have come free. With `keep_gil`, some may stay."""

    def count(self, bint keep_gil=False):
        self.recycle_waiting(keep_gil)
        lock(self.mutex)
        cdef Counters counters = self.counters
        cdef uint64_t held = self.held_bytes()
        unlock(self.mutex)
        return dict(counters, managed_bytes=held)

    def inspect_heap(self):
        """Walk the whole heap, count its blocks and check its invariants."""
        cdef HeapWalk found = HeapWalk(0, 0, 0, 0, NULL)
        cdef size_t index
        lock(self.mutex)
        self.walk(&found)
        cdef int64_t known = found.taken_blocks + self.suballocations - self.arenas_held
        for index in range(self.arena_count):
            check_arena(&self.arenas[index], &found)
        if self.slab_callbacks.context != NULL:
            known += self.slab_callbacks.check(self.slab_callbacks.context, &found)
        cdef int64_t in_use = self.counters.active_blocks + self.counters.waiting_blocks
        require(&found, known == in_use, "the blocks in use are miscounted")
        unlock(self.mutex)
        if found.fault != NULL:
            raise ArmallocError(f"the pool's metadata is damaged: {found.fault.decode()}")
        return {
            "regions": found.regions,
            "idle_blocks": found.idle_blocks,
            "largest_hole": found.largest_hole,
        }

    def exhausted(self, size):
        """The error for a request that could not be served."""
        counts = self.count()
        live, waiting = counts["active_bytes"], counts["waiting_bytes"]
        if self.max_region_size < min(size, self.limit):
            advice = f"One block can have {self.max_region_size:,} bytes at most: split the array."
        elif self.limit < MAX_SIZE:
            advice = f"The limit is {self.limit:,} bytes: free some arrays or raise it."
        else:
            advice = "No more memory can be had: free some arrays."
        return OutOfMemoryError(
            f"cannot allocate {size:,} bytes: {live:,} are live, "
            + (f"{waiting:,} wait for a queue or a map, " if waiting else "")
            + f"{counts['managed_bytes'] - live - waiting:,} are idle, "
            f"and the largest hole is {self.inspect_heap()['largest_hole']:,}. {advice}"
        )
