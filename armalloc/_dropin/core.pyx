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
from armalloc._dropin.tape cimport (
    LASTING,
    TapeStep,
    tape_listens,
    tape_next_step,
    tape_record,
    tape_record_free,
)
from armalloc._dropin.tenancy cimport (
    admit,
    check_arena,
    dissolve_arenas,
    dissolve_if_astray,
    furnish_arena,
    make_way,
    next_arena,
)
from armalloc._native.spinlock cimport assign_lock, lock, unlock

from armalloc.errors import ArmallocError, OutOfMemoryError

MAX_SIZE = bit(SIZE_BITS)

cdef enum:
    OUSTS_RETAILED = 1 << 20  # before it grows by so much, the heap takes back idle small blocks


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
        dissolve_if_astray(self, size)
        cdef Arena* arena = next_arena(self, size)
        if arena != NULL and arena.block == NULL:
            return NULL
        cdef Block* block = NULL if arena == NULL else admit(self, arena, size)
        if block == NULL:
            block = self.fit(size + self.guard, False)
        if block == NULL:
            return NULL
        activate(self, block, size)
        block.tick = self.record_allocation(size, block.arena != NULL)
        return block

    cdef Block* obtain(self, uint64_t size) except? NULL nogil:
        """A block by any means, or NULL. May let go of the lock; an error leaves it so."""
        furnish_arena(self, size)
        cdef Block* block = self.take(size)
        if block == NULL:
            block = self.find_room(size + self.guard)
            if block != NULL:
                activate(self, block, size)
                block.tick = self.record_allocation(size, False)
        return block

    cdef Block* find_room(self, uint64_t size) except? NULL nogil:
        """A block that is not yet counted, for which arenas and idle small blocks make way."""
        make_way(self, size)
        if size >= OUSTS_RETAILED:
            self.return_retailed()
        cdef Block* block = self.fit(size, False)
        if block == NULL:
            block = self.grow(size, False)
        if block == NULL and (self.arenas_held or self.retailer.context != NULL):
            dissolve_arenas(self)
            self.return_retailed()
            block = self.grow(size, False)
        return block

    cdef Block* resize(self, Block* block, uint64_t size) noexcept nogil:
        """An active block at another size, perhaps elsewhere; or NULL, with nothing changed."""
        cdef uint64_t old_size = block.requested, tick = block.tick
        block = self.reshape(block, size + self.guard)
        if block != NULL:
            count_free(&self.counters, old_size)
            tape_record_free(&self.tape, tick)
            activate(self, block, size)
            block.tick = self.record_allocation(size, False)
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
        dissolve_arenas(self)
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

    cdef uint64_t record_allocation(self, int64_t event, bint in_arena) noexcept nogil:
        """Returns its tick, or 0 outside a pass."""
        if not tape_listens(&self.tape):
            return 0
        cdef TapeStep* step = tape_next_step(&self.tape, event)
        if step == NULL:
            self.counters.missed += self.tape.start > 1
        elif step.arena >= 0 and not in_arena:
            self.counters.missed += 1
        else:
            self.counters.replayed += step.arena != LASTING
        cdef uint64_t tick = self.tape.start + self.tape.length
        tape_record(&self.tape, event)
        return tick

    cdef void forget_plan(self) noexcept nogil:
        cdef int index
        dissolve_arenas(self)
        for index in range(self.tape.planned_count):
            free(self.tape.planned[index])
        free(self.arenas)
        self.arenas = NULL
        self.arena_count = self.planned_peak = 0
        self.tape.planned_count = self.tape.matching = 0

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

    def census(self):
        """Walk the whole heap, count its blocks and check its invariants."""
        cdef Census census = Census(0, 0, 0, 0, NULL)
        cdef size_t index
        lock(self.mutex)
        self.walk(&census)
        cdef int64_t known = census.taken_blocks + self.tenants - self.arenas_held
        for index in range(self.arena_count):
            check_arena(&self.arenas[index], &census)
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
