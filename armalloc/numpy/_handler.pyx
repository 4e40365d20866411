# cython: cdivision=True
"""NumPy's data allocator interface (NEP 49) over a core.

NumPy holds the GIL when it allocates or frees, as its own allocator asserts, but not always when it
resizes. Calls for small arrays skip the lock, so all others hold the GIL as well as the lock.
Where there is no GIL, no call skips the lock.
"""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport SIZE_MAX, int64_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport fputs, stderr
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strcpy

from armalloc._dropin.block cimport Block, address_of, bit, level_of
from armalloc._dropin.core cimport (
    HeapWalk,
    Core,
    SlabCallbacks,
    Zeros,
    activate,
    count_allocation,
    count_free,
    require,
)
from armalloc._dropin.debug cimport GUARD, GUARD_BYTES, POISON, is_intact
from armalloc._dropin.pass_log cimport log_free
from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_has_room,
    address_map_pop,
    address_map_put,
)
from armalloc._native.nep49 cimport PyDataMem_Handler, PyDataMemAllocator
from armalloc._native.spinlock cimport FREE_THREADED, lock, unlock
from armalloc.numpy._slabs cimport (
    CELL_BITS,
    CLASSES,
    FREE,
    NO_CELL,
    SLAB_BITS,
    Slab,
    Slabs,
    close_slab,
    entries_of,
    give_cell,
    holds,
    live_entry,
    new_slab,
    open_slab,
    slab_of,
    take_cell,
    window_key,
)

import gc


cdef enum:
    LONG_CLEARING = 1 << 20  # other threads run while so many bytes are set to zero
    # A short free list keeps freed blocks whole, for the next request of their size.
    FREE_LIST_LENGTH = 8
    LARGEST_LISTED = 64 << 10
    CACHES_FROM = 2 << 20  # of `max_idle`, which counts neither the free list nor spare slabs


@cython.final
@cython.no_gc_clear
cdef class Handler:
    """Kept alive by its capsule, to which every array refers. The core's lock guards it."""

    cdef Core core
    cdef size_t largest_cell
    cdef size_t unlocked_sizes  # arrays of 1 to so many bytes skip the lock
    cdef size_t cell_mask  # one less than the alignment of cells
    cdef Slabs slabs
    cdef size_t listed_sizes  # from 1 to so many bytes
    cdef size_t free_count
    cdef Block* free_list[FREE_LIST_LENGTH]  # neither active nor in the heap
    cdef AddressMap blocks  # each active one, by address
    cdef AddressMap cell_ticks  # of the live cells that a pass recorded, by address
    cdef PyDataMem_Handler handler

    def __cinit__(self, Core core not None, size_t alignment=0):
        self.core = core
        self.cell_mask = max(alignment, bit(CELL_BITS)) - 1
        # Under a low limit slabs are small, so that one of each class leaves room.
        self.slabs.slab_bits = min(level_of(max(core.limit // 64, bit(10))), <int>SLAB_BITS)
        if not core.guard and bit(self.slabs.slab_bits) <= core.limit // 4:
            self.largest_cell = (bit(self.slabs.slab_bits) // 8) & ~self.cell_mask
        self.unlocked_sizes = 0 if FREE_THREADED else self.largest_cell
        self.listed_sizes = 0 if FREE_THREADED or core.guard else LARGEST_LISTED
        core.slab_callbacks = SlabCallbacks(<void*>self, return_idle, check_slabs)
        strcpy(self.handler.name, b"armalloc")
        self.handler.version = 1
        self.handler.allocator = PyDataMemAllocator(
            <void*>self, pool_malloc, pool_calloc, pool_realloc, pool_free
        )

    def __dealloc__(self):
        if self.core is None:
            return
        lock(self.core.mutex)
        drop_spare_slabs(&self.slabs, self.core)
        return_blocks(self.free_list, &self.free_count, self.core)
        self.core.slab_callbacks.context = NULL
        self.core.unlock_and_close()
        free(self.slabs.by_window.entries)
        free(self.blocks.entries)
        free(self.cell_ticks.entries)

    def make_capsule(self):
        capsule = PyCapsule_New(&self.handler, "mem_handler", drop_handler)
        Py_INCREF(self)
        return capsule

    def inspect_guards(self):
        """Report every live block that was overrun."""
        cdef uintptr_t address
        cdef Block* block
        cdef bint overrun
        for key, entry in self.core.debug_info.live.copy().items():
            address = key
            lock(self.core.mutex)
            block = <Block*>address_map_get(&self.blocks, <void*>address)
            overrun = block != NULL and is_overrun(block)
            unlock(self.core.mutex)
            # By now the address may be another array's, whose guard is not yet written.
            if overrun and self.core.debug_info.live.get(key) is entry:
                self.core.debug_info.report(entry, False)


cdef void drop_handler(object capsule) noexcept:
    cdef void* handler = PyCapsule_GetPointer(capsule, "mem_handler")
    Py_DECREF(<object>(<PyDataMem_Handler*>handler).allocator.ctx)


# Slabs. Call these with the lock.

cdef inline uint32_t class_of(Handler self, size_t size) noexcept nogil:
    return ((size - 1) | self.cell_mask) >> CELL_BITS


cdef Slab* add_slab(Handler self, uint32_t size_class) except? NULL nogil:
    """It may unlock meanwhile, and raises unlocked."""
    cdef Block* block = self.core.find_room(bit(self.slabs.slab_bits))
    if block == NULL:
        return NULL
    cdef Slab* slab = new_slab(&self.slabs, block, size_class)
    if slab == NULL or not address_map_add(
        &self.slabs.by_window, window_key(&self.slabs, slab.start), slab
    ):
        free(slab)
        self.core.put_back(block)
        return NULL
    open_slab(&self.slabs, slab)
    return slab


cdef void drop_slab(Slabs* slabs, Core core, Slab* slab) noexcept nogil:
    close_slab(slabs, slab)
    address_map_pop(&slabs.by_window, window_key(slabs, slab.start))
    if slabs.spare[slab.size_class] == slab:
        slabs.spare[slab.size_class] = NULL
    core.put_back(slab.block)
    free(slab)


cdef void drop_spare_slabs(Slabs* slabs, Core core) noexcept nogil:
    cdef Slab* slab
    for slab in slabs.spare[:CLASSES]:
        if slab != NULL and slab.live == 0:
            drop_slab(slabs, core, slab)
    memset(slabs.spare, 0, sizeof(slabs.spare))


cdef void return_idle(void* handler) noexcept nogil:
    drop_spare_slabs(&(<Handler>handler).slabs, (<Handler>handler).core)
    flush_free_list(<Handler>handler)


cdef inline bint is_spare(Handler self, Slab* slab) noexcept nogil:
    return self.slabs.spare[slab.size_class] == slab


cdef inline bint may_stay_empty(Handler self, Slab* slab) noexcept nogil:
    cdef Slab** spare = &self.slabs.spare[slab.size_class]
    if (spare[0] == NULL or spare[0].live) and self.core.max_idle >= CACHES_FROM:
        spare[0] = slab
    return spare[0] == slab


cdef int64_t check_slabs(void* handler, HeapWalk* found) noexcept nogil:
    cdef AddressMap* table = &(<Handler>handler).slabs.by_window
    cdef int64_t cells = 0, live, listed
    cdef size_t index, cell, count
    cdef Slab* slab
    for index in range(table.capacity):
        slab = <Slab*>table.entries[index].value
        if slab == NULL:
            continue
        count, live, listed = slab.used_bytes // slab.cell_size, 0, 0
        for cell in range(count):
            live += not entries_of(slab)[cell] & FREE
        cell = slab.first_free
        while cell < count and entries_of(slab)[cell] & FREE and listed <= <int64_t>count:
            cell, listed = entries_of(slab)[cell] & NO_CELL, listed + 1
        require(found, cell == NO_CELL and live + listed == <int64_t>count, "cells are lost")
        require(found, live == slab.live, "a slab miscounts its cells")
        require(found, slab.start == <uintptr_t>address_of(slab.block), "a slab has moved")
        cells += live - 1
    return cells - <int64_t>(<Handler>handler).free_count


cdef void record_cell(Handler self, void* address, size_t size) noexcept nogil:
    cdef uint64_t tick = self.core.record_allocation(size, False)
    if tick:  # without room for it, the pass just sees no free
        address_map_add(&self.cell_ticks, address, <void*>tick)


cdef inline void* allocate_cell(Handler self, Slab* slab, size_t size) noexcept nogil:
    cdef void* address = take_cell(&self.slabs, slab, size)
    count_allocation(&self.core.counters, size)
    if self.core.log.recording:
        record_cell(self, address, size)
    return address


cdef inline bint free_cell(Handler self, Slab* slab, uint16_t* entry, void* address) noexcept nogil:
    """True if the slab must now be dropped."""
    count_free(&self.core.counters, entry[0])
    if slab.first_free == NO_CELL:
        open_slab(&self.slabs, slab)
    give_cell(slab, entry)
    if self.cell_ticks.count:
        log_free(&self.core.log, <uint64_t>address_map_pop(&self.cell_ticks, address))
    return slab.live == 0 and not may_stay_empty(self, slab)


# The free list. Push and pop with the GIL; the other calls need the lock too.

cdef inline bint push_free(Handler self, void* address) noexcept nogil:
    if self.free_count == FREE_LIST_LENGTH or self.core.max_idle < CACHES_FROM:
        return False
    cdef Block* block = <Block*>address_map_get(&self.blocks, address)
    if block == NULL or block.size > LARGEST_LISTED or block.tick:
        return False
    address_map_pop(&self.blocks, address)
    count_free(&self.core.counters, block.requested)
    self.free_list[self.free_count] = block
    self.free_count += 1
    return True


cdef inline void* pop_free(Handler self, size_t size) noexcept nogil:
    cdef size_t index = self.free_count
    cdef Block* block
    if self.core.log.recording or not address_map_has_room(&self.blocks):
        return NULL
    while index:
        index -= 1
        block = self.free_list[index]
        if block.size - size < self.core.alignment:
            self.free_count -= 1
            self.free_list[index] = self.free_list[self.free_count]
            address_map_put(&self.blocks, address_of(block), block)
            activate(self.core, block, size)
            return address_of(block)
    return NULL


cdef void return_blocks(Block** free_list, size_t* count, Core core) noexcept nogil:
    while count[0]:
        count[0] -= 1
        core.put_back(free_list[count[0]])


cdef inline void flush_free_list(Handler self) noexcept nogil:
    return_blocks(self.free_list, &self.free_count, self.core)


# Allocation

cdef inline Slab* unlocked_slab(Handler self, size_t size) noexcept nogil:
    return self.slabs.open[class_of(self, size)] if size - 1 < self.unlocked_sizes else NULL


cdef void* allocate(Handler self, size_t size, bint zeroed) noexcept nogil:
    cdef Slab* slab = unlocked_slab(self, size)
    cdef void* address = NULL
    if slab != NULL:
        address = allocate_cell(self, slab, size)
    elif self.largest_cell < size <= self.listed_sizes:
        address = pop_free(self, size)
    if address == NULL:
        return allocate_locked(self, max(size, <size_t>1), zeroed)
    return memset(address, 0, size) if zeroed else address


cdef void* allocate_locked(Handler self, size_t size, bint zeroed) noexcept with gil:
    if size > self.core.limit:
        return NULL
    # The caller's exception would make a refusal look like an error, which leaves the lock held.
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &value, &traceback)
    cdef void* address = allocate_or_collect(self, size, zeroed)
    PyErr_Restore(kind, value, traceback)
    return address


cdef void* allocate_or_collect(Handler self, size_t size, bint zeroed) noexcept:
    cdef void* address = try_to_allocate(self, size, zeroed)
    if address == NULL:
        gc.collect()
        address = try_to_allocate(self, size, zeroed)
    return address


cdef void* try_to_allocate(Handler self, size_t size, bint zeroed) except? NULL:
    cdef Slab* slab = NULL
    cdef void* address
    lock(self.core.mutex)
    if size <= self.largest_cell:
        slab = self.slabs.open[class_of(self, size)]
        if slab == NULL:
            slab = add_slab(self, class_of(self, size))
    if slab != NULL:
        address = allocate_cell(self, slab, size)
        self.core.unlock_and_close()
        return memset(address, 0, size) if zeroed else address

    if size > LARGEST_LISTED or self.free_count == FREE_LIST_LENGTH or self.core.log.recording:
        flush_free_list(self)
    cdef Block* block = self.core.obtain(size)
    if block != NULL and not address_map_add(&self.blocks, address_of(block), block):
        free_block(self, block)
        block = NULL
    if block == NULL:
        self.core.unlock_and_close()
        return NULL
    cdef Zeros zeros = self.core.known_zeros(block) if zeroed else Zeros(0, 0)
    self.core.unlock_and_close()
    if zeroed and size >= LONG_CLEARING:
        with nogil:
            self.core.clear(block, zeros)
    elif zeroed:
        self.core.clear(block, zeros)
    if self.core.guard:
        arm(self, block, size if zeroed else 0)
    return address_of(block)


cdef void* pool_calloc(void* handler, size_t count, size_t item_size) noexcept nogil:
    if (count | item_size) >> (sizeof(size_t) * 4) and item_size and count > SIZE_MAX // item_size:
        return NULL
    return allocate(<Handler>handler, count * item_size, True)


# Freeing

cdef inline void free_block(Handler self, Block* block) noexcept nogil:
    self.core.deactivate(block)
    self.core.recycle(block)


cdef void release(Handler self, void* address, size_t size) noexcept nogil:
    """`size` may be wrong, so it tells only whether the caller holds the GIL."""
    if address == NULL:
        return
    if self.largest_cell < size <= self.listed_sizes and push_free(self, address):
        return
    cdef Slab* slab = slab_of(&self.slabs, address) if size - 1 < self.unlocked_sizes else NULL
    cdef uint16_t* entry = NULL if slab == NULL else live_entry(slab, address)
    if entry == NULL:
        release_locked(self, address)
    elif free_cell(self, slab, entry, address):
        lock(self.core.mutex)
        drop_slab(&self.slabs, self.core, slab)
        self.core.unlock_and_close()


cdef void release_locked(Handler self, void* address) noexcept with gil:
    lock(self.core.mutex)
    cdef Block* block = <Block*>address_map_pop(&self.blocks, address)
    cdef Slab* slab = slab_of(&self.slabs, address) if block == NULL else NULL
    cdef uint16_t* entry = NULL if slab == NULL else live_entry(slab, address)
    if block != NULL:
        if self.core.guard:
            unlock(self.core.mutex)
            disarm(self, block)
            lock(self.core.mutex)
        free_block(self, block)
    elif entry == NULL:
        report_bad_free(self)
    elif free_cell(self, slab, entry, address):
        drop_slab(&self.slabs, self.core, slab)
    self.core.unlock_and_close()


cdef void report_bad_free(Handler self) noexcept nogil:
    """Call it with the lock."""
    self.core.counters.bad_frees += 1
    unlock(self.core.mutex)
    fputs("armalloc: ignored a free of memory that is not live in this pool\n", stderr)
    lock(self.core.mutex)


# The commonest calls. They reach the others through pointers, since a compiler that inlined those
# would make every call save its registers.

cdef void* (*allocate_otherwise)(Handler, size_t, bint) noexcept nogil
cdef void (*release_otherwise)(Handler, void*, size_t) noexcept nogil
allocate_otherwise, release_otherwise = allocate, release


cdef inline void* allocate_quickly(Handler self, size_t size) noexcept nogil:
    cdef Slab* slab = unlocked_slab(self, size)
    if slab == NULL or self.core.log.recording:
        return allocate_otherwise(self, size, False)
    count_allocation(&self.core.counters, size)
    return take_cell(&self.slabs, slab, size)


cdef inline void release_quickly(Handler self, void* address, size_t size) noexcept nogil:
    cdef Slab* slab = unlocked_slab(self, size)
    cdef uint16_t* entry = live_entry(slab, address) if holds(slab, address) else NULL
    if entry == NULL or self.cell_ticks.count or (slab.live == 1 and not is_spare(self, slab)):
        release_otherwise(self, address, size)
        return
    count_free(&self.core.counters, entry[0])
    give_cell(slab, entry)


cdef void* pool_malloc(void* handler, size_t size) noexcept nogil:
    return allocate_quickly(<Handler>handler, size)


cdef void pool_free(void* handler, void* address, size_t size) noexcept nogil:
    release_quickly(<Handler>handler, address, size)


# Resizing

cdef void* pool_realloc(void* handler, void* address, size_t size) noexcept nogil:
    if address == NULL:
        return allocate_locked(<Handler>handler, max(size, <size_t>1), False)
    return reallocate(<Handler>handler, address, max(size, <size_t>1))


cdef void* reallocate(Handler self, void* address, size_t size) noexcept with gil:
    lock(self.core.mutex)
    cdef Block* block = <Block*>address_map_get(&self.blocks, address)
    cdef Slab* slab = slab_of(&self.slabs, address) if block == NULL else NULL
    cdef uint16_t* entry = NULL if slab == NULL else live_entry(slab, address)
    if block == NULL and entry == NULL:
        report_bad_free(self)
        unlock(self.core.mutex)
        return NULL
    cdef size_t old_size = entry[0] if block == NULL else block.requested
    if block != NULL and self.largest_cell < size <= self.core.limit and not self.core.guard:
        flush_free_list(self)
        block = self.core.resize(block, size)
        if block != NULL:
            address_map_pop(&self.blocks, address)
            address = address_of(block)
            address_map_put(&self.blocks, address, block)
            self.core.unlock_and_close()
            return address
    self.core.unlock_and_close()
    cdef void* moved = allocate_locked(self, size, False)
    if moved != NULL:
        memcpy(moved, address, min(size, old_size))
        release_locked(self, address)
    return moved


# Debugging

cdef inline bint is_overrun(Block* block) noexcept nogil:
    return not is_intact(<unsigned char*>address_of(block) + block.requested)


cdef void arm(Handler self, Block* block, size_t written) noexcept:
    memset(address_of(block) + written, POISON, block.requested - written)
    memset(address_of(block) + block.requested, GUARD, GUARD_BYTES)
    note_allocation(self, block)


# An error in these two is printed, as in a finalizer.

cdef void note_allocation(Handler self, Block* block) noexcept:
    self.core.debug_info.add(<uintptr_t>address_of(block), block.requested)


cdef void note_free(Handler self, Block* block) noexcept:
    entry = self.core.debug_info.live.pop(<uintptr_t>address_of(block), None)
    if entry is not None and is_overrun(block):
        self.core.debug_info.report(entry, True)


cdef void disarm(Handler self, Block* block) noexcept:
    """Arrays also die while an exception is under way."""
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &value, &traceback)
    note_free(self, block)
    PyErr_Restore(kind, value, traceback)
    memset(address_of(block), POISON, block.requested)
