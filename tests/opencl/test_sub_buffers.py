"""NVIDIA's rules: sub-buffers are made apart from commands, and are destroyed youngest first."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import blocked
from tests.support import eventually, skip_where_threads_deadlock

cl = pytest.importorskip("pyopencl")
from armalloc.memory._host_bytes import Lease  # noqa: E402
from armalloc.opencl import ClAllocator  # noqa: E402
from armalloc.opencl._driver import deferred_release, quirks, sub_buffers, tracking  # noqa: E402
from armalloc.opencl._driver.deferred_release import DeferredRelease  # noqa: E402

QUEUED = cl.command_execution_status.QUEUED


@pytest.fixture(autouse=True)
def as_on_nvidia(monkeypatch):
    monkeypatch.setattr(sub_buffers, "tracks_overlaps", lambda context: True)


@pytest.fixture
def own(context):
    return cl.CommandQueue(context)


def watched_import(queue, memory, size, destroyed):
    tensor = am.Tensor(size, np.uint8, allocator=ClAllocator(queue))
    tensor.import_memory(memory)
    DeferredRelease(tensor.buffer, Lease(destroyed.append, size))
    return tensor


@pytest.mark.parametrize("earlier", [[1], [1, 2]])
def test_a_later_import_goes_before_those_that_still_wait(context, own, earlier):
    whole, destroyed = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096), []
    with blocked(own):
        tensors = [watched_import(own, whole, size, destroyed) for size in earlier]
        del tensors
        last = watched_import(own, whole, 3, destroyed)
    own.finish()
    time.sleep(0.05)
    assert destroyed == []
    del last
    assert eventually(lambda: len(destroyed) == len(earlier) + 1)


@pytest.mark.parametrize("moment", ["call", "return"])
def test_an_import_may_come_while_the_last_one_goes(context, own, moment):
    whole, destroyed, later = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096), [], []

    def as_another_thread(frame, event, _):
        in_finalizer = frame.f_code.co_name == "__del__" and frame.f_globals is vars(sub_buffers)
        if event == moment and in_finalizer and not later:
            later.append(watched_import(own, whole, 2, destroyed))

    with blocked(own):
        earlier = watched_import(own, whole, 1, destroyed)
        sys.setprofile(as_another_thread)
        try:
            del earlier
        finally:
            sys.setprofile(None)
    own.finish()
    assert later
    later.append(watched_import(own, whole, 3, destroyed))
    with blocked(own):
        later.clear()
        time.sleep(0.05)
        assert destroyed == []
    assert eventually(lambda: len(destroyed) == 3)


def test_a_new_chain_waits_until_the_last_is_destroyed(context, own, monkeypatch):
    whole, destroyed = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096), []
    tensors = [watched_import(own, whole, size, destroyed) for size in (1, 2)]
    handles = [cl.Buffer.from_int_ptr(tensors[1].buffer.int_ptr)]  # as in a wrapper that is dying
    del tensors
    monkeypatch.setattr(deferred_release, "DESTRUCTION_SECONDS", 20)
    threading.Timer(0.2, handles.clear).start()
    later = watched_import(own, whole, 3, destroyed)
    assert not handles
    assert eventually(lambda: sorted(destroyed) == [1, 2])
    del later


def test_a_new_chain_does_not_wait_for_the_caller_s_sub_buffers(context, own, monkeypatch):
    whole, destroyed = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8192), []
    parts = [whole.get_sub_region(origin, 2048) for origin in (0, 4096)]
    monkeypatch.setattr(deferred_release, "DESTRUCTION_SECONDS", 20)
    start = time.monotonic()
    for _ in range(2):
        tensors = [watched_import(own, part, 100, destroyed) for part in parts]
        del tensors
    assert time.monotonic() - start < 10


def test_the_parts_of_a_region_go_only_with_it(own):
    region, destroyed = ClAllocator(own, "device").make_region(4096), []
    watched_import(own, region.buffer, 1, destroyed)
    time.sleep(0.05)
    assert destroyed == []
    del region
    assert eventually(lambda: destroyed == [1])


def test_the_caller_s_sub_buffers_keep_no_more_windows_with_each_import(context, own):
    whole, destroyed = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8192), []
    parts = [whole.get_sub_region(origin, 2048) for origin in (0, 4096)]
    for _ in range(10):
        tensors = [watched_import(own, part, 100, destroyed) for part in parts]
        del tensors
        assert eventually(lambda: not sub_buffers._chains.get(whole.int_ptr))
    assert eventually(lambda: len(destroyed) >= 19, 5)
    for index, part in enumerate(parts):
        DeferredRelease(part, Lease(destroyed.append, index))
    tensors = [watched_import(own, part, 50, destroyed) for part in parts]
    del parts, part, tensors
    assert eventually(lambda: len(destroyed) == 24)
    assert destroyed[19:21] == [50, 50]


def test_a_caller_s_sub_buffer_outlives_the_window_within_it(own):
    region, destroyed = ClAllocator(own, "device").make_region(4096), []
    part = region.buffer.get_sub_region(0, 2048)
    DeferredRelease(part, Lease(destroyed.append, "the caller's"))
    tensor = watched_import(own, part, 100, destroyed)
    window = cl.Buffer.from_int_ptr(tensor.buffer.int_ptr)
    del tensor, part, region
    time.sleep(0.05)
    assert destroyed == []
    del window
    assert eventually(lambda: len(destroyed) == 2)


@pytest.fixture
def region(context, monkeypatch):
    monkeypatch.setattr(quirks, "tracks_overlaps", lambda context: True)
    assert tracking.patch_driver(context)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1 << 20)
    tracker = tracking.Tracker(buffer, tracking.quirks_of(context), context)
    yield sub_buffers.SubBufferFactory.of(buffer, [])
    for queue in tracker.queues():
        queue.finish()


def test_a_new_sub_buffer_waits_for_earlier_commands_but_not_for_ever(region, own):
    first = region.create(0, 4096)
    with blocked(own):
        cl.enqueue_fill_buffer(own, first, b"1", 0, 4096)
        is_held_back = cl.enqueue_marker(own).command_execution_status == QUEUED
        start = time.monotonic()
        second = region.create(0, 8)
        assert time.monotonic() - start > 0.04 or not is_held_back
    cl.enqueue_copy(own, found := bytearray(8), second)
    assert found == b"1" * 8


def test_threads_make_sub_buffers_while_others_use_theirs(region, own):
    skip_where_threads_deadlock(own)
    whole, share = region.create(0, 1 << 20), 1 << 17
    cl.enqueue_fill_buffer(own, whole, b"\0", 0, whole.size)

    def work(thread):
        rng = random.Random(thread)
        for value in range(30):
            part = region.create(thread * share + rng.randrange(16) * 4096, rng.randrange(1, 60000))
            cl.enqueue_copy(own, part, bytes([value]))
            cl.enqueue_copy(own, found := bytearray(1), part)
            assert found[0] == value

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
