"""The heap over OpenCL regions: sub-buffers, and when a freed block is safe to reuse.

A freed block waits in `shared` while a map, an image or another handle refers to it. Then, unless
one in-order queue alone has used it, it waits in `fenced` for what its queues held at that moment.
A thread pops a block from either before it looks at it, so that it has one owner at any time.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free

from armalloc._dropin.block cimport SIZE_BITS, Block, HeapRegion, bit
from armalloc._dropin.heap cimport heap_drain
from armalloc._dropin.region_core cimport RegionCore, give, take
from armalloc._dropin.suballocation cimport is_obstructed
from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_pop,
)
from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc._native.spinlock cimport lock, lock_unless_gil, unlock, unlock_unless_gil
from armalloc._recorder.lines cimport find_origin
from armalloc._recorder.recorder cimport DEVICE, record_end, record_start, running
from armalloc.opencl._dropin.sub_buffer cimport SubBuffer
from armalloc.opencl._driver.fence cimport Fence
from armalloc.opencl._driver.tracking cimport await_recovery, failure_count

import gc
import itertools
from collections import deque

import pyopencl

from armalloc._checks import checked_count
from armalloc.errors import OutOfMemoryError, StateError
from armalloc.opencl._driver.observer import Unrecorded
from armalloc.opencl._driver.status import is_exhaustion
from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._dropin import errors
from armalloc.opencl._dropin.guards import Guards
from armalloc.opencl._dropin.probe import sub_buffer_type_in


cdef extern from "Python.h":
    """
    #define enable_vectorcall(kind, offset) \
        ((kind)->tp_vectorcall_offset = (offset), (kind)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL)
    """
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)
    void enable_vectorcall(PyTypeObject* kind, Py_ssize_t offset)
    Py_ssize_t PyVectorcall_NARGS(size_t flags)
    object PyObject_Vectorcall(function, PyObject* const* arguments, size_t flags, PyObject* names)

SHORT_WAIT_SECONDS = 0.1  # how long to wait for a queue, rather than grow
LONG_WAIT_SECONDS = 30.0  # how long to wait for the queues, rather than raise
MAX_CACHED = 4096  # some drivers slow down with many sub-buffers

cdef enum:
    # NVIDIA frees sub-buffers only with their region, and launches slow down as they pile up. So a
    # region is retired once it has MOST_SUB_BUFFERS, beyond two for each block it has had at once.
    # One of a new size counts NEW_SIZE_WEIGHT times; a loop's own count once, so it can settle.
    MOST_SUB_BUFFERS = 512
    NEW_SIZE_WEIGHT = 8
    SHARED_POLLS = 2  # an allocation stops polling once it finds so many blocks still shared
    BYTES_PER_POLL = 4096  # before growth, it polls one more block for so many bytes asked
    # Arrays at one offset within a page compete for the same cache sets, which makes strided
    # kernels on a CPU three times slower. So blocks start at one of several shifts.
    SHIFT_BITS = 3


@cython.final
@cython.no_gc
@cython.internal
cdef class Parent:
    """The driver's buffer behind a region, with the sub-buffers that are cached in it."""

    cdef object factory
    cdef uint64_t origin  # of the region within the buffer
    cdef AddressMap cache  # owns its values, by a hash of offset and size. Needs the core's lock.
    cdef uint64_t new_sizes  # sub-buffers of a size that the pool had not seen
    cdef uint64_t most_users

    def __dealloc__(self):
        drop_all(self.cache)


cdef void drop_all(AddressMap references) noexcept:
    cdef size_t index
    for index in range(references.capacity):
        Py_XDECREF(<PyObject*>references.entries[index].value)
    free(references.entries)


@cython.final
@cython.no_gc
@cython.internal
cdef class FencedBlock:
    cdef SubBuffer sub
    cdef Fence fence


@cython.final
@cython.no_gc_clear
cdef class DeviceCore(RegionCore):
    cdef object make_buffer
    cdef tuple queues  # those that the program named
    cdef bint needs_fences  # every free puts a marker on each of `queues`
    cdef bint reuses  # False where queues cannot be seen; no block is then reused
    cdef object sub_buffer_type
    cdef object guards  # None unless debugging
    cdef set parents
    cdef set sizes_seen
    cdef object parents_made  # a counter
    cdef object shared
    cdef object fenced
    cdef Py_ssize_t sub_buffers_made  # since the cached ones were last counted

    def __cinit__(
        self, make_buffer, alignment, max_region_size, queues, fenced, reuses, limit, debug
    ):
        self.parents, self.shared, self.fenced = set(), deque(), deque()
        self.parents_made, self.sizes_seen = itertools.count(), set()
        self.setup(limit, bit(SIZE_BITS), debug)
        self.make_heap(alignment)
        self.max_region_size = min(limit, max_region_size)
        self.supports_arenas = True
        self.make_buffer = make_buffer
        self.queues = tuple(queues)
        self.needs_fences, self.reuses = fenced or debug, reuses
        self.sub_buffer_type = sub_buffer_type_in(queues[0].context)
        self.guards = Guards(queues[0], self.debug_info) if debug else None

    def __dealloc__(self):
        # The driver keeps a region for as long as a command or a sub-buffer needs it.
        self.close()

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        with gil:
            return self.open_parent(region)

    cdef int open_parent(self, HeapRegion* region) except -1:
        cdef Parent parent = Parent.__new__(Parent)
        parent.origin = next(self.parents_made) % (1 << SHIFT_BITS) * self.heap.granule
        if region.size + parent.origin > self.max_region_size:
            parent.origin = 0
        try:
            with Unrecorded():
                buffer = self.make_buffer(region.size + parent.origin)
            parent.factory = SubBufferFactory.of(buffer, self.queues)
        except (MemoryError, pyopencl.MemoryError):
            return False
        self.parents.add(parent)
        Py_INCREF(parent)
        region.handle = <void*>parent
        return True

    cdef void close_region(self, HeapRegion* region) noexcept nogil:
        with gil:
            self.parents.discard(<Parent>region.handle)
            Py_DECREF(<Parent>region.handle)

    # Allocation

    cdef object allocate(self, request):
        cdef int overflow = 0
        cdef long long asked = -1
        if PyLong_CheckExact(request):
            asked = PyLong_AsLongLongAndOverflow(request, &overflow)
        if asked < 0:
            asked = checked_count(request, "size")
        cdef uint64_t size = max(asked, 1)  # OpenCL has no empty buffer
        if size > self.max_region_size:
            raise self.exhausted(size)

        lock_unless_gil(self.mutex)
        if self.counters.waiting_blocks:
            unlock_unless_gil(self.mutex)
            self.prepare(size)
            lock_unless_gil(self.mutex)
        cdef Block* block = take(self, size)
        unlock_unless_gil(self.mutex)
        if block == NULL:
            block = self.allocate_slowly(size)

        cdef SubBuffer sub = None
        try:
            sub = self.find_sub_buffer(block, size)
            sub.block, sub.core, sub.empty = block, self, asked == 0
            if sub.failures != failure_count[0] and sub.record != NULL:
                sub.failures = failure_count[0]
                await_recovery(sub.record)
            if self.guards is not None:
                self.guards.arm(<uintptr_t>block, sub.factory, sub.offset, size)
            wrapper = sub.wrap()
        except BaseException as error:
            if sub is not None:
                sub.core = None
            self.abandon(block)
            if is_exhaustion(error) or isinstance(error, OutOfMemoryError):
                raise self.exhausted(size) from error
            raise
        if asked == 0:
            lock(self.mutex)
            self.counters.active_bytes -= 1
            unlock(self.mutex)
        if running[DEVICE]:
            record_start(DEVICE, block, asked, find_origin())
        return wrapper

    cdef int abandon(self, Block* block) except -1:
        if self.debug_info is not None:
            self.debug_info.live.pop(<uintptr_t>block, None)
        lock(self.mutex)
        give(self, block)
        self.unlock_and_close()
        return 0

    cdef int prepare(self, uint64_t size) except -1:
        """Recycle what has come free, and give the queues a moment to clear a planned place."""
        self.poll(SHARED_POLLS)
        cdef bint obstructed = True
        while obstructed and self.fenced:
            lock(self.mutex)
            obstructed = is_obstructed(self, size)
            unlock(self.mutex)
            obstructed = obstructed and self.pass_fence(SHORT_WAIT_SECONDS)
        return 0

    cdef Block* allocate_slowly(self, uint64_t size) except NULL:
        cdef Block* block = NULL
        cdef bint far_ahead = True
        cdef double lead
        self.poll(SHARED_POLLS + size // BYTES_PER_POLL)
        # A host that runs far ahead of its queues would otherwise grow the pool without end.
        while block == NULL and far_ahead:
            lock(self.mutex)
            block = take(self, size)
            lead = self.counters.waiting_bytes / <double>(self.counters.peak_active_bytes or 1)
            unlock(self.mutex)
            far_ahead = block == NULL and lead > 1 and self.pass_fence(SHORT_WAIT_SECONDS)
        if block == NULL:
            block = self.lock_and_obtain(size)
        while block == NULL and self.pass_fence(SHORT_WAIT_SECONDS):
            block = self.lock_and_obtain(size)
        if block == NULL:
            gc.collect()
            self.recycle_waiting()
            block = self.lock_and_obtain(size)
        # Queues hold up waiting blocks, and the device's reuse of regions that were returned.
        if block == NULL and self.count()["active_bytes"] + size <= self.limit:
            self.wait_for_queues()
            block = self.lock_and_obtain(size)
        if block == NULL:
            raise self.exhausted(size)
        return block

    cdef Block* lock_and_obtain(self, uint64_t size) except? NULL:
        lock(self.mutex)
        cdef Block* block = self.obtain(size)
        self.unlock_and_close()
        return block

    cdef int wait_for_queues(self) except -1:
        cdef Parent parent
        queues = set(self.queues)
        for parent in self.parents.copy():
            queues.update(parent.factory.tracker.queues())
        cdef Fence fence = Fence(queues)
        if fence.wait(LONG_WAIT_SECONDS):
            self.catch_up()
        return 0

    cdef int catch_up(self) except -1:
        self.recycle_waiting()
        while self.pass_fence(SHORT_WAIT_SECONDS):
            pass
        return 0

    cdef inline SubBuffer find_sub_buffer(self, Block* block, uint64_t size):
        cdef uint64_t mixed = block.offset * 0x9E3779B97F4A7C15ULL
        cdef uint64_t shift = (mixed >> (64 - SHIFT_BITS)) * self.heap.granule
        cdef uint64_t offset = (<Parent>block.region.handle).origin + block.offset
        if shift + size + self.guard <= block.size:  # where rounding has left the room
            offset += shift
        cdef void* key = <void*><uintptr_t>(mixed + size * 0xC2B2AE3D27D4EB4FULL | 1)
        cdef SubBuffer sub = None
        lock_unless_gil(self.mutex)
        cdef void* found = address_map_get(&(<Parent>block.region.handle).cache, key)
        if found != NULL:
            sub = <SubBuffer>found
        unlock_unless_gil(self.mutex)
        if sub is None or sub.offset != offset or sub.size != size or sub.broken:
            return self.make_sub_buffer(block, key, offset, size)
        return sub

    cdef SubBuffer make_sub_buffer(self, Block* block, void* key, uint64_t offset, uint64_t size):
        cdef Parent parent = <Parent>block.region.handle
        self.retire_if_crowded(block, size)
        lock(self.mutex)
        self.counters.driver_calls += 1
        self.sub_buffers_made += 1
        unlock(self.mutex)
        if self.sub_buffers_made >= MAX_CACHED // 2:
            self.evict_if_full()
        cdef SubBuffer sub = self.sub_buffer_type(parent.factory, offset, size)
        sub.on_free = free_block
        lock(self.mutex)
        cdef void* replaced = address_map_pop(&parent.cache, key)
        if address_map_add(&parent.cache, key, <void*>sub):
            Py_INCREF(sub)
        unlock(self.mutex)
        Py_XDECREF(<PyObject*>replaced)
        return sub

    cdef int retire_if_crowded(self, Block* block, uint64_t size) except -1:
        """Retire or drain the block's region, if it has too many sub-buffers that cannot go."""
        cdef Parent parent = <Parent>block.region.handle
        cdef uint64_t load = parent.factory.chain_length
        if load == 0:
            return 0
        cdef bint is_new = size not in self.sizes_seen
        self.sizes_seen.add(size)
        lock(self.mutex)
        parent.new_sizes += is_new
        parent.most_users = max(parent.most_users, block.region.users)
        load -= min(load, 2 * parent.most_users)
        load += (NEW_SIZE_WEIGHT - 1) * min(load, parent.new_sizes)
        block.region.retired |= load > MOST_SUB_BUFFERS
        # Never drain an arena's region: a plan has few places, and other passes need the holes.
        if load > 2 * MOST_SUB_BUFFERS and block.arena == NULL:
            heap_drain(self.heap, block.region)
        self.unlock_and_close()
        return 0

    cdef int evict_if_full(self) except -1:
        """Empty the caches. A sub-buffer that is in use stays alive through its wrapper."""
        cdef Parent parent
        cdef AddressMap forgotten
        cdef size_t kept = 0, most = MAX_CACHED // 2
        self.sub_buffers_made = 0
        if len(self.sizes_seen) > MAX_CACHED:
            self.sizes_seen.clear()
        parents = self.parents.copy()
        for parent in parents:
            kept += parent.cache.count
        for parent in parents if kept > most + self.counters.active_blocks else ():
            lock(self.mutex)
            forgotten, parent.cache = parent.cache, AddressMap(NULL, 0, 0)
            unlock(self.mutex)
            drop_all(forgotten)
        return 0

    # Freeing

    cdef bint advance(self, SubBuffer sub) except -1:
        """Fence or recycle a freed block, unless it is shared. An error leaves it waiting."""
        cdef FencedBlock waiter
        try:
            # A dying interpreter enqueues no fence, so there the block waits for ever.
            if interpreter_is_exiting() or not sub.end_use(not self.needs_fences):
                self.shared.append(sub)
                return False
            if sub.is_busy or self.needs_fences:
                waiter = FencedBlock.__new__(FencedBlock)
                waiter.sub = sub
                waiter.fence = Fence({*sub.busy, *self.queues} if self.needs_fences else sub.busy)
                sub.busy.clear()
                sub.is_busy = False
                self.fenced.append(waiter)
                return True
        except BaseException:
            self.shared.append(sub)
            raise
        self.reclaim(sub)
        return True

    cdef inline void reclaim(self, SubBuffer sub) noexcept:
        lock(self.mutex)
        self.recycle(sub.block)
        self.unlock_and_close()

    cdef bint pass_fence(self, double seconds) except -1:
        """Recycle the block that has waited longest, if its fence passes in time."""
        cdef FencedBlock waiter = pop_oldest(self.fenced)
        cdef bint passed = False
        if waiter is None:
            return False
        try:
            passed = waiter.fence.has_passed()
            if not passed and seconds > waiter.fence.waited:
                passed = waiter.fence.wait(seconds - waiter.fence.waited)
        finally:
            if not passed:
                self.fenced.appendleft(waiter)
        if passed:
            try:
                if self.guards is not None:
                    self.guards.disarm(<uintptr_t>waiter.sub.block)
            finally:
                self.reclaim(waiter.sub)
        return passed

    cdef int poll(self, Py_ssize_t most_shared) except -1:
        """Advance the waiting blocks, until `most_shared` of them are found still shared."""
        for _ in range(len(self.shared)):
            if most_shared <= 0:
                break
            sub = pop_oldest(self.shared)
            most_shared -= sub is None or not self.advance(sub)
        while self.pass_fence(0):
            pass
        return 0

    def recycle_waiting(self, bint keep_gil=False):
        self.poll(0 if keep_gil else len(self.shared))  # making a fence lets go of the GIL

    def exhausted(self, size):
        return errors.OutOfMemoryError(*RegionCore.exhausted(self, size).args)

    def inspect_guards(self):
        self.wait_for_queues()
        self.guards.inspect()

    def trim(self, bint keep_gil=False):
        if not keep_gil:
            self.catch_up()
        return RegionCore.trim(self)


cdef inline object pop_oldest(waiting):
    try:
        return waiting.popleft() if waiting else None
    except IndexError:  # another thread was quicker
        return None


cdef void free_block(SubBuffer sub) noexcept:
    cdef DeviceCore core = <DeviceCore>sub.core
    sub.core = None
    if running[DEVICE]:
        record_end(DEVICE, sub.block)
    if core.debug_info is not None:
        core.debug_info.live.pop(<uintptr_t>sub.block, None)
    cdef bint safe = False
    try:
        if not core.reuses:
            lock(core.mutex)
            heap_drain(core.heap, sub.block.region)
            core.unlock_and_close()
        safe = not core.needs_fences and sub.end_use(True) and not sub.is_busy
    finally:
        lock_unless_gil(core.mutex)
        core.counters.active_bytes += sub.empty
        if safe:
            give(core, sub.block)
        else:
            core.deactivate(sub.block)
        emptied = core.heap.returned != NULL
        unlock_unless_gil(core.mutex)
        if emptied:
            lock(core.mutex)
            core.unlock_and_close()
        if not safe:
            core.advance(sub)


cdef class PoolBase:
    """The compiled part of `Pool`: its calls that allocate."""

    cdef DeviceCore core
    cdef vectorcallfunc vectorcall

    def _allocate_from(self, DeviceCore core not None):
        self.core, self.vectorcall = core, call_pool

    def __call__(self, size):
        if self.core is None:
            raise StateError("this pool is not set up; call Pool.__init__ from the subclass")
        return self.core.allocate(size)

    def allocate(self, size):
        """A `pyopencl.Buffer` of `size` bytes, as `pool(size)` gives. Release it, or drop it."""
        return self(size) if self.core is None else self.core.allocate(size)


cdef object call_pool(pool, PyObject* const* arguments, size_t flags, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
    if count == 1 and names == NULL:
        return (<PoolBase>pool).core.allocate(<object>arguments[0])
    return PyObject_Vectorcall(PoolBase.__call__.__get__(pool), arguments, count, names)


# A call through `__call__` builds a tuple, which is a tenth of an allocation's time. From Python
# 3.12, a subclass that keeps `__call__` inherits the vectorcall protocol, which builds none.
cdef PoolBase sample = PoolBase.__new__(PoolBase)
enable_vectorcall(<PyTypeObject*>PoolBase, <char*>&sample.vectorcall - <char*><void*>sample)
