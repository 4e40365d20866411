"""Queues that armalloc was never told of, with interception and without."""

import ctypes
import logging
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import blocked, new_manager
from tests.support import eventually, run_python, skip_where_threads_deadlock, user_event

cl = pytest.importorskip("pyopencl")
from armalloc.memory._weak_values import WeakValues  # noqa: E402
from armalloc.opencl import ClAllocator, Pool  # noqa: E402
from armalloc.opencl._driver import interception  # noqa: E402
from armalloc.opencl._driver.device import build_quietly  # noqa: E402
from armalloc.opencl._driver.fence import flush  # noqa: E402
from armalloc.opencl._dropin import pool as pool_module  # noqa: E402

N = 1024
SOURCE = """
kernel void put(global int *out, int value) { out[get_global_id(0)] = value; }
kernel void scramble(global const int *x, global int *out) {
    out[get_global_id(0)] = 3 * x[get_global_id(0)] % 1009 + 1;
}
"""


@pytest.fixture(scope="module")
def program(context):
    return build_quietly(context, SOURCE)


@pytest.fixture
def own(context):
    return cl.CommandQueue(context)


@pytest.fixture
def other(context):
    return cl.CommandQueue(context)


@pytest.fixture
def unseen(monkeypatch):
    """As on a driver whose probe fails."""
    for module in (interception, pool_module):
        monkeypatch.setattr(module, "is_intercepted", lambda context: False)
    monkeypatch.setattr(interception, "_contexts", WeakValues())
    interception.warn_once.cache_clear()


def hold_back(queue, seconds=0.05):
    gate = user_event(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    threading.Timer(seconds, gate.set_status, [cl.command_execution_status.COMPLETE]).start()


def fill(queue, buffer, value):
    return cl.enqueue_fill_buffer(queue, buffer, np.int32(value), 0, 4 * N)


def values(queue, buffer):
    found = np.empty(N, np.int32)
    cl.enqueue_copy(queue, found, buffer)
    return set(found.tolist())


def source_of(queue, value):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(queue.context, flags, hostbuf=np.full(N, value, np.int32))


def by_kernel(program, queue, buffer, value):
    cl.Kernel(program, "put")(queue, (N,), None, buffer, np.int32(value))


def by_clone(program, queue, buffer, value):
    if queue.device.platform._get_cl_version() < (2, 1) or "rusticl" in queue.device.platform.name:
        pytest.skip("this driver clones no arguments")
    kernel = cl.Kernel(program, "put")
    kernel.set_args(buffer, np.int32(value))
    cl.enqueue_nd_range_kernel(queue, kernel.clone(), (N,), None)


def by_rect(_, queue, buffer, value):
    where = {"src_origin": (0, 0), "dst_origin": (0, 0), "region": (64, N // 16)}
    cl.enqueue_copy(queue, buffer, source_of(queue, value), **where)


def by_import(_, queue, buffer, value):
    tensor = am.Tensor(N, np.int32, allocator=ClAllocator(queue))
    tensor.import_memory(buffer)
    fill(queue, tensor.buffer, value)


def by_c_code(_, queue, buffer, value):
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    assert not ctypes.CDLL(cl._cl.__file__).clEnqueueFillBuffer(
        pointer(queue.int_ptr), pointer(buffer.int_ptr), ctypes.byref(ctypes.c_int32(value)),
        size(4), size(0), size(4 * N), 0, None, None,
    )  # fmt: skip


WRITERS = {
    "fill": lambda _, queue, buffer, value: fill(queue, buffer, value),
    "copy": lambda _, queue, buffer, value: cl.enqueue_copy(queue, buffer, source_of(queue, value)),
    "part": lambda _, queue, buffer, value: fill(queue, buffer.get_sub_region(0, 4 * N), value),
    "kernel": by_kernel,
    "clone": by_clone,
    "rect": by_rect,
    "import": by_import,
    "C": by_c_code,
}


@pytest.mark.parametrize("late", ["the pool's queue", "another"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_late_write_never_reaches_a_block_s_next_owner(program, own, other, writer, late):
    pool = Pool(own)
    first, second = (other, own) if late == "another" else (own, other)
    by_kernel(program, own, source_of(own, 0), 0)  # the driver compiles now
    own.finish()
    hold_back(first)
    WRITERS[writer](program, first, pool(4 * N), 1)
    flush(first)
    buffer = pool(4 * N)
    WRITERS[writer](program, second, buffer, 2)
    second.finish()
    first.finish()
    assert values(second, buffer) == {2}


@pytest.mark.parametrize("queue_count", [4, 40])  # a region has slots for 16
@pytest.mark.parametrize("is_seen", [True, False])
def test_random_kernels_on_random_queues(context, program, own, queue_count, is_seen, request):
    if not is_seen:
        request.getfixturevalue("unseen")
    pool, scramble, rng = Pool(own), cl.Kernel(program, "scramble"), np.random.default_rng(0)
    queues = [own, *(cl.CommandQueue(context) for _ in range(queue_count - 1))]
    results = []
    for value in range(120):
        index = rng.integers(1, queue_count)
        if value % 3 == 0:  # the old queue is released with work pending
            queues[index] = cl.CommandQueue(context)
        queue = queues[index * rng.integers(2)]
        if value % 10 == 0:
            hold_back(queue, 0.01)
        buffer = pool(4 * N)
        fill(queue, buffer, value)
        for _ in range(rng.integers(1, 4)):
            x, buffer, value = buffer, pool(4 * N), 3 * value % 1009 + 1
            done = scramble(queue, (N,), None, x, buffer)
        flush(queue)
        results.append((done, buffer, value))
    for done, buffer, value in results:
        done.wait()
        assert values(own, buffer) == {value}
    pool.check()


def test_threads_with_queues_of_their_own(context, own):
    skip_where_threads_deadlock(own)
    pool, wrong = Pool(own), []

    def work(mark):
        for value in range(mark, mark + 100):
            if value % 5 == 0:
                queue = cl.CommandQueue(context)
            fill(queue, pool(4 * N), -1)
            fill(queue, buffer := pool(4 * N), value)
            wrong.extend(values(queue, buffer) - {value})

    threads = [threading.Thread(target=work, args=[100 * index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_pool_reuses_at_once_again_when_one_queue_is_left(own, other):
    pool = Pool(own)
    fill(other, pool(4 * N), 1)
    for _ in range(200):
        fill(other, pool(4 * N), 1).wait()
    assert eventually(lambda: not pool.stats().waiting_bytes)
    with blocked(other):
        fill(other, pool(4 * N), 1)
        assert pool.stats().waiting_bytes == 0


def test_other_buffers_commands_are_not_held_back(program, own, other):
    pool, manager = Pool(own), new_manager()
    group = am.MemoryGroup(manager)
    group.tensor(N, np.int32)
    manager.populate(ClAllocator(own))
    plain, kernel = source_of(own, 0), cl.Kernel(program, "put")
    with group, blocked(own):
        fill(own, pool(4 * N), 1)
        kernel.set_args(group.tensors[0].buffer, np.int32(1))
        done = kernel(other, (N,), None, plain, np.int32(2))
        flush(other)
        assert eventually(lambda: done.command_execution_status == 0)


@pytest.mark.parametrize("placement", ["host", "device"])
@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"part"}))
def test_a_planned_pool_orders_other_queues(program, own, other, writer, placement):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    group.tensor(N, np.int32)  # so that the others are sub-buffers
    group.end(early := group.tensor(N, np.int32))
    late = group.tensor(N, np.int32)
    manager.populate(ClAllocator(own, placement))
    for first, second in ((own, other), (other, own)):
        with group:
            hold_back(first)
            WRITERS[writer](program, first, early.buffer, 1)
            WRITERS[writer](program, second, late.buffer, 2)
            with late.mapped("r") as array:
                first.finish()
                assert set(array.tolist()) == {2}


@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_tensor_s_map_waits_for_other_queues_once(own, other, placement):
    tensor = am.Tensor(N, np.int32, allocator=ClAllocator(own, placement))
    tensor.allocate()
    hold_back(other)
    fill(other, tensor.buffer, 7)
    with tensor.mapped("r") as array:
        assert set(array.tolist()) == {7}
    with blocked(other), tensor.mapped("r") as array:
        assert array[0] == 7


def test_an_import_s_free_waits_for_other_queues(own, other):
    buffer, tensor = source_of(own, 0), am.Tensor(N, np.int32, allocator=ClAllocator(own))
    tensor.import_memory(buffer)
    hold_back(other)
    done = fill(other, tensor.buffer, 7)
    tensor.free()
    assert done.command_execution_status == 0


def test_the_map_of_an_imported_block_waits_for_its_last_owner(own, other):
    pool = Pool(own)
    hold_back(own)
    fill(own, pool(4 * N), 1)
    buffer, tensor = pool(4 * N), am.Tensor(N, np.int32, allocator=ClAllocator(other))
    tensor.import_memory(buffer)
    with tensor.mapped("w") as array:
        array[:] = 2
    own.finish()
    assert values(other, buffer) == {2}


class FromPool(ClAllocator):
    """All its regions are parts of one buffer."""

    def __init__(self, queue):
        super().__init__(queue)
        self.pool, self.buffers = Pool(queue), {}

    def allocate(self, size, alignment=0):
        buffer = self.pool(size)
        self.buffers[buffer.int_ptr] = buffer
        return buffer.int_ptr

    def free(self, handle):
        del self.buffers[handle]


def one_tensor(allocator, queue):
    manager = new_manager()
    group = am.MemoryGroup(manager, queue)
    tensor = group.tensor(N, np.int32)
    manager.populate(allocator)
    return group, tensor


@pytest.mark.parametrize("writer", ["its queue", "the other pool's", "a third"])
def test_planned_pools_that_share_a_buffer_order_other_queues(context, own, other, writer):
    allocator = FromPool(cl.CommandQueue(context))
    (first, _), (second, tensor) = one_tensor(allocator, other), one_tensor(allocator, own)
    queue = {"its queue": own, "the other pool's": other}.get(writer, cl.CommandQueue(context))
    for early, late in ((own, queue), (queue, own)):
        with second:
            hold_back(early)
            fill(early, tensor.buffer, 1)
        with first:
            pass
        with second:
            fill(late, tensor.buffer, 2)
            with tensor.mapped("r") as array:
                early.finish()
                assert set(array.tolist()) == {2}


def test_a_planned_pool_in_a_block_waits_for_its_last_owner(own, other):
    allocator = FromPool(other)
    hold_back(other, 0.2)
    fill(other, allocator.pool(4 * N), 1)
    group, tensor = one_tensor(allocator, own)
    with group:
        fill(own, tensor.buffer, 2)
        other.finish()
        assert values(own, tensor.buffer) == {2}


def test_commands_from_another_context_leave_a_pool_as_it_was(context, own):
    pool, stranger = Pool(own), cl.CommandQueue(strange := cl.Context(context.devices))
    for _ in range(40):
        with pytest.raises(cl.Error):
            fill(stranger, pool(4 * N), 1)
    fill(own, buffer := pool(4 * N), 2)
    assert values(own, buffer) == {2} and stranger.context == strange


def test_a_failed_event_does_not_stall_later_commands(own):
    fill(own, buffer := Pool(own)(4 * N), 1).wait()
    user_event(own.context).set_status(-1)
    with blocked(own):
        fill(own, buffer, 2)
    assert values(own, buffer) == {2}


def test_a_release_does_not_wait_for_the_transfer_of_a_kept_array(own):
    group, tensor = one_tensor(ClAllocator(own), own)
    with blocked(own):
        for value in (1, 2):
            with group:
                kept = tensor.cl_array
                kept.set(np.full(N, value, np.int32), async_=True)
    with group:
        assert values(own, tensor.buffer) == {2}


def test_a_dropped_pool_lets_its_queues_go(own, other):
    at_rest, pool = other.reference_count, Pool(own)
    fill(other, pool(4 * N), 1)
    other.finish()
    assert other.reference_count > at_rest
    del pool
    assert eventually(lambda: other.reference_count == at_rest)


# A failed command leaves a driver in a state of its own choosing, so each case has a process.
AFTER_A_FAILURE = """
import os, threading
import numpy as np, pyopencl as cl
import armalloc as am
from armalloc.opencl import ClAllocator, Pool
from tests.opencl.test_any_queue import N, fill, new_manager, source_of, values

context = cl.create_some_context(interactive=False)
queue, spare = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * N)
pool, manager = Pool(queue), new_manager()
group = am.MemoryGroup(manager)
group.end(early := group.tensor(N, np.int32))
late = group.tensor(N, np.int32)
manager.populate(ClAllocator(queue))
group.acquire()

slow, doomed = cl.UserEvent(context), cl.UserEvent(context)
write = cl.enqueue_fill_buffer(queue, {old}, np.int32(1), 0, 4 * N, wait_for=[slow])
cl.enqueue_fill_buffer(queue, spare, np.int32(0), 0, 4 * N, wait_for=[doomed])
before = {before}
doomed.set_status(-1)
threading.Timer(0.2, slow.set_status, [0]).start()
new = {new}
try:
    cl.enqueue_copy(queue, new, np.full(N, 2, np.int32))
    write.wait()
    print(values(queue, new), flush=True)
except cl.Error as error:  # some drivers fail every later command of the queue
    print(error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("old", "before", "new"),
    [
        ("pool(4 * N)", None, "pool(4 * N)"),
        ("pool(4 * N)", "pool(4 * N)", "before"),
        ("early.buffer", None, "late.buffer"),
    ],
)
def test_reuse_after_a_failed_command(context, old, before, new):
    user_event(context)
    said = run_python(AFTER_A_FAILURE.format(old=old, before=before, new=new), timeout=60)
    is_pocl = context.devices[0].platform.name == "Portable Computing Language"
    # Rusticl 26 passes on the user event's own status, and -1 is named DEVICE_NOT_FOUND.
    has_failed = "EXEC_STATUS_ERROR" in said or "DEVICE_NOT_FOUND" in said
    assert said == "{2}\n" or (has_failed and not is_pocl)


def test_without_interception_a_pool_says_once_how_to_get_its_speed_back(own, unseen, caplog):
    with caplog.at_level(logging.WARNING, "armalloc"):
        named = Pool(own, [own])
        assert not caplog.records
        careful, _ = Pool(own), Pool(own)
    assert len(caplog.records) == 1 and "queues=[queue]" in caplog.text
    for pool in (named, careful):
        for _ in range(10):
            fill(own, pool(4 * N), 1).wait()
    assert careful.stats().hits == careful.managed_bytes == 0 < named.stats().hits


def test_without_interception_a_forgotten_queue_is_still_waited_for(
    context, own, other, unseen, monkeypatch
):
    monkeypatch.setattr(interception, "MAX_NAMED_QUEUES", 1)
    tracker = interception.track(source_of(own, 0))
    tracker.add(other)
    hold_back(other)
    done = cl.enqueue_marker(other)
    tracker.add(own)
    assert tracker.queues() == [own]
    cl.enqueue_marker(own).wait()
    assert done.command_execution_status == 0


def test_the_probe_passes_here(context):
    assert interception.is_intercepted(context)


def test_the_prototypes_are_khronos_s():
    folder = Path(interception.__file__).with_name("intercept")
    compiler = ["cc", "-fsyntax-only", "-xc", "-DCL_TARGET_OPENCL_VERSION=300", f"-I{folder}", "-"]
    headers = "#include <CL/cl_icd.h>\n"
    if not folder.exists() or subprocess.run(compiler, input=headers, text=True).returncode:
        pytest.skip("needs the sources, a C compiler and OpenCL's headers")
    checks = r"""
        #include "dispatch_table.h"
        #define CHECK(index, since, result, name, parameters, ...) \
            _Static_assert(offsetof(cl_icd_dispatch, name) == index * sizeof(void *), #name); \
            _Static_assert(__builtin_types_compatible_p( \
                __typeof__(((cl_icd_dispatch *)0)->name), result(*) parameters), #name);
        INTERCEPTED(CHECK)
        ONLY_CALLED(CHECK)
        _Static_assert(sizeof(ImageDescription) == sizeof(cl_image_desc), "its size");
        _Static_assert(offsetof(ImageDescription, mem_object) == offsetof(cl_image_desc, buffer),
                       "its parent");
    """
    done = subprocess.run(compiler, input=headers + checks, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
