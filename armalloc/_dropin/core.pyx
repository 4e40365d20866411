# cython: cdivision=True
"""What every drop-in pool stands on: its limit, its counters and its replay, over some heap."""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from armalloc._dropin.arena cimport sorted_downwards, take_tenants
from armalloc._dropin.block cimport (
    LARGE_ALIGNMENT,
    SIZE_BITS,
    TAKEN,
    address_of,
    bit,
    drop_node,
    end_of,
    lowest_bit,
    new_node,
    push_block,
    remove_block,
    round_up,
)
from armalloc._dropin.debug cimport GUARD_BYTES
from armalloc._dropin.tape cimport (
    IN_HEAP,
    LASTING,
    MAX_TAPES,
    RESIZED_BIT,
    TapeStep,
    pthread_self,
    tape_expects,
    tape_listens,
    tape_record,
    tape_record_free,
    tapes_that_expect,
)
from armalloc._native.spinlock cimport assign_lock, lock, unlock

from armalloc.errors import ArmallocError, OutOfMemoryError

MAX_SIZE = bit(SIZE_BITS)
# The tape's constants, for the planner.
MOST_TAPES, RESIZED = <int>MAX_TAPES, bit(RESIZED_BIT)
PLACE_IN_HEAP, PLACE_LASTING = <int>IN_HEAP, <int>LASTING

cdef enum:
    MAX_OBSTACLES = 256  # past so many waiting blocks, assume that one is in the way
    TRIFLE = 64 << 10  # bytes that are not worth giving up an arena for
    # One live tenant can keep a whole arena from a request that differs. So arenas are used only
    # while the limit has room for so many times their bytes.
    ARENA_HEADROOM = 4


@cython.no_gc_clear
cdef class Core:
    """A subclass supplies the heap, calls `setup` first and `forget_plan` last."""

    cdef int setup(self, uint64_t limit, uint64_t max_idle, bint debug) except -1:
        self.mutex = assign_lock()
        self.limit = self.max_region_size = limit
        self.max_idle, self.alignment = max_idle, LARGE_ALIGNMENT
        if debug:
            self.ledger, self.guard = Ledger(), GUARD_BYTES
        self.tape.start = 1
        return 0

    def __dealloc__(self):
        free(self.tape.events)

    # The heap

    cdef Block* fit(self, uint64_t size, bint exact) noexcept nogil:
        """A block of idle memory, or NULL. An exact one is worth a search."""
        return NULL

    cdef Block* grow(self, uint64_t size, bint exact) except? NULL nogil:
        """A block by any means within the limit. May let go of the lock; an error leaves it so."""
        return NULL

    cdef void put_back(self, Block* block) noexcept nogil:
        pass

    cdef void divide(self, Block* lower, Block* upper) noexcept nogil:
        """Make a new node the taken block from its offset up. If that is all, `lower` is gone."""
        pass

    cdef Block* reshape(self, Block* block, uint64_t size) noexcept nogil:
        """The block at another size, with its contents; or NULL, where it is best copied."""
        return NULL

    cdef Zeros known_zeros(self, Block* block) noexcept nogil:
        """Of the block that was taken last."""
        return Zeros(0, 0)

    cdef void clear(self, Block* block, Zeros zeros) noexcept nogil:
        memset(address_of(block), 0, block.requested)

    cdef void shrink(self) noexcept nogil:
        """Give back all idle memory, and from now on keep to `max_idle` as it is now."""
        pass

    cdef uint64_t held_bytes(self) noexcept nogil:
        return 0

    cdef uint64_t pinned_bytes(self) noexcept nogil:
        """Of those held, the bytes that cannot make way for another block."""
        return 0

    cdef void walk(self, Census* census) noexcept nogil:
        pass

    cdef void unlock_and_close(self) noexcept nogil:
        """Let go of the lock, and then of the memory that could not be given back under it."""
        unlock(self.mutex)

    # A block's life

    cdef Block* take(self, uint64_t size) noexcept nogil:
        """A block from the memory at hand, or NULL. `size` is from 1 to 2**SIZE_BITS."""
        cdef Arena* arena = self.next_arena(size)
        cdef Block* block = NULL
        cdef uint64_t offset
        if arena != NULL and arena.block == NULL:
            return NULL
        if arena != NULL and not self.is_obstructed(size):
            offset = arena.block.offset + tape_expects(&self.tape, size).offset
            block = new_node(self.spare_nodes, arena.block.region, offset)
        if block != NULL:
            block.size = round_up(size + self.guard, self.alignment)
            block.state, block.arena = TAKEN, arena
            push_block(&arena.active, block)
            self.tenants += 1
        else:
            block = self.fit(size + self.guard, False)
            if block == NULL:
                return NULL
        activate(self, block, size)
        block.tick = self.record_allocation(size, block.arena != NULL)
        return block

    cdef Block* obtain(self, uint64_t size) except? NULL nogil:
        """A block by any means, or NULL. May let go of the lock; an error leaves it so."""
        self.furnish_arena(size)
        cdef Block* block = self.take(size)
        if block == NULL:
            block = self.find_room(size + self.guard)
            if block != NULL:
                activate(self, block, size)
                block.tick = self.record_allocation(size, False)
        return block

    cdef Block* find_room(self, uint64_t size) except? NULL nogil:
        """A block that is not yet counted, for which arenas and idle small blocks make way."""
        self.make_way(size)
        if size >= 16 * TRIFLE:
            self.return_retailed()
        cdef Block* block = self.fit(size, False)
        if block == NULL:
            block = self.grow(size, False)
        if block == NULL and (self.arenas_held or self.retailer.context != NULL):
            self.dissolve_arenas()
            self.return_retailed()
            block = self.grow(size, False)
        return block

    cdef Block* resize(self, Block* block, uint64_t size) noexcept nogil:
        """An active block at another size, perhaps elsewhere; or NULL, with nothing changed."""
        if block.arena != NULL:
            self.dissolve(<Arena*>block.arena)
        if size > block.size:
            self.make_way(size - block.size)
        cdef uint64_t old_size = block.requested, tick = block.tick
        block = self.reshape(block, size + self.guard)
        if block != NULL:
            count_free(&self.counters, old_size)
            tape_record_free(&self.tape, tick)
            activate(self, block, size)
            block.tick = self.record_allocation(size | bit(RESIZED_BIT), False)
        return block

    cdef void retire(self, Block* block) noexcept nogil:
        count_free(&self.counters, block.requested)
        self.counters.waiting_blocks += 1
        self.counters.waiting_bytes += block.requested
        tape_record_free(&self.tape, block.tick)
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
        self.tenants -= 1

    cdef void return_retailed(self) noexcept nogil:
        if self.retailer.context != NULL:
            self.retailer.return_idle(self.retailer.context)

    cdef void release_idle(self) noexcept nogil:
        self.dissolve_arenas()
        self.return_retailed()
        self.shrink()

    def trim(self):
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

    # Replay

    cdef uint64_t record_allocation(self, int64_t event, bint in_arena) noexcept nogil:
        """Returns its tick, or 0 outside a pass."""
        if not tape_listens(&self.tape):
            return 0
        cdef TapeStep* step = tape_expects(&self.tape, event)
        if step == NULL:
            self.counters.missed += self.tape.start > 1
        elif step.arena >= 0 and self.arenas_fit and not in_arena:
            self.counters.missed += 1
        else:
            self.counters.replayed += step.arena != LASTING
        cdef uint64_t tick = self.tape.start + self.tape.length
        tape_record(&self.tape, event)
        return tick

    cdef Arena* next_arena(self, uint64_t size) noexcept nogil:
        """The arena in which the plan places this request, if it does."""
        cdef TapeStep* step = tape_expects(&self.tape, size) if tape_listens(&self.tape) else NULL
        if step == NULL or step.arena < 0 or not self.arenas_fit:
            return NULL
        cdef Arena* arena = &self.arenas[step.arena]
        return NULL if arena.shunned == self.tape.start else arena

    cdef bint is_obstructed(self, uint64_t size) noexcept nogil:
        """Whether a block that was freed on time still waits in this request's planned place."""
        cdef Arena* arena = self.next_arena(size)
        if arena == NULL or arena.waiting == NULL:
            return False
        cdef uint64_t start = arena.block.offset + tape_expects(&self.tape, size).offset
        cdef Block* block = arena.waiting
        cdef int seen = 0
        while block != NULL and seen < MAX_OBSTACLES:
            if block.offset < start + size + self.guard and start < end_of(block):
                return True
            block = block.next
            seen += 1
        return block != NULL

    cdef bint can_afford(self, uint64_t size) noexcept nogil:
        """Whether so many more bytes fit beside the arenas, in what a plain pool would hold."""
        cdef uint64_t peak = max(self.counters.peak_active_bytes, self.expected_peak)
        peak = max(peak + peak // 16 + TRIFLE, self.counters.peak_managed_bytes)
        return self.pinned_bytes() + size <= peak

    cdef int furnish_arena(self, uint64_t size) except -1 nogil:
        """Give the arena of this request its memory, or else do without it in this pass."""
        cdef Arena* arena = self.next_arena(size)
        if arena == NULL or arena.block != NULL:
            return 0
        cdef uint64_t needed = arena.size
        cdef Block* block = self.fit(needed, True)
        # The heap would have to grow by the request itself.
        if block == NULL and (needed <= size + size // 8 or self.can_afford(needed)):
            block = self.grow(needed, True)
            arena = self.next_arena(size)  # a finalizer may have used the pool meanwhile
        if arena != NULL and arena.block == NULL:
            if block != NULL and arena.size == needed:
                arena.block = block
                self.arenas_held += 1
                return 0
            arena.shunned = self.tape.start
        if block != NULL:
            self.put_back(block)
        return 0

    cdef void dissolve(self, Arena* arena) noexcept nogil:
        """Make an arena's tenants ordinary blocks of the heap, and the rest of it holes."""
        cdef Block* rest = arena.block
        cdef Block* following = take_tenants(arena)
        cdef Block* tenant
        cdef Block* gap
        cdef bint is_last
        if following != NULL:
            arena.shunned = self.tape.start
        while following != NULL:
            tenant, following = following, following.next
            if end_of(tenant) < end_of(rest):
                gap = new_node(self.spare_nodes, rest.region, end_of(tenant))
                if gap != NULL:  # or else the tenant keeps those bytes
                    self.divide(rest, gap)
                    self.put_back(gap)
            is_last = tenant.offset == rest.offset
            self.divide(rest, tenant)
            tenant.arena = NULL
            self.tenants -= 1
            if is_last:
                rest = NULL
        if rest != NULL:
            self.put_back(rest)
        arena.block = NULL
        self.arenas_held -= 1

    cdef void dissolve_arenas(self) noexcept nogil:
        cdef size_t index
        for index in range(self.arena_count):
            if self.arenas[index].block != NULL:
                self.dissolve(&self.arenas[index])

    cdef void make_way(self, uint64_t size) noexcept nogil:
        """Give the heap the arenas that it can use, rather than let it outgrow a plain pool."""
        if self.arenas_held == 0 or self.can_afford(size):
            return
        if self.tape.matching == 0:
            self.dissolve_arenas()
            return
        cdef Arena* arena
        cdef size_t index
        for index in range(self.arena_count):
            arena = &self.arenas[index]
            if arena.block != NULL and arena.active == NULL and arena.waiting == NULL:
                if not self.has_regions or arena.size <= 2 * size:
                    self.dissolve(arena)

    cdef void note_overstay(self, Block* block) noexcept nogil:
        """A tenant that outlives its pass for the second time comes from the heap from now on."""
        cdef size_t index, position = block.tick - self.tape.start
        cdef TapeStep* steps
        for steps in self.tape.planned[:self.tape.planned_count]:
            index = 0
            while index <= position and steps[index].event == self.tape.events[index]:
                index += 1
            if index > position:
                steps[position].overstays += 1
                if steps[position].overstays > 1:
                    steps[position].arena = IN_HEAP

    cdef void forget_plan(self) noexcept nogil:
        cdef int index
        self.dissolve_arenas()
        for index in range(self.tape.planned_count):
            free(self.tape.planned[index])
        free(self.arenas)
        self.arenas = NULL
        self.arena_count = self.arena_bytes = self.planned_peak = 0
        self.tape.planned_count = self.tape.matching = 0

    # One thread at a time calls the methods from here to `end_pass`.

    def drop_plan(self):
        lock(self.mutex)
        self.forget_plan()
        self.unlock_and_close()

    def has_room_for(self, uint64_t arena_bytes):
        """Whether the limit lets a pass that starts now use arenas."""
        return self.counters.active_bytes + ARENA_HEADROOM * arena_bytes <= self.limit

    def clear_for_arenas(self):
        """Give back the idle memory that would be of no use to arenas."""

    def adopt_plan(self, list tapes, list arena_sizes, uint64_t peak):
        """Each tape has a row for each event: the event, its arena and its offset."""
        cdef size_t row, index, count = min(len(tapes), <Py_ssize_t>MAX_TAPES)
        cdef size_t arena_count = len(arena_sizes)
        cdef uint64_t arena_bytes = sum(arena_sizes)
        cdef const int64_t[:, :] rows
        cdef TapeStep* steps[MAX_TAPES]
        cdef Arena* arenas = <Arena*>calloc(arena_count + 1, sizeof(Arena))
        memset(steps, 0, sizeof(steps))
        try:
            for index in range(count):
                rows = tapes[index]
                steps[index] = <TapeStep*>calloc(len(rows) + 1, sizeof(TapeStep))
                if steps[index] == NULL or arenas == NULL:
                    raise MemoryError
                for row in range(<size_t>len(rows)):
                    steps[index][row] = TapeStep(rows[row, 0], rows[row, 2], rows[row, 1], 0)
            for index in range(arena_count if count else 0):
                arenas[index].size = arena_sizes[index]
        except BaseException:
            for index in range(count):
                free(steps[index])
            free(arenas)
            raise
        lock(self.mutex)
        self.forget_plan()
        self.tape.planned, self.tape.planned_count = steps, count
        self.arenas, self.arena_count, self.arena_bytes = arenas, arena_count, arena_bytes
        self.planned_peak = peak
        self.unlock_and_close()

    cdef void begin_pass(self) noexcept:
        lock(self.mutex)
        cdef uint64_t live = self.counters.active_bytes
        self.tape.thread = pthread_self()
        self.tape.recording, self.tape.overflowed = True, False
        self.tape.matching = bit(self.tape.planned_count) - 1
        self.expected_peak = live + self.planned_peak
        self.arenas_fit = live + ARENA_HEADROOM * self.arena_bytes <= self.limit
        if not self.arenas_fit:
            self.dissolve_arenas()
        self.unlock_and_close()

    cdef object end_pass(self):
        """The number of the planned tape that the pass matched, or else its events as bytes."""
        lock(self.mutex)
        cdef unsigned matched = tapes_that_expect(&self.tape, 0)
        cdef size_t index, length = 0 if self.tape.overflowed else self.tape.length
        cdef Block* survivor
        cdef int noted = 0
        for index in range(self.arena_count if self.tenants else 0):
            survivor = self.arenas[index].active
            while survivor != NULL and noted < MAX_OBSTACLES:
                self.note_overstay(survivor)
                survivor, noted = survivor.next, noted + 1
            if self.arenas[index].active != NULL:
                self.dissolve(&self.arenas[index])
        self.tape.recording, self.tape.matching = False, 0
        self.tape.start += self.tape.length + 1
        self.tape.length = self.expected_peak = 0
        self.unlock_and_close()
        if matched:
            return lowest_bit(matched)
        return (<char*>self.tape.events)[:length * sizeof(int64_t)] if length else b""

    # Seeing inside

    def settle(self):
        """Recycle the waiting blocks that have come free."""

    def count(self):
        self.settle()
        lock(self.mutex)
        cdef Counters counters = self.counters
        cdef uint64_t held = self.held_bytes()
        unlock(self.mutex)
        return dict(counters, managed_bytes=held)

    cdef void check_arena(self, Arena* arena, Census* census) noexcept nogil:
        if arena.block == NULL:
            require(census, arena.active == NULL and arena.waiting == NULL, "a tenant has no arena")
            return
        cdef uint64_t ceiling = end_of(arena.block)
        cdef Block* previous = NULL
        cdef Block* block = sorted_downwards(arena.active)
        arena.active = block
        while block != NULL:
            require(census, end_of(block) <= ceiling, "tenants overlap")
            require(census, block.offset >= arena.block.offset, "a tenant is outside its arena")
            ceiling, block.previous = block.offset, previous
            previous, block = block, block.next

    def census(self):
        """Walk the whole heap, count its blocks and check its invariants."""
        cdef Census census = Census(0, 0, 0, 0, NULL)
        cdef size_t index
        lock(self.mutex)
        self.walk(&census)
        cdef int64_t known = census.taken_blocks + self.tenants - self.arenas_held
        for index in range(self.arena_count):
            self.check_arena(&self.arenas[index], &census)
        if self.retailer.context != NULL:
            known += self.retailer.check(self.retailer.context, &census)
        cdef int64_t in_use = self.counters.active_blocks + self.counters.waiting_blocks
        require(&census, known == in_use, "the blocks in use are miscounted")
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
