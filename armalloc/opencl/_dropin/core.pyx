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
from armalloc._dropin.heap cimport heap_seal
from armalloc._dropin.region_core cimport RegionCore, give, take
from armalloc._dropin.tenancy cimport is_obstructed
from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_pop,
)
from armalloc._native.spinlock cimport lock, lock_unless_gil, unlock, unlock_unless_gil
from armalloc._recorder.lines cimport find_origin
from armalloc._recorder.recorder cimport DEVICE, record_end, record_start, running
from armalloc.opencl._dropin.cut cimport Cut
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
from armalloc.opencl._dropin.probe import cut_type_in


cdef extern from "Python.h":
    """
    #define enable_vectorcall(kind, offset) \
        ((kind)->tp_vectorcall_offset = (offset), (kind)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL)
    """
    ctypedef object (*vectorcallfunc)(object, PyObject* const*, size_t, PyObject*)
    void enable_vectorcall(PyTypeObject* kind, Py_ssize_t offset)
    Py_ssize_t PyVectorcall_NARGS(size_t flags)
    object PyObject_Vectorcall(function, PyObject* const* arguments, size_t flags, PyObject* names)

PATIENCE_SECONDS = 0.1  # the wait for queues that spares growth
LAST_RESORT_SECONDS = 30.0  # the wait for queues that spares an error
MAX_KEPT_SLOTS = 4096  # some drivers slow down with many sub-buffers

cdef enum:
    # On NVIDIA, sub-buffers go only with their region, and slow every launch as they pile up. A
    # region is retired when it has so many, beyond two for each block that it has had at once.
    # Retiring one unsettles a loop, so sizes that the pool has seen before count for less.
    MOST_SUB_BUFFERS = 512
    NEW_SIZE_WEIGHT = 8
    SHARED_POLLS = 2  # blocks that each allocation may find still shared
    BYTES_PER_POLL = 4096  # and before growth, one more for so many bytes
    # Arrays at one offset within a page compete for the same cache sets, which makes strided
    # kernels on a CPU three times slower. So blocks start at one of several shifts.
    SHIFT_BITS = 3


@cython.final
@cython.no_gc
@cython.internal
cdef class Parent:
    """What a region's handle points to."""

    cdef object factory
    cdef uint64_t origin  # of the region within the buffer
    cdef AddressMap cuts  # references, by a hash of offset and size. The core's lock guards it.
    cdef uint64_t new_sizes  # sub-buffers of a size that the pool had not seen
    cdef uint64_t most_users

    def __dealloc__(self):
        drop_all(self.cuts)


cdef void drop_all(AddressMap references) noexcept:
    cdef size_t index
    for index in range(references.capacity):
        Py_XDECREF(<PyObject*>references.entries[index].value)
    free(references.entries)


@cython.final
@cython.no_gc
@cython.internal
cdef class FencedCut:
    cdef Cut cut
    cdef Fence fence


@cython.final
@cython.no_gc_clear
cdef class DeviceCore(RegionCore):
    cdef object make_buffer
    cdef tuple queues  # those that the program named
    cdef bint needs_fences  # on all of those, at every free
    cdef bint reuses  # else its queues are unknown, and only the driver knows when a block is idle
    cdef object cut_type
    cdef object guards  # None unless debugging
    cdef set parents
    cdef set sizes_seen
    cdef object turns  # counts the parents made
    cdef object shared
    cdef object fenced
    cdef Py_ssize_t slots_made  # since the kept ones were last counted

    def __cinit__(
        self, make_buffer, alignment, max_region_size, queues, fenced, reuses, limit, debug
    ):
        self.parents, self.shared, self.fenced = set(), deque(), deque()
        self.turns, self.sizes_seen = itertools.count(), set()
        self.setup(limit, bit(SIZE_BITS), debug)
        self.make_heap(alignment)
        self.max_region_size = min(limit, max_region_size)
        self.supports_arenas = True
        self.make_buffer = make_buffer
        self.queues = tuple(queues)
        self.needs_fences, self.reuses = fenced or debug, reuses
        self.cut_type = cut_type_in(queues[0].context)
        self.guards = Guards(queues[0], self.ledger) if debug else None

    def __dealloc__(self):
        # The driver keeps a region for as long as a command or a sub-buffer needs it.
        self.close()

    cdef int open_region(self, HeapRegion* region) except -1 nogil:
        with gil:
            return self.open_parent(region)

    cdef int open_parent(self, HeapRegion* region) except -1:
        cdef Parent parent = Parent.__new__(Parent)
        parent.origin = next(self.turns) % (1 << SHIFT_BITS) * self.heap.granule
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

        cdef Cut cut = None
        try:
            cut = self.find_slot(block, size)
            cut.block, cut.core, cut.empty = block, self, asked == 0
            if cut.failures != failure_count[0] and cut.record != NULL:
                cut.failures = failure_count[0]
                await_recovery(cut.record)
            if self.guards is not None:
                self.guards.arm(<uintptr_t>block, cut.factory, cut.offset, size)
            wrapper = cut.lend()
        except BaseException as error:
            if cut is not None:
                cut.core = None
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
        if self.ledger is not None:
            self.ledger.live.pop(<uintptr_t>block, None)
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
            obstructed = obstructed and self.pass_fence(PATIENCE_SECONDS)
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
            far_ahead = block == NULL and lead > 1 and self.pass_fence(PATIENCE_SECONDS)
        if block == NULL:
            block = self.lock_and_obtain(size)
        while block == NULL and self.pass_fence(PATIENCE_SECONDS):
            block = self.lock_and_obtain(size)
        if block == NULL:
            gc.collect()
            self.settle()
            block = self.lock_and_obtain(size)
        # Queues hold up waiting blocks, and the device's reuse of regions that were returned.
        if block == NULL and self.count()["active_bytes"] + size <= self.limit:
            self.drain()
            block = self.lock_and_obtain(size)
        if block == NULL:
            raise self.exhausted(size)
        return block

    cdef Block* lock_and_obtain(self, uint64_t size) except? NULL:
        lock(self.mutex)
        cdef Block* block = self.obtain(size)
        self.unlock_and_close()
        return block

    cdef int drain(self) except -1:
        cdef Parent parent
        queues = set(self.queues)
        for parent in self.parents.copy():
            queues.update(parent.factory.tracker.queues())
        cdef Fence fence = Fence(queues)
        if fence.wait(LAST_RESORT_SECONDS):
            self.catch_up()
        return 0

    cdef int catch_up(self) except -1:
        self.settle()
        while self.pass_fence(PATIENCE_SECONDS):
            pass
        return 0

    cdef inline Cut find_slot(self, Block* block, uint64_t size):
        cdef uint64_t mixed = block.offset * 0x9E3779B97F4A7C15ULL
        cdef uint64_t shift = (mixed >> (64 - SHIFT_BITS)) * self.heap.granule
        cdef uint64_t offset = (<Parent>block.region.handle).origin + block.offset
        if shift + size + self.guard <= block.size:  # where rounding has left the room
            offset += shift
        cdef void* key = <void*><uintptr_t>(mixed + size * 0xC2B2AE3D27D4EB4FULL | 1)
        cdef Cut cut = None
        lock_unless_gil(self.mutex)
        cdef void* found = address_map_get(&(<Parent>block.region.handle).cuts, key)
        if found != NULL:
            cut = <Cut>found
        unlock_unless_gil(self.mutex)
        if cut is None or cut.offset != offset or cut.size != size or cut.broken:
            return self.make_slot(block, key, offset, size)
        return cut

    cdef Cut make_slot(self, Block* block, void* key, uint64_t offset, uint64_t size):
        cdef Parent parent = <Parent>block.region.handle
        self.retire_if_crowded(block, size)
        lock(self.mutex)
        self.counters.driver_calls += 1
        self.slots_made += 1
        unlock(self.mutex)
        if self.slots_made >= MAX_KEPT_SLOTS // 2:
            self.forget_slots_if_many()
        cdef Cut cut = self.cut_type(parent.factory, offset, size)
        cut.on_return = take_back
        lock(self.mutex)
        cdef void* replaced = address_map_pop(&parent.cuts, key)
        if address_map_add(&parent.cuts, key, <void*>cut):
            Py_INCREF(cut)
        unlock(self.mutex)
        Py_XDECREF(<PyObject*>replaced)
        return cut

    cdef int retire_if_crowded(self, Block* block, uint64_t size) except -1:
        """For drivers whose sub-buffers go only with their region, before a block gets another."""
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
        block.region.worn |= load > MOST_SUB_BUFFERS
        # A plan has only so many places, and a pass that differs needs the holes between them.
        if load > 2 * MOST_SUB_BUFFERS and block.arena == NULL:
            heap_seal(self.heap, block.region)
        self.unlock_and_close()
        return 0

    cdef int forget_slots_if_many(self) except -1:
        """That is safe even for one in use, which its pooled buffer keeps alive."""
        cdef Parent parent
        cdef AddressMap forgotten
        cdef size_t kept = 0, most = MAX_KEPT_SLOTS // 2
        self.slots_made = 0
        if len(self.sizes_seen) > MAX_KEPT_SLOTS:
            self.sizes_seen.clear()
        parents = self.parents.copy()
        for parent in parents:
            kept += parent.cuts.count
        for parent in parents if kept > most + self.counters.active_blocks else ():
            lock(self.mutex)
            forgotten, parent.cuts = parent.cuts, AddressMap(NULL, 0, 0)
            unlock(self.mutex)
            drop_all(forgotten)
        return 0

    # Freeing

    cdef bint advance(self, Cut cut) except -1:
        """Move on a freed block, unless it is shared. After an error it is tried again later."""
        cdef FencedCut waiter
        try:
            if not cut.end_use(not self.needs_fences):
                self.shared.append(cut)
                return False
            if cut.busy or self.needs_fences:
                waiter = FencedCut.__new__(FencedCut)
                waiter.cut = cut
                waiter.fence = Fence({*cut.busy, *self.queues} if self.needs_fences else cut.busy)
                cut.busy.clear()
                self.fenced.append(waiter)
                return True
        except BaseException:
            self.shared.append(cut)
            raise
        self.reclaim(cut)
        return True

    cdef inline void reclaim(self, Cut cut) noexcept:
        lock(self.mutex)
        self.recycle(cut.block)
        self.unlock_and_close()

    cdef bint pass_fence(self, double seconds) except -1:
        """Move on the block that has waited longest, if its fence passes in time."""
        cdef FencedCut waiter = pop_oldest(self.fenced)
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
                    self.guards.disarm(<uintptr_t>waiter.cut.block)
            finally:
                self.reclaim(waiter.cut)
        return passed

    cdef int poll(self, Py_ssize_t patience) except -1:
        """Move on the waiting blocks, in turn, until `patience` of them are found still shared."""
        for _ in range(len(self.shared)):
            cut = pop_oldest(self.shared)
            patience -= cut is None or not self.advance(cut)
            if patience <= 0:
                break
        while self.pass_fence(0):
            pass
        return 0

    def settle(self):
        self.poll(len(self.shared))

    def exhausted(self, size):
        return errors.OutOfMemoryError(*RegionCore.exhausted(self, size).args)

    def inspect_guards(self):
        self.drain()
        self.guards.inspect()

    def trim(self):
        self.catch_up()
        return RegionCore.trim(self)


cdef inline object pop_oldest(waiting):
    try:
        return waiting.popleft() if waiting else None
    except IndexError:  # another thread was quicker
        return None


cdef void take_back(Cut cut) noexcept:
    cdef DeviceCore core = <DeviceCore>cut.core
    cut.core = None
    if running[DEVICE]:
        record_end(DEVICE, cut.block)
    if core.ledger is not None:
        core.ledger.live.pop(<uintptr_t>cut.block, None)
    cdef bint safe = False
    try:
        if not core.reuses:
            lock(core.mutex)
            heap_seal(core.heap, cut.block.region)
            core.unlock_and_close()
        safe = not core.needs_fences and cut.end_use(True) and not cut.busy
    finally:
        lock_unless_gil(core.mutex)
        core.counters.active_bytes += cut.empty
        if safe:
            give(core, cut.block)
        else:
            core.retire(cut.block)
        emptied = core.heap.returned != NULL
        unlock_unless_gil(core.mutex)
        if emptied:
            lock(core.mutex)
            core.unlock_and_close()
        if not safe:
            core.advance(cut)


cdef class Lender:
    """The part of `Pool` that must be quick."""

    cdef DeviceCore core
    cdef vectorcallfunc vectorcall

    def _lend_from(self, DeviceCore core not None):
        self.core, self.vectorcall = core, call_lender

    def __call__(self, size):
        if self.core is None:
            raise StateError("this pool is not set up; call Pool.__init__ from the subclass")
        return self.core.allocate(size)

    def allocate(self, size):
        """A buffer of `size` bytes, as `pool(size)` gives."""
        return self(size) if self.core is None else self.core.allocate(size)


cdef object call_lender(pool, PyObject* const* arguments, size_t flags, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags)
    if count == 1 and names == NULL:
        return (<Lender>pool).core.allocate(<object>arguments[0])
    return PyObject_Vectorcall(Lender.__call__.__get__(pool), arguments, count, names)


# A call through `__call__` builds a tuple, which is a tenth of an allocation's time. From Python
# 3.12, a subclass that keeps `__call__` inherits the vectorcall protocol, which builds none.
cdef Lender sample = Lender.__new__(Lender)
enable_vectorcall(<PyTypeObject*>Lender, <char*>&sample.vectorcall - <char*><void*>sample)
