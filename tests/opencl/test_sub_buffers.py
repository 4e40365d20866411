"""NVIDIA's rule, on any driver: sub-buffers that overlap must be destroyed youngest first."""

import time

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import blocked
from tests.support import eventually

cl = pytest.importorskip("pyopencl")
from armalloc.memory._host_bytes import Lease  # noqa: E402
from armalloc.opencl import ClAllocator  # noqa: E402
from armalloc.opencl._driver import sub_buffers  # noqa: E402
from armalloc.opencl._driver.deferred_release import DeferredRelease  # noqa: E402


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


def test_the_parts_of_a_region_go_only_with_it(own):
    region, destroyed = ClAllocator(own, "device").make_region(4096), []
    watched_import(own, region.buffer, 1, destroyed)
    time.sleep(0.05)
    assert destroyed == []
    del region
    assert eventually(lambda: destroyed == [1])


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
