import gc
import random
import warnings
from contextlib import nullcontext, suppress

import numpy as np
import pytest

import armalloc as am
from tests.dropin.blocks import KIB, MIB, DeviceBlocks, assert_disjoint
from tests.support import eventually, run_python

cl = pytest.importorskip("pyopencl")
import pyopencl.array as cl_array  # noqa: E402
from pyopencl.tools import ImmediateAllocator, MemoryPool  # noqa: E402

from armalloc.opencl import ClAllocator, Pool  # noqa: E402
from armalloc.opencl._driver import sub_buffers  # noqa: E402
from armalloc.opencl._dropin import core  # noqa: E402

QUICK_ONLY = pytest.mark.parametrize("route", ["quick"], indirect=True)


@pytest.fixture(scope="module")
def blocks(queue):
    return DeviceBlocks(queue)


def test_array_expressions(queue, pool):
    host = np.arange(50_000, dtype=np.float32)
    x = cl_array.to_device(queue, host, allocator=pool)
    for _ in range(3):
        with pool.planned():
            y = (x + x) + (x + x)
    assert np.array_equal(y.get(), 4 * host)
    assert isinstance(y.data, cl.Buffer) and y.data.size == host.nbytes
    assert pool.active_bytes == 2 * host.nbytes and pool.stats().replayed > 0


def test_it_answers_as_memory_pool_does(queue, pool):
    theirs = MemoryPool(ImmediateAllocator(queue))
    assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(pool))
    assert {name for name in dir(theirs(1)) if name[0] != "_"} <= set(dir(pool(1)))

    def story(pool):
        def state():
            return pool.active_blocks, pool.active_bytes, pool.held_blocks, pool.managed_bytes > 0

        pool.free_held()
        buffer = pool.allocate(MIB)
        yield state()
        buffer.release()
        yield state()
        pool.free_held()
        yield state()
        buffer = pool(0)
        yield buffer.size, pool.active_blocks, pool.active_bytes
        pool.stop_holding()
        del buffer
        pool(size=np.int64(MIB))
        yield state()

    assert list(story(pool)) == list(story(theirs))


@pytest.mark.parametrize("size", [0, 1, 1000, 64 * KIB + 1, 10**6, 10**12])
def test_size_classes(pool, queue, size):
    rounded = pool.alloc_size(pool.bin_number(size))
    assert size <= rounded <= max(size * 1.02, size + ClAllocator(queue).alignment)
    assert pool.bin_number(rounded) == pool.bin_number(size)


@pytest.mark.parametrize("size", [-1, 1.5, None, 2**70])
def test_a_bad_size_is_refused(pool, size):
    with pytest.raises(am.TraceError, match="size"):
        pool(size)


def test_bad_queues_are_refused(queue):
    elsewhere = cl.Context([queue.device])
    foreign = cl.CommandQueue(elsewhere)
    with pytest.raises(am.TraceError, match="one context and device"):
        Pool(queue, [foreign])
    with pytest.raises(am.TraceError, match="CommandQueue"):
        Pool(ImmediateAllocator(queue))
    with pytest.raises(am.TraceError, match="list of command queues"):
        Pool(queue, queue)


def test_a_context_of_several_devices_serves_one_of_them(queue):
    devices = queue.device.platform.get_devices()
    if queue.device.partition_max_sub_devices > 1:  # else Rusticl 22 crashes rather than refuse
        with suppress(cl.Error):
            devices = queue.device.create_sub_devices([cl.device_partition_property.EQUALLY, 1])
    if len(devices) < 2:
        pytest.skip("needs two devices")
    context = cl.Context(devices[:2])
    first, second = (cl.CommandQueue(context, device) for device in devices[:2])
    with pytest.raises(am.TraceError, match="a pool for each"):
        Pool(first, [second])
    blocks = DeviceBlocks(second)
    buffer = blocks.make_pool()(1000)
    blocks.mark(buffer, 3)
    assert blocks.marks(buffer) == {3}


def test_it_keeps_working_after_its_queue_s_with_block(context):
    with cl.CommandQueue(context) as first, cl.CommandQueue(context) as second:
        pool = Pool(first, [second])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pool(MIB).size == pool(MIB).size == MIB


@pytest.mark.parametrize("release", [False, True])
def test_the_steady_path_makes_no_driver_buffer(pool, release):
    handles = set()
    for _ in range(100):
        buffer = None if release else pool(1000)
        if release:
            buffer = pool(1000)
        handles.add(buffer.int_ptr)
        if release:
            buffer.release()
    assert len(handles) <= 2 and pool.stats().driver_calls <= 3


def test_a_stale_reference_cannot_release_the_next_holder(blocks, pool):
    stale = [pool(MIB)]
    for _ in range(4):
        stale[-1].release()
        stale.append(pool(MIB))
    fresh = stale.pop()
    for buffer in stale:
        assert buffer is not fresh
        with pytest.raises(am.StateError, match="already released"):
            buffer.release()
        with pytest.raises(am.StateError, match="released"):
            buffer.get_sub_region(0, 8)
    del stale, buffer
    blocks.mark(fresh, 5)
    assert (blocks.marks(fresh), pool.active_bytes, pool.managed_bytes) == ({5}, MIB, MIB)


@pytest.mark.parametrize("trimmed", [False, True])
@QUICK_ONLY
def test_a_released_buffer_cannot_touch_memory(blocks, queue, pool, trimmed):
    kernel = cl.Program(queue.context, "kernel void f(global int *x) { *x = 9; }").build().f
    array = cl_array.zeros(queue, 1000, np.int32, allocator=pool)
    stale = array.data
    stale.release()
    if trimmed:
        pool.trim()
    fresh = pool(4000)
    blocks.mark(fresh, 5)
    for use in [
        lambda: kernel(queue, (1,), None, stale),
        lambda: cl.enqueue_fill_buffer(queue, stale, b"7", 0, 4),
        lambda: cl.enqueue_map_buffer(queue, stale, cl.map_flags.WRITE, 0, 4, np.uint8),
        lambda: array.fill(3),
        array.get,
    ]:
        with pytest.raises((TypeError, cl.LogicError)):
            use()
    for use in [lambda: cl.enqueue_copy(queue, fresh, stale), lambda: stale.int_ptr]:
        with pytest.raises(am.StateError, match="was released"):
            use()
    assert blocks.marks(fresh) == {5}


@QUICK_ONLY
def test_a_released_buffer_keeps_its_size_and_its_place_in_a_set(pool):
    buffers = [pool(KIB) for _ in range(3)]
    known = set(buffers)
    for buffer in buffers:
        buffer.release()
        known.remove(buffer)
        assert buffer.size == KIB
    for make in (type(buffer), lambda: type(buffer).__new__(type(buffer))):
        with pytest.raises(TypeError):
            make()


def test_a_released_buffer_keeps_no_region(pool):
    buffer = pool(MIB)
    parent = buffer.associated_memobject
    buffer.release()
    pool.trim()
    assert eventually(lambda: parent.reference_count == 1)  # PoCL 7 lets go on its own thread


def test_a_buffer_released_behind_the_pool_s_back_is_not_reused(blocks, pool):
    cl.Buffer.release(pool(MIB))
    buffer = pool(MIB)
    handle = cl.Buffer.from_int_ptr(buffer.int_ptr)
    span = blocks.span(buffer)
    del buffer
    assert blocks.span(pool(MIB)) != span
    del handle


@pytest.mark.parametrize("release", [False, True])
def test_attributes_do_not_pass_to_the_next_holder(pool, release):
    for _ in range(5):
        buffer = pool(100)
        assert vars(buffer) == {}
        buffer.partner = pool(200)
        if release:
            buffer.release()
        del buffer
        assert pool.active_blocks == 0


def test_buffers_in_garbage_cycles_come_back(blocks, pool):
    for _ in range(3):
        ring = [pool(KIB) for _ in range(10)]
        for buffer in ring:
            buffer.ring = ring
        del ring, buffer
        gc.collect()
        assert pool.active_blocks == 0


def test_a_part_is_the_same_memory(blocks, queue, pool):
    step = ClAllocator(queue).alignment
    _, buffer = pool(step), pool(4 * step)
    for value, part in enumerate([buffer.get_sub_region(3 * step, step), buffer[-step:]]):
        blocks.mark(part, value + 1)
        end = bytearray(step)
        cl.enqueue_copy(queue, end, buffer, src_offset=3 * step)
        assert end[0] == end[-1] == value + 1
    for bad in (slice(5 * step, None), slice(0, step, 2), 0):
        with pytest.raises(am.TraceError):
            buffer[bad]
    with pytest.raises(am.TraceError, match="not within"):
        buffer.get_sub_region(step, 4 * step)


@pytest.mark.parametrize("planned", [False, True])
def test_large_blocks_start_at_different_places_within_a_page(pool, planned):
    for _ in range(2):
        with pool.planned() if planned else nullcontext():
            places = {buffer.offset % (4 * KIB) for buffer in [pool(MIB) for _ in range(4)]}
    assert len(places) == 4


def test_kept_sub_buffers_are_bounded(pool, monkeypatch):
    monkeypatch.setattr(core, "MAX_CACHED", 20)
    kept = pool(8)
    parent = kept.associated_memobject
    before = parent.reference_count
    if (pool(9), parent.reference_count)[1] == before:
        pytest.skip("this driver does not count a parent's sub-buffers")
    for size in range(10, 500):
        kept[: size % 8 + 1]
        pool(size)
    assert eventually(lambda: parent.reference_count - before <= 20 + 10)


def test_a_device_failure_trims_retries_and_then_raises(queue, monkeypatch):
    make_region, failures = ClAllocator.make_region, []

    def unreliable(allocator, size):
        if failures:
            raise failures.pop()
        return make_region(allocator, size)

    monkeypatch.setattr(ClAllocator, "make_region", unreliable)
    pool = Pool(queue)
    pool(40 * MIB)
    failures.append(am.OutOfMemoryError())
    kept = pool(KIB)
    assert pool.managed_bytes < MIB
    failures += [am.OutOfMemoryError()] * 20
    with pytest.raises(am.OutOfMemoryError, match="1,048,576 bytes: 1,024 are live"):
        pool(MIB)
    failures[:] = [KeyboardInterrupt()]
    with pytest.raises(KeyboardInterrupt):
        pool(MIB)
    assert pool(MIB).size == MIB
    assert pool.active_bytes == kept.size


def test_a_block_larger_than_any_buffer_is_refused(queue, pool):
    with pytest.raises(am.OutOfMemoryError, match="split the array"):
        pool(queue.device.max_mem_alloc_size + 1)


def test_a_plan_larger_than_any_buffer_takes_several_regions(blocks, monkeypatch):
    monkeypatch.setattr(ClAllocator, "max_region_size", 2 * MIB)
    pool = blocks.make_pool()
    for _ in range(3):
        with pool.planned():
            buffers = [pool(MIB + number) for number in range(5)]
            for number, buffer in enumerate(buffers):
                blocks.mark(buffer, number)
            assert [blocks.marks(buffer) for buffer in buffers] == [{n} for n in range(5)]
            del buffers, buffer
    assert (pool.stats().replayed, pool.stats().regions) == (10, 5)


EXIT = """
import pyopencl as cl
from armalloc.opencl import Pool

context = cl.create_some_context(interactive=False)
queue, other = cl.CommandQueue(context), cl.CommandQueue(context)
kept = []
for pool in Pool(queue), Pool(queue, [other], debug=True):
    buffers = [pool(20 << 20) for _ in range(4)]
    kept += [pool, buffers, kept, cl.enqueue_map_buffer(queue, buffers.pop(), 1, 0, 8, "u1")]
    for buffer in buffers:
        cl.enqueue_fill_buffer(queue, buffer, b"1234", 0, buffer.size)
    buffers.pop().release()
del pool
"""


@QUICK_ONLY
def test_exit_with_live_buffers_and_running_commands(context):
    run_python(EXIT)


def test_exit_with_a_block_of_two_queues_that_outlives_the_modules(context):
    run_python("""
        import sys
        import pyopencl as cl
        from armalloc.opencl import Pool

        context = cl.create_some_context(interactive=False)
        queues = cl.CommandQueue(context), cl.CommandQueue(context)
        sys.block = Pool(queues[0])(1024)
        for queue in queues:
            cl.enqueue_copy(queue, sys.block, bytes(1024))
    """)


@pytest.mark.parametrize("planned", [False, True])
@QUICK_ONLY
def test_regions_are_retired_before_their_sub_buffers_pile_up(queue, monkeypatch, planned):
    """As on NVIDIA's driver, where a sub-buffer can go only with its region."""
    monkeypatch.setattr(sub_buffers, "tracks_overlaps", lambda context: True)
    blocks, rng = DeviceBlocks(queue), random.Random(0)
    pool, live, longest = Pool(queue), {}, 0
    live["lasting"] = pool(1)  # so that one region never comes empty
    for turn in range(60):
        with pool.planned() if planned else nullcontext():
            for _ in range(50):
                name = rng.randrange(12)
                if name in live:
                    assert blocks.marks(live.pop(name)) == {name}
                live[name] = pool(rng.randrange(1, 40_000 if turn % 2 else 4000))
                blocks.mark(live[name], name)
        assert_disjoint(map(blocks.span, live.values()))
        assert pool.stats().managed_bytes < 4 << 20  # which also checks the heap
        factories = [c for c in sub_buffers._shared.values() if c.parent.size < 4 << 20]
        longest = max(longest, *(factory.chain_length for factory in factories))
    assert 128 < longest < 200
    live.clear()
    queue.finish()
    pool.trim()
    assert pool.managed_bytes == 0
