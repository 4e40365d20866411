"""What intercept/ knows of buffers and their queues, as pyopencl's objects."""

cimport cython
from libc.stdint cimport uintptr_t

from armalloc._native.finalizer cimport interpreter_is_exiting
from armalloc.opencl._driver.entry_points cimport check

import re

import pyopencl

from armalloc.opencl._driver import quirks


cdef extern from "intercept/intercept.h" nogil:
    ctypedef struct Buffer
    ctypedef struct Queue
    enum:
        MAX_QUEUES
        COPIES_BY_PARENT
        FORGETS_FLUSHED
        RUNS_AT_ONCE
        IMAGES_BY_ADDRESS
        MISREADS_IMAGES
        RACES_WITH_CREATION
        RACES_ACROSS_QUEUES
    bint intercept_driver(void* handle, int version, bint keeps_migration_lists)
    int mark_buffer(void* mem, int quirks)
    Buffer* start_tracking(void* mem, int quirks)
    void stop_tracking(Buffer* buffer)
    int add_queue(Buffer* buffer, void* queue)
    int set_home_queue(Buffer* buffer, void* queue, bint may_replace)
    int region_queues(Buffer* buffer, Queue** found)
    int take_recent_queues(void* mem, Queue** found)
    int end_use(Buffer* block, long holders_at_rest, bint may_reuse_at_once, Queue** found)
    void* queue_handle(Queue* queue)
    void drop_queue(Queue* queue)
    Queue* ignore_queue(void* queue)
    Buffer* as_block(void* mem)
    long count_holders(void* mem)
    void* exchange_run_queue(void* queue)
    void set_allocation_callbacks(
        void (*before)(size_t size) noexcept nogil, void (*after)(void* mem) noexcept nogil
    )
    unsigned user_event_failures
    int recover(Buffer* buffer)

failure_count = &user_event_failures
cdef object wrap_queue = pyopencl.CommandQueue.from_int_ptr


cdef inline void* handle_of(wrapper) except NULL:
    return <void*><uintptr_t>wrapper.int_ptr


cdef list wrap_and_drop(Queue** found, int count):
    cdef int index
    try:
        return [wrap_queue(<uintptr_t>queue_handle(found[index])) for index in range(count)]
    finally:
        for index in range(count):
            drop_queue(found[index])


def patch_driver(context):
    """Put intercept/ into the dispatch table of the context's driver, if it has one."""
    return patch_platform(context.devices[0].platform, context)


def patch_platform(platform, owner):
    """The table is that of `owner`: the platform itself, or an object of its."""
    version = re.match(r"OpenCL (\d)\.(\d)", platform.version)
    if version is None or "cl_khr_icd" not in platform.extensions.split():
        return False
    keeps_lists = quirks.keeps_migration_lists(platform)
    return intercept_driver(handle_of(owner), int(version[1] + version[2]), keeps_lists)


def quirks_of(context):
    """As `Tracker` and `mark` take them."""
    devices = context.devices
    return (
        COPIES_BY_PARENT * any([quirks.mishandles_rect_copies(each) for each in devices])
        | FORGETS_FLUSHED * any([quirks.forgets_flushed_work(each) for each in devices])
        | IMAGES_BY_ADDRESS * all([quirks.refuses_images_of_parts(each) for each in devices])
        | MISREADS_IMAGES * any([quirks.misreads_images_of_parts(each) for each in devices])
        | RUNS_AT_ONCE * all([quirks.runs_commands_at_once(each) for each in devices])
        | RACES_ACROSS_QUEUES * any([quirks.races_across_queues(each) for each in devices])
        | RACES_WITH_CREATION * bool(quirks.tracks_overlaps(context))
    )


def mark(buffer, int quirk_bits):
    """Serialize commands on a caller's buffer with a run's queue, like those on our own."""
    check(mark_buffer(handle_of(buffer), quirk_bits), "tracking a buffer")


@cython.final
@cython.no_gc
cdef class Tracker:
    """The queues that use a buffer or anything made from it. It does not keep the buffer alive.

    All trackers of one buffer share those queues, and keep them alive.
    """

    cdef Buffer* record
    cdef object context  # on Intel's driver, a queue does not keep its context alive

    def __cinit__(self, buffer, int quirk_bits, context):
        self.context = context
        self.record = start_tracking(handle_of(buffer), quirk_bits)
        if self.record == NULL:
            raise MemoryError("there is no memory to track a buffer")

    def __dealloc__(self):
        if self.record != NULL and not interpreter_is_exiting():
            stop_tracking(self.record)

    def add(self, queue):
        """Count a queue among them before it has used the buffer."""
        check(add_queue(self.record, handle_of(queue)), "recording a queue")

    def set_home(self, queue, bint may_replace=True):
        """Order the commands of any other queue with this one's. It must wait for the last."""
        check(set_home_queue(self.record, handle_of(queue), may_replace), "recording a queue")

    def queues(self):
        cdef Queue* found[MAX_QUEUES + 1]
        return wrap_and_drop(found, region_queues(self.record, found))

    def take_recent(self, part):
        """Those that the host must wait for before it uses `part`, since the last call."""
        cdef Queue* found[MAX_QUEUES + 1]
        return wrap_and_drop(found, take_recent_queues(handle_of(part), found))


@cython.final
@cython.no_gc
cdef class Ignored:
    """While it lives, commands on `queue` are neither recorded nor made to wait."""

    cdef Queue* record
    cdef object context

    def __cinit__(self, queue):
        self.context = queue.context
        if patch_driver(self.context):
            self.record = ignore_queue(handle_of(queue))
            if self.record == NULL:
                raise MemoryError("there is no memory to record a queue")

    def __dealloc__(self):
        if not interpreter_is_exiting():
            drop_queue(self.record)


cdef void* block_record(void* mem) noexcept:
    """Make a sub-buffer a pool's block. NULL if it is not tracked."""
    return as_block(mem)


cdef long holders_of(void* mem) noexcept:
    return count_holders(mem)


cdef int end_block_use(void* block, long holders, bint at_once, list busy) except -2:
    """Add to `busy` the queues that a freed block must wait for, and return their number.

    Returns -1, and does nothing, unless it has just so many `holders`.
    """
    cdef Queue* found[MAX_QUEUES + 1]
    cdef int count = end_use(<Buffer*>block, holders, at_once, found)
    if count > 0:
        busy.extend(wrap_and_drop(found, count))
    return count


cdef void await_recovery(void* block) noexcept:
    """Wait here, without the GIL, for what the block's next command would wait for with it."""
    with nogil:
        recover(<Buffer*>block)


cdef void* swap_run_queue(void* queue) noexcept nogil:
    return exchange_run_queue(queue)


cdef void report_allocations_to(
    void (*before)(size_t size) noexcept nogil, void (*after)(void* mem) noexcept nogil
) noexcept:
    set_allocation_callbacks(before, after)
