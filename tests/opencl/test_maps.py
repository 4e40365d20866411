"""Views that overlap see one another's writes, on every placement."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import armalloc as am
from tests.planned.helpers import address, new_manager


@pytest.fixture(scope="module", params=["host", "device"])
def allocator(request, queue):
    from armalloc.opencl import ClAllocator

    return ClAllocator(queue, request.param)


def tensor_over(memory, size, allocator):
    tensor = am.Tensor(size, np.uint8, allocator=allocator)
    tensor.import_memory(memory)
    return tensor


def on_device(queue, buffer, size):
    import pyopencl as cl

    copy = np.empty(size, np.uint8)
    cl.enqueue_copy(queue, copy, buffer)
    return copy


def sub_buffer_maker(queue, buffer):
    """As a user would cut, unless the driver crashes by itself on sub-buffers that overlap."""
    from armalloc.opencl._driver.quirks import tracks_overlaps
    from armalloc.opencl._driver.sub_buffers import SubBufferFactory

    if tracks_overlaps(queue.context):
        return SubBufferFactory.of(buffer, [queue]).window
    return buffer.get_sub_region


# A view, what to do with it, and whether to end a map rather than begin one.
STEPS = st.tuples(st.integers(0, 4), st.sampled_from(["r", "w", "rw"]), st.booleans())


@given(st.lists(STEPS, max_size=14))
def test_maps_in_any_order_agree_with_one_array(allocator, queue, steps):
    unit = allocator.alignment
    region, model = allocator.make_region(3 * unit + 5), np.zeros(3 * unit + 5, np.uint8)
    region.map()[:] = 0
    region.unmap()
    # Each way to a region's bytes: itself, its buffer, and sub-buffers that the user cuts.
    cut = sub_buffer_maker(queue, region.buffer)
    views = [
        (tensor_over(memory, end - start, allocator), model[start:end])
        for memory, start, end in (
            (region, 0, model.size),
            (region, 0, unit + 1),
            (region.buffer, 0, 2 * unit),
            (cut(unit, 2 * unit), unit, 3 * unit - 7),
            (cut(2 * unit, unit + 5), 2 * unit, model.size),
        )
    ]
    opened = []
    for value, (index, mode, ends) in enumerate(steps, 1):
        if ends and opened:
            opened.pop(index % len(opened))[0].__exit__()
            continue
        tensor, expected = views[index]
        mapping = tensor.mapped(mode)
        array = mapping.__enter__()
        opened.append((mapping, array, expected))
        if mode != "r":
            written = slice(None, None, 1 if mode == "w" else 3)
            array[written] = expected[written] = value
        assert all((array == expected).all() for _, array, expected in opened)
    for mapping, *_ in opened:
        mapping.__exit__()
    assert (on_device(queue, region.buffer, model.size) == model).all()


@pytest.mark.parametrize("size", [1000, 2 << 20])
@pytest.mark.parametrize("is_same", [True, False])
def test_reading_within_a_map_for_writing_never_gives_garbage(allocator, queue, size, is_same):
    import pyopencl as cl

    region = allocator.make_region(size)
    outer = tensor_over(region, size, allocator)
    inner = outer if is_same else tensor_over(region, 100, allocator)
    cl.enqueue_fill_buffer(queue, region.buffer, np.uint8(5), 0, size)
    with outer.mapped("discard") as array:
        if allocator.placement == "device":
            with pytest.raises(am.StateError, match="'discard'"), inner.mapped("r"):
                pass
        else:
            with inner.mapped("r") as seen:
                assert (seen == 5).all()
        array[:] = 6
    with inner.mapped("r") as seen:
        assert (seen == 6).all()


def test_the_tensors_of_a_pool_map_into_no_more_memory_than_the_pool(allocator):
    manager = new_manager()
    group = am.MemoryGroup(manager)
    for size in range(100):
        group.end(group.tensor(4096 + size, np.uint8))
    manager.populate(allocator)
    arrays = []
    with group:
        for tensor in group.tensors:
            with tensor.mapped() as array:
                arrays.append(array[:])
    assert max(address(a) + a.nbytes for a in arrays) - min(map(address, arrays)) <= 8192


def test_a_small_view_of_a_large_region_pins_nothing(queue, monkeypatch):
    from armalloc.opencl import ClAllocator

    allocator = ClAllocator(queue, "device")
    monkeypatch.setattr(allocator._device, "new_pinned_bytes", None)
    tensor = tensor_over(allocator.make_region(65 << 20), 4096, allocator)
    with tensor.mapped("w") as array:
        array[:] = 9
    assert (on_device(queue, tensor.buffer, 4096) == 9).all()


def test_a_region_of_an_odd_size_is_padded_and_can_be_cut(queue):
    from armalloc.opencl import ClAllocator

    region = ClAllocator(queue, "host").make_region(1000)
    assert region.size == region.map().size == 1000 and region.buffer.size % 64 == 0
    region.unmap()
    assert region.buffer.get_sub_region(0, 100).size == 100


@pytest.mark.parametrize("units", [1, 2])
def test_an_array_that_reaches_outside_its_buffer_is_not_imported(allocator, queue, units):
    from pyopencl.array import Array

    unit = allocator.alignment
    manager = new_manager()
    group = am.MemoryGroup(manager)
    neighbours = [group.tensor(2 * unit, np.uint8) for _ in range(2)]
    manager.populate(allocator)
    with group:
        for tensor in neighbours:
            array = Array(queue, 2 * unit, np.uint8, data=tensor.buffer, offset=units * unit)
            with pytest.raises(am.MemoryImportError, match="outside its buffer"):
                tensor_over(array, 2 * unit, allocator)
