"""ClAllocator and the custom allocators' wrapper."""

import ctypes
import gc
import os

import numpy as np
import pyopencl as cl
import pytest

import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from tests.dma_bufs import Frame
from tests.opencl.standin.inside.kit import (
    ARM,
    CUSTOM_SOURCES,
    DMA_BUF,
    INFO,
    RAMP,
    UNSHARED,
    Custom,
    dma_buf,
    eventually,
    in_modes,
)

SIZE = INFO.nbytes


def assert_round_trip(region, queue, kernels):
    """The host and kernels see each other's writes, twice, since a driver may copy only once."""
    for start in (1, 2):
        region.map(queue).view(np.int32)[:] = RAMP + start
        region.unmap(queue)
        kernels.add(queue, region.buffer, region.buffer)
        assert (region.map(queue).view(np.int32) == RAMP + start + 1).all()
        region.unmap(queue)


@in_modes()
@pytest.mark.parametrize("placement", ["auto", "host", "device"])
def test_zero_copy_tells_the_truth(mode, placement, queue, kernels, driver):
    allocator = ClAllocator(queue, placement)
    on_host = queue.device.host_unified_memory if placement == "auto" else placement == "host"
    region = allocator.make_region(SIZE)
    assert allocator.zero_copy == region.zero_copy == (on_host and mode not in UNSHARED)
    moved = driver["bytes_moved"]
    assert_round_trip(region, queue, kernels)
    assert (driver["bytes_moved"] == moved) == region.zero_copy


@in_modes("strict", "nvidia", "card", "panfrost", "cached_pointers")
def test_a_custom_block_keeps_what_its_allocator_put_there(queue):
    class Filled(am.ICustomAllocator):
        host = am.HostAllocator()
        free = host.free

        def allocate(self, size, alignment):
            address = self.host.allocate(size, alignment)
            ctypes.memset(address, 7, size)
            return address

    region = ClCustomAllocatorWrapper(Filled(), queue).make_region(SIZE)
    contents = region.map().copy()
    region.unmap()
    assert (contents == 7).all()


@in_modes("strict", "nvidia", "mali", "adreno")
def test_large_alignment(queue, kernels, driver):
    driver["largest_buffer"] = 1 << 20
    allocator = ClAllocator(queue, "host")
    region = allocator.make_region(SIZE, 1 << 16)
    assert region.map().ctypes.data % (1 << 16) == 0
    region.unmap()
    assert_round_trip(region, queue, kernels)
    with pytest.raises(am.OutOfMemoryError):
        allocator.make_region(allocator.max_region_size + 1)


@in_modes("nvidia")
def test_padding_for_alignment_may_not_pass_the_largest_buffer(queue, driver):
    driver["largest_buffer"] = 1 << 20
    with pytest.raises(am.OutOfMemoryError):
        ClAllocator(queue, "host").make_region(1 << 20, 1 << 16)


def test_rounding_to_a_cache_line_stays_within_the_largest_buffer(queue, driver):
    driver["largest_buffer"] = 100_001
    allocator = ClCustomAllocatorWrapper(Custom(am.MemorySource.MALLOC), queue)
    assert allocator.make_region(allocator.max_region_size).size > 99_000


@in_modes("card")
@pytest.mark.parametrize("kind", ["host", "device", "custom"])
def test_lazy_exhaustion_is_reported_by_the_allocator(kind, queue, driver):
    custom = Custom(am.MemorySource.MALLOC)
    wrapper = ClCustomAllocatorWrapper(custom, queue)
    allocator = wrapper if kind == "custom" else ClAllocator(queue, kind)
    driver["capacity"] = 100_000
    first = allocator.make_region(60_000)
    with pytest.raises(am.OutOfMemoryError, match=r"60,0\d\d bytes"):
        allocator.make_region(60_000)
    del first
    eventually(lambda: not custom.live and not driver["bytes_committed"])
    assert allocator.make_region(60_000).size == 60_000


@in_modes("strict", "card", "mali", "adreno")
def test_a_map_that_ends_first_gives_up_what_the_others_do_not_cover(queue, kernels):
    allocator = ClAllocator(queue, "host")
    region = allocator.make_region(8192)
    head, tail = (am.Tensor(INFO.shape, INFO.dtype, allocator=allocator) for _ in range(2))
    head.import_memory(region)
    tail.import_memory(region.buffer.get_sub_region(4096, 4096))
    region.map().view(np.int32)[: len(RAMP)] = RAMP
    with tail.mapped() as part:
        part[:] = RAMP
        region.unmap()
        kernels.add(queue, head.buffer, head.buffer)
        queue.finish()
        part += 2
    assert (kernels.read(queue, head.buffer) == RAMP + 1).all()
    assert (kernels.read(queue, tail.buffer) == RAMP + 2).all()


@in_modes("strict", "card")
def test_overlapping_views_may_be_mapped_at_once(queue, kernels):
    allocator = ClAllocator(queue, "host")
    region = allocator.make_region(2 * SIZE)
    tensor = am.Tensor(INFO.shape, INFO.dtype, allocator=allocator)
    tensor.import_memory(region)
    kernels.ramp(queue, tensor.buffer)
    with tensor.mapped() as part:
        part += 1
        whole = region.map().view(np.int32)
        assert (whole[: len(part)] == RAMP + 1).all()
    with tensor.mapped() as part:
        part += 1
    whole[: len(part)] += 1
    whole[len(part) :] = RAMP
    region.unmap()
    assert (kernels.read(queue, tensor.buffer) == RAMP + 3).all()
    both = np.empty(2 * len(RAMP), np.int32)
    cl.enqueue_copy(queue, both, region.buffer)
    assert (both[len(RAMP) :] == RAMP).all()


@in_modes("strict", "card")
@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_mapped_tensor_may_die_in_a_cycle(placement, queue):
    tensor = am.Tensor(INFO.shape, INFO.dtype, allocator=ClAllocator(queue, placement))
    tensor.allocate()
    cycle = [tensor.mapped(), ClAllocator(queue, placement).make_region(SIZE)]
    cycle += [cycle, cycle[0].__enter__(), cycle[1].map()]
    del tensor, cycle
    assert gc.collect()


def test_a_handle_is_freed_before_the_driver_can_give_it_out_again(queue, driver):
    class Watching(ClAllocator):
        def free(self, handle):
            alive_at_free.append(driver["live_buffers"])
            super().free(handle)

    alive_at_free = []
    region = Watching(queue, "host").make_region(SIZE)
    eventually(lambda: driver["live_buffers"] == 1)  # the probe had its own
    del region
    assert alive_at_free == [1]


def test_a_subclass_may_hand_out_sub_buffers(context, queue, kernels):
    class Slices(ClAllocator):
        def allocate(self, size, alignment=0):
            lent.append(arena[8192 : 8192 + size + 100])
            return lent[-1].int_ptr

        def free(self, handle):
            lent.pop()

    arena, lent = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1 << 16), []
    assert_round_trip(Slices(queue).make_region(SIZE), queue, kernels)
    assert not lent
    assert (kernels.read(queue, arena[8192:]) == RAMP + 3).all()
    arena.release()


@pytest.mark.parametrize(("mode", "source"), CUSTOM_SOURCES)
def test_custom_regions(mode, source, queue, kernels, driver):
    custom = Custom(source)
    allocator = ClCustomAllocatorWrapper(custom, queue)
    region = allocator.make_region(SIZE)
    is_host = source is am.MemorySource.MALLOC
    shares = mode in ARM or (is_host and mode in ("strict", "khr"))
    assert allocator.zero_copy == region.zero_copy == shares
    moved = driver["bytes_moved"]
    assert_round_trip(region, queue, kernels)
    assert (driver["bytes_moved"] == moved) == shares
    del region
    eventually(lambda: not custom.live)


@pytest.mark.parametrize(("mode", "source"), CUSTOM_SOURCES)
def test_a_block_outlives_a_waiting_kernel(source, context, queue, kernels):
    custom, gate = Custom(source), cl.UserEvent(context)
    region = ClCustomAllocatorWrapper(custom, queue).make_region(SIZE)
    try:
        kernels.add(queue, region.buffer, region.buffer, wait_for=[gate])
        del region
        gc.collect()
        assert len(custom.live) == 1
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()
    eventually(lambda: not custom.live)


@in_modes(*ARM)
def test_protected_regions_refuse_the_host(context, queue, kernels):
    custom = Custom(am.MemorySource.DMA_BUF_PROTECTED)
    region = ClCustomAllocatorWrapper(custom, queue).make_region(SIZE)
    kernels.ramp(queue, region.buffer).wait()
    assert Frame(*custom.live, SIZE).read() == RAMP.tobytes()
    with pytest.raises(am.StateError, match="protected"):
        region.map()
    profiling = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    with pytest.raises(am.MemoryImportError, match="profiling"):
        ClCustomAllocatorWrapper(custom, profiling)


@pytest.mark.parametrize(
    ("mode", "source", "lacking"),
    [
        ("strict", am.MemorySource.DMA_BUF, "cl_khr_external_memory_dma_buf"),
        ("khr", am.MemorySource.DMA_BUF_PROTECTED, "cl_arm_import_memory_protected"),
    ],
)
def test_an_unsupported_source_names_the_extension(source, lacking, queue):
    with pytest.raises(am.MemoryImportError, match=lacking):
        ClCustomAllocatorWrapper(Custom(source), queue)


@in_modes(*DMA_BUF)
@pytest.mark.parametrize(
    ("size", "writable", "reason"), [(1024, False, "read-only"), (2 * SIZE, True, "4,000 bytes")]
)
def test_an_unfit_descriptor_is_refused_and_freed(size, writable, reason, queue):
    class Unfit(am.ICustomAllocator):
        memory_source = am.MemorySource.DMA_BUF

        def allocate(self, size, alignment):
            return os.dup(dma_buf_fd)

        def free(self, handle):
            freed.append(os.close(handle))

    memory, freed = dma_buf(writable=writable), []
    dma_buf_fd = memory.fd
    with pytest.raises(am.ArmallocError, match=reason):
        ClCustomAllocatorWrapper(Unfit(), queue).make_region(size)
    assert len(freed) == 1
