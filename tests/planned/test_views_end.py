"""No view loses a write in silence, or shows another holder's data."""

import contextlib
import gc
import os
import pickle
import weakref

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import new_manager
from tests.support import new_memfd


def pooled(allocator, size=100):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    tensor = group.tensor(size, np.int32)
    manager.populate(allocator)
    return manager, group, tensor


def alone(allocator, size=100):
    tensor = am.Tensor(size, np.int32, allocator=allocator)
    tensor.allocate()
    with tensor.mapped("discard") as array:
        array[:] = 1
    return tensor


def test_a_map_for_reading_refuses_writes_even_inside_one_for_writing(allocator):
    tensor = alone(allocator)
    with tensor.mapped() as outer:
        with tensor.mapped("r") as inner, pytest.raises(ValueError, match="read-only"):
            inner[:10][:] = 2
        outer[:] = 3
    with tensor.mapped("r") as array:
        assert (array == 3).all()


@pytest.mark.parametrize("mode", ["w", "rw", "discard"])
def test_a_write_after_the_unmap_is_refused(allocator, mode):
    with alone(allocator).mapped(mode) as array:
        array[:] = 2
    with pytest.raises(ValueError, match="read-only"):
        array[:] = 3
    assert (array == 2).all()


def test_a_region_s_array_is_writable_until_its_last_unmap(allocator):
    region = allocator.make_region(64)
    first, second = region.map(), region.map()
    region.unmap()
    first[:] = second[:] = 1
    region.unmap()
    assert not first.flags.writeable and not second.flags.writeable
    region.map()[0] = 2
    region.unmap()


@pytest.mark.parametrize("size", [100, 1 << 19])
def test_a_map_for_writing_keeps_what_is_not_written(allocator, size):
    tensor = alone(allocator, size)
    if not isinstance(allocator, am.HostAllocator):
        tensor.cl_array.fill(5)
    else:
        tensor.array[:] = 5
    with tensor.mapped("w") as array:
        array[:10] = 2
    with tensor.mapped("r") as array:
        assert array.sum() == 2 * 10 + 5 * (size - 10)


USES = [
    lambda a: a + 1,
    lambda a: a == 1,
    lambda a: a.sum(),
    lambda a: int(a[0]),
    lambda a: a.astype(np.int32),
    lambda a: np.copyto(np.empty(100, np.int32), a),
    lambda a: a.fill(1),
    lambda a: np.concatenate([a, np.ones(1)]),
    lambda a: a.tofile(os.devnull),
    lambda a: a.view(np.uint8),
    memoryview,
]


@pytest.mark.parametrize("way", ["array", "asarray", "mapped", "dropped group"])
def test_an_array_that_is_kept_past_the_release_shows_nothing(way):
    _, group, tensor = pooled(am.HostAllocator())
    holder, kept = group.clone(), None
    holder.acquire()
    if way == "mapped":
        for _ in range(50):  # the first must outlast the pruning of the others
            with holder[tensor].mapped() as array:
                kept = array if kept is None else kept
    else:
        kept = np.asarray(holder[tensor]) if way == "asarray" else holder[tensor].array
    if way != "dropped group":
        holder.release()
    del holder
    with group:
        tensor.array[:] = 0x55555555
        assert tensor.array.dtype == np.int32 and tensor.array is not kept
        for use in USES:
            with pytest.raises((TypeError, ValueError, OSError)):
                use(kept)
        with pytest.raises(TypeError, match="kept past its group's release"):
            kept * 2
        assert kept.tobytes() == b"" and b"UUUU" not in pickle.dumps(kept)


def test_a_leftover_variable_costs_no_memory_and_an_unkept_array_is_reused():
    _, group, tensor = pooled(am.HostAllocator())
    addresses = set()
    for value in range(3):
        with group:
            leftover = tensor.array
            leftover[:] = value
            addresses.add(leftover.ctypes.data)
    assert len(addresses) == 1
    with group:
        first = weakref.ref(tensor.array)
    with group:
        assert tensor.array is first()


def test_a_tensor_that_is_first_used_during_the_release_hangs_no_later_one(monkeypatch):
    _, group, tensor = pooled(am.HostAllocator())
    make_view = am.Region._view

    def release_meanwhile(*arguments):  # as another thread might
        group.release()
        return make_view(*arguments)

    group.acquire()
    with monkeypatch.context() as patch, contextlib.suppress(am.StateError):
        patch.setattr(am.Region, "_view", release_meanwhile)
        tensor.array.fill(1)
    for _ in range(2):
        with group:
            assert tensor.array.shape == (100,)


def test_a_device_array_that_is_kept_past_the_release_raises(queue):
    from armalloc.opencl import ClAllocator

    _, group, tensor = pooled(ClAllocator(queue))
    for value in (1, 2):
        with group:
            kept = tensor.cl_array
            assert (kept.fill(value).get() == value).all()
        for use in (lambda a: a.get(), lambda a: a + 1, lambda a: a.data):
            with pytest.raises(am.StateError, match="kept past its group's release"):
                use(kept)
    with group:
        first = weakref.ref(tensor.cl_array)
    with group:
        assert tensor.cl_array is first()


@pytest.mark.parametrize("is_acquired", [False, True])
def test_a_manager_that_keeps_its_tensors_is_collected(is_acquired):
    class Noting(am.OffsetLifetimeManager):
        def start_lifetime(self, tensor):
            self.last = tensor
            super().start_lifetime(tensor)

    manager = am.MemoryManagerOnDemand(Noting(), am.PoolManager())
    group = am.MemoryGroup(manager)
    tensor = group.tensor(100, np.uint8)
    manager.populate(am.HostAllocator())
    group.acquire()
    memory = weakref.ref(tensor.array.base)
    if not is_acquired:
        group.release()
    del manager, group, tensor
    gc.collect()
    assert memory() is None


def test_numpy_takes_a_host_tensor_as_its_array():
    _, group, tensor = pooled(am.HostAllocator())
    with group:
        np.asarray(tensor)[:] = 2
        copies = np.array(tensor), np.asarray(tensor, float), np.add(tensor, 0)
        tensor.array[:] = 3
    assert [each.tolist() for each in copies] == [[2] * 100] * 3
    with pytest.raises(am.StateError, match="only inside `with group:`"):
        np.asarray(tensor)
    handle = am.HostImportTensorHandle(tensor.info)
    handle.import_memory(copies[0])
    assert np.asarray(handle) is handle.array


def test_numpy_wraps_no_other_handle_of_memory_in_an_array_of_objects(queue):
    tensor = alone(am.opencl.ClAllocator(queue))
    with open(new_memfd(64), "rb") as file:
        dma_buf = am.DmaBuf(file.fileno(), 64)
    for handle in tensor, tensor.mapped(), dma_buf, am.HostAllocator().make_region(64):
        with pytest.raises(am.StateError, match=r"map(ped)?\(\)"):
            np.asarray(handle)
