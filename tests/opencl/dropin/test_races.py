"""Each race is made certain by a user event, and is also run without its guard, where it bites."""

import gc
import signal
import threading
import time

import numpy as np
import pytest

import armalloc as am
from tests.dropin.blocks import MIB, DeviceBlocks, assert_disjoint
from tests.support import eventually, user_event

cl = pytest.importorskip("pyopencl")
from pyopencl.array import Array  # noqa: E402
from pyopencl.tools import ImmediateAllocator, MemoryPool  # noqa: E402

from armalloc.opencl import Pool  # noqa: E402
from armalloc.opencl._driver.fence import flush  # noqa: E402
from armalloc.opencl._dropin import core  # noqa: E402

COMPLETE = cl.command_execution_status.COMPLETE
OLD, NEW = 1, 2


class Gate:
    """Holds commands back until it is opened."""

    def __init__(self, context):
        self.event, self.is_open = user_event(context), False

    def write(self, queue, buffer):
        event = fill(queue, buffer, OLD, [self.event])
        flush(queue)
        return event

    def open(self):
        if not self.is_open:
            self.is_open = True
            self.event.set_status(COMPLETE)


@pytest.fixture
def gate(context):
    if context.devices[0].platform.name == "Oclgrind":
        pytest.skip("a flush on Oclgrind waits for user events")
    gate = Gate(context)
    yield gate
    gate.open()


@pytest.fixture
def other(context):
    return cl.CommandQueue(context)


@pytest.fixture
def unordered(context):
    try:
        properties = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        return cl.CommandQueue(context, properties=properties)
    except cl.Error:
        pytest.skip("the device has no out-of-order queue")


def fill(queue, buffer, value, wait_for=None):
    return cl.enqueue_fill_buffer(queue, buffer, np.uint8(value), 0, MIB, wait_for=wait_for)


def ends_soon(queue, event):
    flush(queue)
    deadline = time.monotonic() + 2
    while event.command_execution_status != COMPLETE and time.monotonic() < deadline:
        time.sleep(0.001)
    return event.command_execution_status == COMPLETE


def settle(pool):
    """A driver may let go of a buffer a moment after its last command has ended."""
    assert eventually(lambda: not pool.stats().waiting_bytes)


def late_write_lands(pool, gate, late_queue, queue):
    """Free a buffer under a held-back write, fill the next one, and see whose data it ends with."""
    late = gate.write(late_queue, pool(MIB))
    buffer = pool(MIB)
    if not ends_soon(queue, fill(queue, buffer, NEW)):
        pytest.skip("this driver runs these commands in order anyway")
    gate.open()
    late.wait()
    return DeviceBlocks(queue).marks(buffer) != {NEW}


@pytest.mark.parametrize("declared", [True, False])
def test_a_write_on_another_queue(queue, other, gate, declared):
    pool = Pool(queue, [queue, other] if declared else [])
    assert not late_write_lands(pool, gate, other, queue)


def test_without_that_guard_the_write_lands(queue, other, gate):
    assert late_write_lands(MemoryPool(ImmediateAllocator(queue)), gate, other, queue)


def test_a_write_on_the_pool_s_own_queue_with_a_reader_on_another(queue, other, gate):
    assert not late_write_lands(Pool(other, [queue]), gate, other, queue)


@pytest.mark.parametrize("declared", [True, False])
def test_a_write_on_an_out_of_order_queue(queue, unordered, gate, declared):
    pool = Pool(unordered if declared else queue)
    assert not late_write_lands(pool, gate, unordered, unordered)


@pytest.mark.parametrize("declared", [True, False])
def test_a_write_on_another_queue_in_a_replayed_pass(queue, other, gate, declared):
    pool = Pool(queue, [other] if declared else [])
    for _ in range(2):
        with pool.planned():
            pool(MIB).release()
            pool(MIB).release()
    assert pool.stats().replayed == 2
    with pool.planned():
        assert not late_write_lands(pool, gate, other, queue)


def test_one_in_order_queue_reuses_at_once(other, gate):
    pool, blocks = Pool(other), DeviceBlocks(other)
    gate.write(other, pool(MIB))
    buffer = pool(MIB)
    fill(other, buffer, NEW)
    assert (pool.managed_bytes, pool.stats().waiting_bytes) == (MIB, 0)
    gate.open()
    assert blocks.marks(buffer) == {NEW}


def test_a_block_is_reused_once_the_queues_have_passed(queue, other, gate):
    pool = Pool(queue, [other])
    gate.write(other, pool(MIB))
    assert (pool.trim(), pool.stats().waiting_bytes, pool.active_bytes) == (0, MIB, 0)
    gate.open()
    other.finish()
    queue.finish()
    settle(pool)
    assert pool(MIB).size == pool.managed_bytes == MIB


def test_a_host_that_runs_ahead_does_not_grow_the_pool(queue, other, monkeypatch):
    monkeypatch.setattr(core, "SHORT_WAIT_SECONDS", 60)
    pool = Pool(queue, [other])
    for _ in range(200):
        fill(other, pool(MIB), OLD)
    assert pool.stats().peak_managed_bytes <= 2 * MIB


def test_at_the_limit_it_waits_for_the_queues(queue, other, gate):
    pool = Pool(queue, [other], limit=MIB)
    gate.write(other, pool(MIB))
    late = cl.enqueue_marker(other)  # the write's own event may hold its buffer
    threading.Timer(0.3, gate.open).start()
    assert pool(MIB).size == MIB
    assert late.command_execution_status == COMPLETE


def test_the_wait_at_the_limit_ends(queue, other, gate, monkeypatch):
    monkeypatch.setattr(core, "LONG_WAIT_SECONDS", 0.05)
    pool = Pool(queue, [other], limit=MIB)
    gate.write(other, pool(MIB))
    with pytest.raises(am.OutOfMemoryError, match="1,048,576 wait for a queue"):
        pool(MIB)


@pytest.mark.parametrize("patience", [60, 0], ids=["first wait", "last wait"])
def test_ctrl_c_ends_a_wait_and_loses_nothing(queue, other, gate, patience, monkeypatch):
    monkeypatch.setattr(core, "SHORT_WAIT_SECONDS", patience)
    gc.collect()  # a finalizer would swallow the interrupt
    monkeypatch.setattr(gc, "collect", lambda: 0)  # so would a callback of the pool's collection
    pool = Pool(queue, [other], limit=MIB)
    gate.write(other, pool(MIB))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        pool(MIB)
    gate.open()
    assert pool(MIB).size == MIB


def mapped(queue, buffer, **options):
    return cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, MIB, np.uint8, **options)[0]


HOLDERS = {
    "map": mapped,
    "map_to_host": lambda queue, buffer: Array(queue, MIB, "u1", data=buffer).map_to_host(),
    "handle": lambda queue, buffer: cl.Buffer.from_int_ptr(buffer.int_ptr),
    "part": lambda queue, buffer: buffer.get_sub_region(0, MIB),
    "map of a part": lambda queue, buffer: mapped(queue, buffer[:]),
}


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_what_outlives_a_buffer_keeps_its_block(queue, holder, release):
    pool, blocks = Pool(queue), DeviceBlocks(queue)
    buffer = pool(MIB)
    fill(queue, buffer, OLD)
    span, held = blocks.span(buffer), HOLDERS[holder](queue, buffer)
    if release:
        buffer.release()
    del buffer
    assert pool.trim() == 0
    following = pool(MIB)
    fill(queue, following, NEW).wait()
    assert_disjoint([span, blocks.span(following)])
    assert (set(held[::4096]) if isinstance(held, np.ndarray) else blocks.marks(held)) == {OLD}
    del held
    queue.finish()
    settle(pool)
    assert blocks.span(pool(MIB)) == span


def test_a_map_that_is_still_queued_keeps_its_block(other, gate):
    pool, blocks = Pool(other), DeviceBlocks(other)
    buffer = pool(MIB)
    gate.write(other, buffer)
    view = mapped(other, buffer, is_blocking=False)
    span = blocks.span(buffer)
    del buffer
    assert blocks.span(pool(MIB)) != span
    gate.open()
    cl.enqueue_marker(other).wait()  # Rusticl 22's finish does not wait after a flush
    assert view[0] == OLD


def test_without_that_guard_a_handle_sees_the_next_holder_s_data(queue):
    pool = MemoryPool(ImmediateAllocator(queue))
    buffer = pool(MIB)
    fill(queue, buffer, OLD)
    held = HOLDERS["handle"](queue, buffer)
    del buffer
    fill(queue, pool(MIB), NEW)
    assert NEW in DeviceBlocks(queue).marks(held)


def test_a_mapped_block_keeps_its_planned_place_vacant(queue):
    pool, blocks = Pool(queue), DeviceBlocks(queue)
    views, spans = [], []
    for _ in range(4):
        with pool.planned():
            buffer = pool(MIB)
            spans.append(blocks.span(buffer))
            views.append(mapped(queue, buffer))
            del buffer
    assert_disjoint(spans)
    assert pool.stats().replayed == 1


def test_a_pool_may_end_under_a_pending_write(other, gate):
    late = gate.write(other, Pool(other)(64 * MIB))
    gate.open()
    assert ends_soon(other, late)
