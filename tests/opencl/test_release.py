"""Memory goes back when no known queue can use it: never sooner, and at once if they are idle."""

import time

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import Counting, blocked, populated
from tests.support import eventually, run_python, user_event

cl = pytest.importorskip("pyopencl")
from armalloc.opencl import ClCustomAllocatorWrapper  # noqa: E402
from armalloc.opencl._driver import deferred_release  # noqa: E402


class Custom(am.ICustomAllocator):
    __init__, allocate, free = Counting.__init__, Counting.allocate, Counting.free


@pytest.fixture
def own(context):
    return cl.CommandQueue(context)


@pytest.fixture
def other(context):
    return cl.CommandQueue(context)


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not pass for a busy queue."""
    monkeypatch.setattr(deferred_release, "IDLE_SECONDS", 20)
    monkeypatch.setattr(deferred_release, "DESTRUCTION_SECONDS", 20)


def by_allocator(custom, own, other):
    return ClCustomAllocatorWrapper(custom, other).make_region(4096)


def by_map(custom, own, other):
    region = ClCustomAllocatorWrapper(custom, own).make_region(4096)
    region.map(other)
    region.unmap(other)
    return region


def by_group(custom, own, other):
    manager, group, _ = populated(ClCustomAllocatorWrapper(custom, own))
    with group.clone(other):
        return manager


def by_command(custom, own, other):
    region = ClCustomAllocatorWrapper(custom, own).make_region(4096)
    cl.enqueue_fill_buffer(other, region.buffer, b"1", 0, 64).wait()
    return region


@pytest.mark.parametrize("meet", [by_allocator, by_map, by_group, by_command])
def test_a_destroyed_buffer_s_memory_waits_for_each_known_queue(own, other, meet):
    """No command names the buffer, so every driver calls back early here, as Rusticl does."""
    custom = Custom()
    holder = meet(custom, own, other)
    with blocked(other):
        if meet is by_group:
            holder.clear()
        del holder
        time.sleep(0.05)
        assert len(custom.live) == 1
    assert eventually(lambda: not custom.live)


def test_free_and_clear_give_the_block_back_before_they_return(own, patient):
    custom = Custom()
    allocator = ClCustomAllocatorWrapper(custom, own)
    for _ in range(20):
        tensor = am.Tensor(1 << 16, np.uint8, allocator=allocator)
        tensor.allocate()
        cl.enqueue_fill_buffer(own, tensor.buffer, b"1", 0, 256)
        own.finish()
        tensor.free()
        assert not custom.live
        manager, group, tensor = populated(allocator, num_pools=2)
        with group:
            cl.enqueue_fill_buffer(own, tensor.buffer, b"1", 0, 256)
        own.finish()
        manager.clear()
        assert not custom.live


def test_a_busy_queue_is_waited_for_once_and_not_for_each_block(own):
    custom = Custom()
    manager = populated(ClCustomAllocatorWrapper(custom, own), num_pools=100)[0]
    with blocked(own):
        start = time.monotonic()
        manager.clear()
        assert time.monotonic() - start < 50 * deferred_release.IDLE_SECONDS
        assert len(custom.live) == 100
    assert eventually(lambda: not custom.live)


def test_a_region_may_be_dropped_under_a_running_kernel(context):
    run_python("""
        import pyopencl as cl
        from armalloc.opencl import ClAllocator

        context = cl.create_some_context(interactive=False)
        queue, spare = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 64)
        source = "kernel void fill(global int *a) { a[get_global_id(0)] = 1; }"
        fill = cl.Kernel(cl.Program(context, source).build(), "fill")
        for _ in range(4):
            region = ClAllocator(queue, "host").make_region(16 << 20)
            fill(queue, (4 << 20,), None, region.buffer)
            del region
            fill.set_arg(0, spare)  # Rusticl 22's kernels hold their arguments
            queue.finish()
    """)


# A failed command leaves a driver in a state of its own choosing, so each has a process.
TWO_GATES = """
import os, threading, time
import pyopencl as cl

context = cl.create_some_context(interactive=False)
unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
queue = cl.CommandQueue(context, properties=context.devices[0].queue_properties & unordered)
slow, doomed = cl.UserEvent(context), cl.UserEvent(context)
spare = cl.Buffer(context, cl.mem_flags.READ_WRITE, 64)
"""
MARKER_ALONE = """
write = cl.enqueue_marker(queue, wait_for=[slow])
cl.enqueue_fill_buffer(queue, spare, b"7", 0, 64, wait_for=[doomed])
marker = cl.enqueue_marker(queue)
queue.flush()
doomed.set_status(-1)
time.sleep(0.2)
print(marker.command_execution_status == 0 < write.command_execution_status, flush=True)
os._exit(0)
"""
FAILURE = """
import armalloc as am
from armalloc.opencl import ClCustomAllocatorWrapper, Pool
from armalloc.opencl._driver.fence import finish
from tests.opencl.test_release import Custom
from tests.support import eventually

pool = Pool(queue, [cl.CommandQueue(context)])
custom = Custom()
region, buffer = ClCustomAllocatorWrapper(custom, queue).make_region(4096), pool(4096)
write = cl.enqueue_fill_buffer(queue, buffer, b"7", 0, 4096, wait_for=[slow])
cl.enqueue_fill_buffer(queue, spare, b"7", 0, 64, wait_for=[doomed])
del region, buffer

def fail_and_later_let_the_write_run():
    time.sleep(0.1)
    doomed.set_status(-1)
    time.sleep(0.2)
    if write.command_execution_status > 0:
        print("kept", pool.stats().waiting_bytes, len(custom.live), flush=True)
    slow.set_status(cl.command_execution_status.COMPLETE)

threading.Thread(target=fail_and_later_let_the_write_run).start()
try:
    finish(queue)
except am.ArmallocError:
    pass
# After a failure, Rusticl's own finish may return while the write is submitted, but not before.
assert write.command_execution_status <= 2 * (queue.device.platform.name == "rusticl")
del write  # an event may hold its buffer
assert eventually(lambda: not custom.live and not pool.stats().waiting_bytes)
os._exit(0)
"""


def test_a_failed_marker_does_not_count_as_passed(context):
    user_event(context)
    if run_python(TWO_GATES + MARKER_ALONE) == "True\n":
        pytest.skip("after a failure, this driver calls a marker complete too early, by itself")
    assert run_python(TWO_GATES + FAILURE, timeout=60) == "kept 4096 1\n"


# No thread starts in a dying interpreter. Before Python 3.12, the attempt waits for ever.
AT_EXIT = """
import contextlib
import pyopencl as cl
from armalloc import ArmallocError
from armalloc.opencl._driver.deferred_release import DeferredRelease
from armalloc.opencl._driver.fence import Fence, finish

class Last:
    def __del__(self):
        at_exit()
        print("ended")

last = Last()
context = cl.create_some_context(interactive=False)
queue, spare = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 64)
"""
WAIT_AFTER_FAILURE = """
doomed = cl.UserEvent(context)
cl.enqueue_fill_buffer(queue, spare, b"7", 0, 64, wait_for=[doomed])
fence = Fence([queue])
doomed.set_status(-1)

def at_exit():
    fence.wait(60)
    with contextlib.suppress(ArmallocError):
        finish(queue)
"""
FIRST_RELEASE = """
def at_exit():
    DeferredRelease(spare, None)
"""


@pytest.mark.parametrize("program", [WAIT_AFTER_FAILURE, FIRST_RELEASE], ids=["wait", "release"])
def test_a_finalizer_at_exit_needs_no_new_thread(context, program):
    user_event(context)
    assert run_python(AT_EXIT + program, timeout=30) == "ended\n"


@pytest.mark.parametrize("placement", ["host", "device"])
def test_exit_with_a_map_whose_lock_a_daemon_thread_holds(context, placement):
    code = f"""
        import gc, threading, time, pyopencl as cl, armalloc as am
        from armalloc.opencl._memory.maps import Maps
        from armalloc.opencl._memory.staging import Staging
        context = cl.create_some_context(interactive=False)
        allocator = am.opencl.ClAllocator(cl.CommandQueue(context), "{placement}")
        tensor = am.Tensor(4096, "u1", allocator=allocator)
        tensor.allocate()
        kept = tensor.mapped()
        kept.__enter__()
        for maps in [each for each in gc.get_objects() if type(each) in (Maps, Staging)]:
            threading.Thread(target=maps._lock.acquire, daemon=True).start()
        time.sleep(0.05)
        print("ended")
    """
    assert run_python(code, timeout=30) == "ended\n"
