"""What both drop-in pools stand on: a heap, its limit, its counters and its replay."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc

from armalloc._dropin.heap_check cimport Census, take_census
from armalloc._dropin.debug cimport GUARD_BYTES
from armalloc._dropin.heap cimport (
    SIZE_BITS,
    STEP_BITS,
    STEP_MASK,
    bin_of,
    bit,
    class_size,
    heap_add_arena,
    heap_alignment,
    heap_delete,
    heap_fit_tightly,
    heap_flush,
    heap_grow,
    heap_leave,
    heap_new,
    heap_place,
    heap_prepare_growth,
    heap_return,
    heap_tight_size,
    heap_trim,
)
from armalloc._native.spinlock cimport assign_lock, lock, unlock
from armalloc._dropin.tape cimport pthread_self, tape_expects, tape_record

from armalloc.errors import ArmallocError, OutOfMemoryError

MAX_SIZE = bit(SIZE_BITS)

cdef enum:
    MAX_OBSTACLES = 256  # past so many waiting blocks, assume that one is in the way


@cython.no_gc_clear
cdef class Core:
    """A subclass supplies the regions, calls `setup` first and calls `close` last."""

    cdef int setup(self, uint64_t granule, uint64_t max_idle, uint64_t limit, bint debug) except -1:
        self.mutex = assign_lock()
        self.limit = self.max_region_size = limit
        if debug:
            self.ledger, self.guard = Ledger(), GUARD_BYTES
        self.tape.start = 1
        self.heap = heap_new(granule, max_idle)
        if self.heap == NULL:
            raise MemoryError
        return 0

    cdef void close(self) noexcept:
        if self.heap == NULL:
            return
        lock(self.mutex)
        while self.waiting_planned != NULL:
            recycle(self, self.waiting_planned)
        self.release_idle()
        while self.heap.held:
            heap_return(self.heap, self.heap.busy.next)
        self.unlock_and_close()
        heap_delete(self.heap)
        free(self.tape.events)

    # Regions

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        """Set `region.handle` to `region.size` bytes; or return 0, where there are none."""
        return 0

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        pass

    cdef void empty_cache(self) noexcept nogil:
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
        """Open a region within the limit. Lets go of the lock meanwhile; an error leaves it so."""
        if size > self.max_region_size or self.heap.held + self.promised + size > self.limit:
            return NULL
        cdef HeapRegion* region = <HeapRegion*>malloc(sizeof(HeapRegion))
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

    cdef Block* obtain(self, uint64_t size) except? NULL nogil:
        """A block by any means: merge, grow, trim and grow by the least, or use any hole."""
        cdef uint64_t peak, padded = size + self.guard
        cdef HeapRegion* region = NULL
        lock(self.mutex)
        self.empty_cache()
        heap_flush(self.heap)
        cdef Block* block = take(self, size)
        if block != NULL:
            self.unlock_and_close()
            return block

        block = heap_fit_tightly(self.heap, padded, False)
        if block == NULL and padded <= self.max_region_size:
            peak = max(self.counters.peak_active_bytes, self.counters.active_bytes + size)
            region = self.supply(heap_prepare_growth(self.heap, padded, peak))
            if region == NULL:
                heap_trim(self.heap)
                region = self.supply(heap_tight_size(self.heap, padded))
            if region == NULL and self.arena_count:
                self.release_idle()
                region = self.supply(heap_tight_size(self.heap, padded))
            if region == NULL:
                block = heap_fit_tightly(self.heap, padded, True)
            else:
                block = heap_grow(self.heap, region, padded)
                self.counters.growths += block != NULL
        if block != NULL:
            activate(self, block, size)
            if tape_listens(&self.tape):
                self.record_allocation(block)
        self.unlock_and_close()
        return block

    cdef bint resize(self, Block* block, uint64_t size) noexcept nogil:
        """Change a block's size where it is, if it has the room and would not waste it."""
        if self.guard or not block.size - block.size // 8 <= size <= block.size:
            return False
        if block.tick and (block.region.tier == ARENA or self.tape.recording):
            return False  # the tape must see the change
        self.counters.active_bytes += size - block.requested
        self.counters.peak_active_bytes = max(
            self.counters.peak_active_bytes, self.counters.active_bytes
        )
        block.requested = size
        return True

    cdef void release_idle(self) noexcept nogil:
        if self.active_planned == 0:
            self.drop_arenas()
        self.empty_cache()
        heap_trim(self.heap)

    def trim(self):
        lock(self.mutex)
        cdef uint64_t before = self.heap.held
        self.release_idle()
        cdef uint64_t returned = before - self.heap.held
        self.unlock_and_close()
        return returned

    def stop_holding(self):
        lock(self.mutex)
        self.heap.max_empty_bytes = self.heap.quick_depth = 0
        self.drop_arenas()
        self.empty_cache()
        heap_trim(self.heap)
        self.unlock_and_close()

    # Replay

    cdef Block* take_in_pass(self, uint64_t size) noexcept nogil:
        cdef TapeStep* step = tape_expects(&self.tape, size)
        cdef Block* block
        if step != NULL and step.arena != NULL and not self.is_obstructed(step):
            block = heap_place(self.heap, step.arena, step.offset, size + self.guard)
        else:
            block = heap_take(self.heap, size + self.guard)
        if block != NULL:
            activate(self, block, size)
            self.record_allocation(block)
        return block

    cdef bint is_obstructed(self, TapeStep* step) noexcept nogil:
        """Whether a block that was freed on time still waits in this step's place."""
        cdef uint64_t end = step.offset + step.event + self.guard
        cdef Block* block = self.waiting_planned
        cdef int seen = 0
        while block != NULL and seen < MAX_OBSTACLES:
            if block.region == step.arena and (
                block.offset < end and step.offset < block.offset + block.size
            ):
                return True
            block = block.next
            seen += 1
        return block != NULL

    cdef void record_allocation(self, Block* block) noexcept nogil:
        cdef TapeStep* step = tape_expects(&self.tape, block.requested)
        if block.region.tier == ARENA:
            self.active_planned += 1
            self.counters.replayed += 1
        elif self.tape.start > 1 and (step == NULL or step.arena != NULL):
            self.counters.missed += 1
        block.tick = self.tape.start + self.tape.length
        tape_record(&self.tape, block.requested)

    cdef void record_free(self, Block* block) noexcept nogil:
        if self.tape.recording and block.tick >= self.tape.start:
            tape_record(&self.tape, ~<int64_t>(block.tick - self.tape.start))
        if block.region.tier == ARENA:
            if self.arena_count and block.tick >= self.arena_start:
                self.active_planned -= 1
            block.previous, block.next = NULL, self.waiting_planned
            if block.next != NULL:
                block.next.previous = block
            self.waiting_planned = block

    cdef void stop_waiting(self, Block* block) noexcept nogil:
        if block.next != NULL:
            block.next.previous = block.previous
        if block.previous != NULL:
            block.previous.next = block.next
        else:
            self.waiting_planned = block.next

    cdef void drop_arenas(self) noexcept nogil:
        """Forget the plan. Each arena is returned once its last block is gone."""
        cdef size_t index
        for index in range(self.arena_count):
            heap_leave(self.heap, self.arenas[index])
        free(self.arenas)
        free(self.tape.steps)
        self.arenas, self.tape.steps = NULL, NULL
        self.arena_count = self.tape.step_count = self.active_planned = 0
        self.tape.following = False

    # One thread at a time calls the methods from here to `end_pass`, and only that one in a pass.

    def alignment_for(self, uint64_t size):
        return heap_alignment(self.heap, size)

    @property
    def has_plan(self):
        return self.arena_count != 0

    def drop_plan(self):
        lock(self.mutex)
        self.drop_arenas()
        self.unlock_and_close()

    def adopt_plan(
        self,
        const int64_t[:] events,
        const int64_t[:] arena_of,
        const int64_t[:] offsets,
        const int64_t[:] arena_sizes,
    ):
        """Replace the idle regions with the arenas of a plan. False where they do not fit."""
        cdef size_t index, opened = 0, count = len(arena_sizes), length = len(events)
        cdef HeapRegion** arenas = <HeapRegion**>calloc(count, sizeof(HeapRegion*))
        cdef TapeStep* steps = <TapeStep*>calloc(length, sizeof(TapeStep))
        cdef uint64_t size
        try:
            if arenas == NULL or steps == NULL:
                return False
            self.drop_plan()
            self.trim()
            for size in arena_sizes:
                lock(self.mutex)
                arenas[opened] = self.supply(size)
                if arenas[opened] == NULL:
                    unlock(self.mutex)
                    return False
                heap_add_arena(self.heap, arenas[opened])
                unlock(self.mutex)
                opened += 1
            for index in range(length):
                steps[index].event, steps[index].offset = events[index], offsets[index]
                if arena_of[index] >= 0:
                    steps[index].arena = arenas[arena_of[index]]
            lock(self.mutex)
            self.arenas, self.arena_count, self.arena_start = arenas, count, self.tape.start
            self.tape.steps, self.tape.step_count = steps, length
            unlock(self.mutex)
            arenas, steps, opened = NULL, NULL, 0
            return True
        finally:
            lock(self.mutex)
            for index in range(opened):
                heap_leave(self.heap, arenas[index])
            self.unlock_and_close()
            free(arenas)
            free(steps)

    def begin_pass(self):
        lock(self.mutex)
        self.tape.thread = pthread_self()
        self.tape.recording, self.tape.overflowed = True, False
        self.tape.following = self.arena_count and self.active_planned == 0
        unlock(self.mutex)

    def end_pass(self):
        """The events of the pass, as int64 bytes; none, where there were too many."""
        lock(self.mutex)
        cdef size_t length = 0 if self.tape.overflowed else self.tape.length
        self.tape.recording = self.tape.following = False
        self.tape.start += self.tape.length + 1
        self.tape.length = 0
        unlock(self.mutex)
        return (<char*>self.tape.events)[:length * sizeof(int64_t)] if length else b""

    # Seeing inside

    def bin_number(self, uint64_t size):
        return bin_of(class_size(self.heap, max(size, <uint64_t>1)))

    def alloc_size(self, bin_number):
        steps = (1 << STEP_BITS) + (bin_number & STEP_MASK)
        return steps << (bin_number >> STEP_BITS) >> STEP_BITS

    def settle(self):
        """Recycle the waiting blocks that have come free."""

    def inspect_guards(self):
        """Tell the ledger of every live block that was overrun."""

    def count(self):
        self.settle()
        lock(self.mutex)
        cdef Counters counters = self.counters
        cdef uint64_t held = self.heap.held
        unlock(self.mutex)
        return dict(counters, managed_bytes=held)

    def census(self):
        """Walk the whole heap, count its blocks and check its invariants."""
        lock(self.mutex)
        cdef Census census = take_census(self.heap)
        cdef uint64_t blocks = self.counters.active_blocks + self.counters.waiting_blocks
        # A plan is a user of its arenas, also while another thread is adopting it.
        if census.fault == NULL and census.taken_blocks < blocks + self.arena_count:
            census.fault = "a block in use is not in the heap"
        if self.heap.held > self.limit:
            census.fault = "the limit is passed"
        unlock(self.mutex)
        if census.fault != NULL:
            raise ArmallocError(f"the pool's books are damaged: {census.fault.decode()}")
        return {
            "regions": census.regions,
            "idle_blocks": census.idle_blocks,
            "largest_hole": census.largest_hole,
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
            f"and the largest hole is {self.census()['largest_hole']:,}. {advice}"
        )
