# cython: cdivision=True
"""NumPy's data allocator interface (NEP 49) over the heap.

NumPy holds the GIL when it allocates or frees a small block, since its own cache of them relies on
that. Such calls skip the lock here, so every other call holds the GIL as well as the lock.
Where there is no GIL, no call skips the lock.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport SIZE_MAX, uint8_t, uint64_t, uintptr_t
from libc.stdio cimport fputs, stderr
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strcpy
from posix.mman cimport MADV_DONTNEED, madvise

from armalloc._dropin.debug cimport (
    GUARD,
    GUARD_BYTES,
    POISON,
    PyErr_Fetch,
    PyErr_Restore,
    is_intact,
)
from armalloc._dropin.core cimport Core, activate, deactivate, give, take
from armalloc._dropin.heap cimport Block, HeapRegion, heap_give
from armalloc._native.pages cimport map_pages, page_size, unmap_pages
from armalloc._native.spinlock cimport FREE_THREADED, lock, unlock
from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_has_room,
    address_map_pop,
    address_map_put,
)
from armalloc.numpy._cache cimport (
    ALIGNMENT,
    CACHED_BELOW,
    CELLS,
    Cache,
    Cell,
    cache_adopt,
    cache_forget,
    cache_give,
    cache_take,
    cell_is_idle,
)

import gc

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept nogil
        void* (*calloc)(void* ctx, size_t count, size_t item_size) noexcept nogil
        void* (*realloc)(void* ctx, void* address, size_t size) noexcept nogil
        void (*free)(void* ctx, void* address, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)

cdef enum:
    # From here up, zeros come from fresh pages, which cost nothing until they are touched.
    LAZY_ZEROS = 32 << 20


@cython.final
@cython.no_gc_clear
cdef class HostCore(Core):
    """Kept alive by its capsule, to which every array refers."""

    cdef PyDataMem_Handler handler
    cdef AddressMap blocks  # each active or cached block, by address; guarded by the lock
    cdef size_t unlocked_sizes  # blocks of 1 to so many bytes skip the lock
    cdef Cache cache

    def __cinit__(self, uint64_t limit, uint64_t max_idle, bint debug):
        self.setup(ALIGNMENT, max_idle, limit, debug)
        if not (FREE_THREADED or debug):
            self.unlocked_sizes = min(limit, <uint64_t>CACHED_BELOW - 1)
        strcpy(self.handler.name, b"armalloc")
        self.handler.version = 1
        self.handler.allocator = PyDataMemAllocator(
            <void*>self, pool_malloc, pool_calloc, pool_realloc, pool_free
        )

    def __dealloc__(self):
        self.close()
        free(self.blocks.entries)

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        region.handle = map_pages(region.size, 0)
        return region.handle != NULL

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        unmap_pages(region.handle, region.size)

    cdef void empty_cache(self) noexcept nogil:
        cdef Cell* cell
        cdef int index
        for index in range(CELLS):
            cell = &self.cache.cells[index]
            if cell_is_idle(cell):
                address_map_pop(&self.blocks, cell.address)
                heap_give(self.heap, cell.block)
        memset(&self.cache, 0, sizeof(Cache))

    def make_handler(self):
        capsule = PyCapsule_New(&self.handler, "mem_handler", drop_handler)
        Py_INCREF(self)
        return capsule

    def inspect_guards(self):
        cdef uintptr_t address
        cdef Block* block
        cdef bint overrun
        for key, entry in self.ledger.live.copy().items():
            address = key
            lock(self.mutex)
            block = <Block*>address_map_get(&self.blocks, <void*>address)
            overrun = block != NULL and not is_intact(address_of(block) + block.requested)
            unlock(self.mutex)
            # By now the address may be another array's, whose guard is not yet written.
            if overrun and self.ledger.live.get(key) is entry:
                self.ledger.report(entry, False)


def set_handler(handler):
    """Make `handler` the allocator of the current context, and return the one it replaces."""
    return PyDataMem_SetHandler(handler)


cdef void drop_handler(object capsule) noexcept:
    cdef void* handler = PyCapsule_GetPointer(capsule, "mem_handler")
    Py_DECREF(<object>(<PyDataMem_Handler*>handler).allocator.ctx)


cdef inline uint8_t* address_of(Block* block) noexcept nogil:
    return <uint8_t*>block.region.handle + block.offset


cdef inline void* address_or_null(Block* block) noexcept nogil:
    return NULL if block == NULL else address_of(block)


cdef inline bint skips_lock(HostCore core, size_t size) noexcept nogil:
    return size - 1 < core.unlocked_sizes


cdef inline void* allocate(HostCore core, size_t size) noexcept nogil:
    cdef Cell* cell = NULL
    if not skips_lock(core, size):
        return address_or_null(allocate_locked(core, size))
    if not core.tape.recording:
        cell = cache_take(&core.cache, size)
    if cell == NULL:
        return allocate_unlocked(core, size)
    activate(core, cell.block, size)
    return cell.address


cdef void* allocate_unlocked(HostCore core, size_t size) noexcept nogil:
    cdef Block* block = take(core, size) if address_map_has_room(&core.blocks) else NULL
    if block == NULL:
        return address_or_null(allocate_locked(core, size))
    cdef void* address = address_of(block)
    address_map_put(&core.blocks, address, block)
    if block.tick == 0 and block.size <= CACHED_BELOW and core.heap.quick_depth:
        cache_adopt(&core.cache, address, block)
    return address


cdef Block* allocate_locked(HostCore core, size_t size) noexcept with gil:
    cdef Block* block = NULL
    size = max(size, <size_t>1)
    lock(core.mutex)
    if size <= core.limit:
        block = take(core, size)
    if block == NULL:
        unlock(core.mutex)
        block = allocate_slowly(core, size)
        lock(core.mutex)
    if block != NULL and not address_map_add(&core.blocks, address_of(block), block):
        give(core, block)
        block = NULL
    unlock(core.mutex)
    if core.guard and block != NULL:
        memset(address_of(block), POISON, size)
        memset(address_of(block) + size, GUARD, GUARD_BYTES)
        with_exception_aside(core, note_allocation, block)
    return block


cdef Block* allocate_slowly(HostCore core, size_t size) noexcept nogil:
    if size > core.limit:
        return NULL
    cdef Block* block = core.obtain(size)
    if block == NULL:
        with_exception_aside(core, collect_garbage, NULL)
        block = core.obtain(size)
    return block


cdef void* pool_malloc(void* core, size_t size) noexcept nogil:
    return allocate(<HostCore>core, size)


cdef void* pool_calloc(void* core, size_t count, size_t item_size) noexcept nogil:
    cdef size_t size = count * item_size
    if (count | item_size) >> (sizeof(size_t) * 4) and item_size and count > SIZE_MAX // item_size:
        size = SIZE_MAX
    cdef void* address
    if size < CACHED_BELOW:
        address = allocate(<HostCore>core, size)
        return NULL if address == NULL else memset(address, 0, size)
    cdef Block* block = allocate_locked(<HostCore>core, size)
    if block == NULL:
        return NULL
    if not block.fresh or (<HostCore>core).guard:
        zero(address_of(block), size)
    return address_of(block)


cdef inline void zero(uint8_t* address, size_t size) noexcept nogil:
    cdef size_t head, pages
    if size >= LAZY_ZEROS:
        head = -<uintptr_t>address % page_size()
        pages = (size - head) // page_size() * page_size()
        if madvise(address + head, pages, MADV_DONTNEED) == 0:
            memset(address, 0, head)
            address, size = address + head + pages, size - head - pages
    memset(address, 0, size)


cdef void* pool_realloc(void* core, void* address, size_t size) noexcept nogil:
    if address == NULL:
        return address_or_null(allocate_locked(<HostCore>core, size))
    return reallocate(<HostCore>core, address, size)


cdef void* reallocate(HostCore core, void* address, size_t size) noexcept with gil:
    lock(core.mutex)
    cdef Block* block = NULL
    if cache_forget(&core.cache, address):
        block = <Block*>address_map_get(&core.blocks, address)
    cdef bint in_place = block != NULL and core.resize(block, size)
    unlock(core.mutex)
    if block == NULL:
        report_bad_free(core)
        return NULL
    if in_place:
        return address
    cdef Block* moved = allocate_locked(core, size)
    if moved == NULL:
        return NULL
    memcpy(address_of(moved), address, min(size, block.requested))
    release_locked(core, address)
    return address_of(moved)


cdef inline Block* pop_live(HostCore core, void* address) noexcept nogil:
    if not cache_forget(&core.cache, address):
        return NULL
    return <Block*>address_map_pop(&core.blocks, address)


cdef void release_locked(HostCore core, void* address) noexcept with gil:
    lock(core.mutex)
    cdef Block* block = pop_live(core, address)
    if block == NULL:
        unlock(core.mutex)
        report_bad_free(core)
        return
    if core.guard:
        unlock(core.mutex)
        with_exception_aside(core, note_free, block)
        memset(address, POISON, block.requested)
        lock(core.mutex)
    give(core, block)
    core.unlock_and_close()


cdef inline void release(HostCore core, void* address, size_t size) noexcept nogil:
    """`size` may be wrong, so it tells only whether the caller holds the GIL."""
    if not skips_lock(core, size):
        release_locked(core, address)
        return
    cdef Cell* cell = cache_give(&core.cache, address)
    if cell == NULL:
        release_unlocked(core, address)
    else:
        deactivate(core, cell.block)


cdef void release_unlocked(HostCore core, void* address) noexcept nogil:
    cdef Block* block = pop_live(core, address)
    if block == NULL:
        report_bad_free(core)
        return
    give(core, block)
    if core.heap.returned != NULL:
        lock(core.mutex)
        core.unlock_and_close()


cdef void pool_free(void* core, void* address, size_t size) noexcept nogil:
    if address != NULL:
        release(<HostCore>core, address, size)


cdef void report_bad_free(HostCore core) noexcept nogil:
    lock(core.mutex)
    core.counters.bad_frees += 1
    unlock(core.mutex)
    fputs("armalloc: ignored a free of memory that is not live in this pool\n", stderr)


# The steps that run Python. An error in one is printed, as in a finalizer.

ctypedef void (*PythonStep)(HostCore, Block*) noexcept


cdef void with_exception_aside(HostCore core, PythonStep step, Block* block) noexcept with gil:
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &value, &traceback)
    step(core, block)
    PyErr_Restore(kind, value, traceback)


cdef void collect_garbage(HostCore _core, Block* _block) noexcept:
    gc.collect()


cdef void note_allocation(HostCore core, Block* block) noexcept:
    core.ledger.add(<uintptr_t>address_of(block), block.requested)


cdef void note_free(HostCore core, Block* block) noexcept:
    entry = core.ledger.live.pop(<uintptr_t>address_of(block), None)
    if entry is not None and not is_intact(address_of(block) + block.requested):
        core.ledger.report(entry, True)
