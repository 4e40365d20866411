"""What one group or holder does leaves no mark on another."""

import weakref

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import new_manager

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
CHANGES = {
    "shape": lambda array: setattr(array, "shape", (2, 8)),
    "dtype": lambda array: setattr(array, "dtype", np.dtype(np.int32)),
    "strides": lambda array: setattr(array, "strides", (4, 16)),
}
HOST_CHANGES = CHANGES | {"read-only": lambda array: array.setflags(write=False)}
CL_CHANGES = CHANGES | {"queue": lambda array: setattr(array, "queue", None)}


def square(allocator):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    tensor = group.tensor((4, 4), np.float32)
    manager.populate(allocator)
    return group, tensor


@pytest.mark.parametrize("change", HOST_CHANGES)
def test_the_next_holder_maps_an_unchanged_array(allocator, change):
    group, tensor = square(allocator)
    with group, tensor.mapped() as array:
        HOST_CHANGES[change](array)
    with group, tensor.mapped() as array:
        assert (array.shape, array.dtype, array.strides) == ((4, 4), np.float32, (16, 4))
        assert array.flags.writeable


def test_a_holder_keeps_its_own_change_and_an_untouched_array_is_kept():
    group, tensor = square(am.HostAllocator())
    with group:
        tensor.array.shape = (16,)
        assert tensor.array.shape == (16,)
    with group:
        fresh = weakref.ref(tensor.array)
    with group:
        assert tensor.array is fresh() and fresh().shape == (4, 4)


@pytest.mark.parametrize("change", CL_CHANGES)
def test_the_next_holder_gets_an_unchanged_cl_array(queue, change):
    from armalloc.opencl import ClAllocator

    group, tensor = square(ClAllocator(queue))
    with group:
        CL_CHANGES[change](tensor.cl_array)
    with group:
        array = weakref.ref(tensor.cl_array)
        assert (array().shape, array().dtype, array().strides) == ((4, 4), np.float32, (16, 4))
    with group:
        assert tensor.cl_array is array() and array().queue == queue


@pytest.mark.parametrize("kept", ["nothing", "clone", "tensor"])
def test_a_group_counts_until_the_last_trace_of_it_is_gone(kind, kept):
    manager = am.MemoryManagerOnDemand(kind(), am.PoolManager())
    small, large = am.MemoryGroup(manager), am.MemoryGroup(manager)
    small.tensor(1024, np.uint8)
    left = {"nothing": None, "tensor": large.tensor(1 << 20, np.uint8), "clone": large.clone()}[
        kept
    ]
    assert manager.pool_bytes == 1 << 20
    del large
    assert manager.pool_bytes == (1024 if left is None else 1 << 20)
    del left
    manager.populate(am.HostAllocator())
    assert manager.pool_manager.lock_pool().size == 1024


def test_a_new_group_never_gets_the_views_of_one_that_is_gone():
    manager = new_manager()
    kept, gone = am.MemoryGroup(manager), am.MemoryGroup(manager)
    kept.tensor(64, np.uint8), gone.tensor(64, np.uint8)
    pool = manager.lifetime_manager.create_pool(am.HostAllocator())
    del gone
    assert manager.pool_bytes == 64
    successor = am.MemoryGroup(manager)
    successor.tensor(4096, np.uint8)
    manager.pool_manager.register_pool(pool)
    with pytest.raises(am.StateError, match="not planned"):
        successor.acquire()


@pytest.mark.parametrize("change", ["release", "start", "drop"])
def test_pool_bytes_is_the_size_of_the_pools_that_there_are(change):
    manager = new_manager()
    small, large = am.MemoryGroup(manager), am.MemoryGroup(manager)
    small.tensor(64, np.uint8), large.tensor(4096, np.uint8)
    manager.populate(am.HostAllocator())
    if change == "release":
        manager.lifetime_manager.release_group(large)
    elif change == "start":
        manager.lifetime_manager.start_lifetime(am.Tensor(8192, np.uint8))
    else:
        del large
    assert manager.pool_bytes == 4096
    manager.clear()
    assert manager.pool_bytes == (8192 if change == "start" else 64)
