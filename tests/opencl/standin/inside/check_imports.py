"""Tensor.import_memory and ClImportTensorHandle."""

import weakref

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from tests.opencl.standin.inside.kit import (
    ARM,
    CUSTOM_SOURCES,
    IMPORTABLE,
    INFO,
    RAMP,
    Custom,
    contents,
    dma_buf,
    eventually,
    host_array,
    in_modes,
)


def new_tensor(queue):
    return am.Tensor(INFO.shape, INFO.dtype, allocator=ClAllocator(queue))


@IMPORTABLE
def test_a_tensor_works_in_place(mode, new_memory, queue, kernels, driver):
    maps_copy = (mode, new_memory) == ("khr", dma_buf)
    memory, tensor = new_memory(RAMP), new_tensor(queue)
    with driver.growing("bytes_moved", 2 * INFO.nbytes * maps_copy):
        tensor.import_memory(memory)
        kernels.add(queue, tensor.buffer, tensor.buffer)
        with tensor.mapped() as array:
            assert (array == RAMP + 1).all()
            array += 1
        kernels.add(queue, tensor.buffer, tensor.buffer)
        tensor.free()
    assert (contents(memory) == RAMP + 3).all()


@IMPORTABLE
def test_unimport_returns_the_result_though_the_buffer_is_kept(new_memory, queue, kernels):
    memory, handle = new_memory(), am.ClImportTensorHandle(INFO, queue)
    assert handle.can_be_imported(memory)
    handle.import_memory(memory)
    kept = handle.cl_array
    kernels.ramp(queue, kept.data)
    handle.unimport()
    assert (contents(memory) == RAMP).all()


@IMPORTABLE
def test_memory_may_be_imported_again(new_memory, queue, kernels):
    memory, handle = new_memory(RAMP), am.ClImportTensorHandle(INFO, queue)
    for _ in range(3):
        assert handle.can_be_imported(memory)
        handle.import_memory(memory)
        kernels.add(queue, handle.buffer, handle.buffer)
    handle.unimport()
    assert (contents(memory) == RAMP + 3).all()


@IMPORTABLE
def test_memory_outlives_a_waiting_kernel(mode, new_memory, context, queue, kernels):
    memory, tensor, gate = new_memory(), new_tensor(queue), cl.UserEvent(context)
    tensor.import_memory(memory)
    alive = weakref.ref(memory)
    try:
        kernels.add(queue, tensor.buffer, tensor.buffer, wait_for=[gate])
        del memory, tensor
        assert alive() is not None or (mode, new_memory) == ("khr", dma_buf)  # it has its own fd
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()
    eventually(lambda: alive() is None)


@pytest.mark.parametrize(
    ("mode", "new_memory", "reason"),
    [
        ("card", host_array, "would copy"),
        ("nvidia", host_array, "would copy"),
        ("nvidia", dma_buf, "imports no dma-buf"),
        ("arm_1_1", lambda: host_array(offset=4), "misaligned"),
        ("arm_1_1", lambda: dma_buf(writable=False), "read-only"),
        ("khr", lambda: dma_buf(protected=True), "cl_arm_import_memory_protected"),
    ],
)
def test_a_refusal_gives_its_reason(new_memory, reason, queue):
    memory, handle = new_memory(), am.ClImportTensorHandle(INFO, queue)
    assert not handle.can_be_imported(memory)
    with pytest.raises(am.MemoryImportError, match=reason):
        handle.import_memory(memory)


@in_modes(*ARM)
def test_a_page_shared_with_another_import_is_named_as_the_cause(queue, driver):
    array, info = host_array(offset=256), am.TensorInfo((64,), np.int32)
    first, second = am.ClImportTensorHandle(info, queue), am.ClImportTensorHandle(info, queue)
    first.import_memory(array[:64])
    with pytest.raises(am.MemoryImportError, match="shares a page"):
        second.import_memory(array[64:128])
    assert driver.take_broken_rules() == ["imports share a page"]
    first.unimport()
    second.import_memory(array[64:128])


@in_modes(*ARM)
def test_a_protected_import_serves_only_kernels(context, queue, kernels):
    memory, handle = dma_buf(protected=True), am.ClImportTensorHandle(INFO, queue)
    handle.import_memory(memory, am.MemorySource.DMA_BUF_PROTECTED)
    kernels.ramp(queue, handle.buffer)
    with pytest.raises(am.StateError, match="protected"), handle.mapped():
        pass
    handle.unimport()
    assert (contents(memory) == RAMP).all()
    profiling = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    assert not am.ClImportTensorHandle(INFO, profiling).can_be_imported(memory)


@in_modes("nvidia")
def test_the_host_memory_of_a_card_imports(queue, kernels, driver):
    region, tensor = ClAllocator(queue, "host").make_region(3 * 4096), new_tensor(queue)
    part = region.map()[4096:].view(np.int32)
    region.unmap()
    with driver.growing("bytes_moved", 0):
        tensor.import_memory(part)
        kernels.ramp(queue, tensor.buffer)
        with tensor.mapped() as array:
            assert (array == RAMP).all()
    assert (part[: len(RAMP)] == RAMP).all()


@pytest.mark.parametrize(("mode", "source"), CUSTOM_SOURCES)
@pytest.mark.parametrize("given", [lambda region: region, lambda region: region.buffer])
def test_a_region_stays_usable_after_a_tensor_borrowed_it(given, source, queue, kernels):
    region = ClCustomAllocatorWrapper(Custom(source), queue).make_region(INFO.nbytes)
    tensor = new_tensor(queue)
    tensor.import_memory(given(region))
    with tensor.mapped() as array:
        array[:] = RAMP
    tensor.free()
    assert (kernels.read(queue, region.buffer) == RAMP).all()


def test_a_read_only_buffer_is_refused(context, queue):
    with pytest.raises(am.MemoryImportError, match="read-only"):
        new_tensor(queue).import_memory(cl.Buffer(context, cl.mem_flags.READ_ONLY, INFO.nbytes))
