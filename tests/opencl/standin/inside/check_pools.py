"""Planned pools, and the drop-in pool."""

import itertools

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper, Pool
from tests.opencl.standin.inside.kit import (
    ARM,
    COUNT,
    CUSTOM_SOURCES,
    INFO,
    RAMP,
    Custom,
    contents,
    eventually,
    in_modes,
)

LIFETIMES = pytest.mark.parametrize("kind", [am.OffsetLifetimeManager, am.BlobLifetimeManager])


def chain_group(kind, allocator, length=4, keep=False):
    """Each tensor ends once the next has begun, unless all are kept."""
    manager = am.MemoryManagerOnDemand(kind(), am.PoolManager())
    group = am.MemoryGroup(manager)
    for index in range(length):
        group.tensor(INFO.shape, INFO.dtype)
        if index and not keep:
            group.end(group.tensors[index - 1])
    manager.populate(allocator)
    return manager, group


def enqueue_chain(group, queue, kernels):
    for source, target in itertools.pairwise(group.tensors):
        kernels.add(queue, source.buffer, target.buffer)


def assert_chain_works(group, queue, kernels):
    with group:
        with group.tensors[0].mapped() as first:
            first[:] = RAMP
        enqueue_chain(group, queue, kernels)
        with group.tensors[-1].mapped() as last:
            assert (last == RAMP + len(group.tensors) - 1).all()


@in_modes("strict", "card", "nvidia", "mali", "adreno")
@LIFETIMES
@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_pool_passes_between_queues(kind, placement, context, queue, other_queue, kernels):
    _, group = chain_group(kind, ClAllocator(queue, placement))
    twin, gate = group.clone(other_queue), cl.UserEvent(context)
    try:
        with group:
            cl.enqueue_barrier(queue, wait_for=[gate])
            kernels.ramp(queue, group.tensors[0].buffer)
        with twin:
            enqueue_chain(twin, other_queue, kernels)
            other_queue.flush()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    with group, group.tensors[-1].mapped() as last:
        assert (last == RAMP + 3).all()
    assert_chain_works(twin, other_queue, kernels)


@in_modes("strict", "card", "adreno")
def test_a_kernel_may_run_beside_a_mapped_neighbour(queue, kernels):
    _, group = chain_group(am.OffsetLifetimeManager, ClAllocator(queue, "host"), 2, keep=True)
    held, computed = group.tensors
    with group:
        with held.mapped() as array:
            array[:] = -RAMP
            kernels.ramp(queue, computed.buffer)
        assert (kernels.read(queue, held.buffer) == -RAMP).all()
        assert (kernels.read(queue, computed.buffer) == RAMP).all()


@in_modes("strict", "card", "adreno")
def test_tensors_that_share_memory_may_be_mapped_at_once(queue, kernels):
    _, group = chain_group(am.OffsetLifetimeManager, ClAllocator(queue, "host"))
    with group:
        kernels.ramp(queue, group.tensors[0].buffer)
        with group.tensors[0].mapped() as early, group.tensors[2].mapped() as late:
            assert np.shares_memory(early, late)
            assert (early == RAMP).all()


@in_modes("strict", "card", "nvidia")
@pytest.mark.parametrize("placement", ["host", "device"])
def test_a_plan_spreads_over_several_regions(placement, queue, kernels, driver):
    driver["largest_buffer"] = 5 * INFO.nbytes
    manager, group = chain_group(am.OffsetLifetimeManager, ClAllocator(queue, placement), 12, True)
    assert manager.pool_bytes > 2 * driver["largest_buffer"]
    assert_chain_works(group, queue, kernels)


@in_modes("strict", "card", "adreno")
@LIFETIMES
def test_a_steady_pass_calls_no_driver_function(kind, queue, driver):
    _, group = chain_group(kind, ClAllocator(queue))

    def one_pass():
        with group:
            return [(tensor.buffer, tensor.cl_array) for tensor in group.tensors]

    one_pass()
    with driver.growing("calls", 0):
        one_pass()


@pytest.mark.parametrize(("mode", "source"), CUSTOM_SOURCES)
@LIFETIMES
def test_pools_in_custom_memory(mode, source, kind, queue, other_queue, kernels):
    custom = Custom(source)
    allocator = ClCustomAllocatorWrapper(custom, queue)
    if mode in ARM and kind is am.OffsetLifetimeManager:
        with pytest.raises(am.StateError, match="use blobs"):
            chain_group(kind, allocator)
    else:
        manager, group = chain_group(kind, allocator)
        assert_chain_works(group, queue, kernels)
        assert_chain_works(group.clone(other_queue), other_queue, kernels)
        manager.clear()
    eventually(lambda: not custom.live)


@in_modes("khr")
@LIFETIMES
def test_a_dma_buf_is_released_after_the_last_queue(kind, context, queue, other_queue, kernels):
    custom, gate = Custom(am.MemorySource.DMA_BUF), cl.UserEvent(context)
    manager, group = chain_group(kind, ClCustomAllocatorWrapper(custom, queue), 2)
    twin, blocks = group.clone(other_queue), [am.DmaBuf(fd, INFO.nbytes) for fd in custom.live]
    try:
        with twin:
            cl.enqueue_barrier(other_queue, wait_for=[gate])
            for tensor in twin.tensors:
                kernels.ramp(other_queue, tensor.buffer)
        manager.clear()
        passed = cl.enqueue_marker(queue)
        queue.flush()
        kernels.read(cl.CommandQueue(context), cla.empty(queue, COUNT, np.int32).data)  # a pause
        assert passed.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    eventually(lambda: not custom.live)
    assert all((contents(block) == RAMP).all() for block in blocks)


def drop_in_pass(pool, queue, kernels):
    value = pool(INFO.nbytes)
    kernels.ramp(queue, value)
    for _ in range(3):
        value, source = pool(INFO.nbytes), value
        kernels.add(queue, source, value)
    return kernels.read(queue, value)


@in_modes("strict", "arm_1_0", "nvidia", "mali")
@pytest.mark.parametrize("debug", [False, True])
def test_drop_in_pool_across_queues(debug, queue, other_queue, kernels):
    pool = Pool(queue, [other_queue], debug=debug)
    for each in (queue, other_queue) * 2:
        with pool.planned():
            assert (drop_in_pass(pool, each, kernels) == RAMP + 3).all()


@in_modes("strict", "card", "adreno")
@pytest.mark.parametrize("debug", [False, True])
def test_drop_in_pool_beside_a_mapped_block(debug, queue, kernels):
    pool = Pool(queue, debug=debug)
    mapped = cla.to_device(queue, -RAMP, allocator=pool).map_to_host()
    for _ in range(2):
        assert (drop_in_pass(pool, queue, kernels) == RAMP + 3).all()
    assert (mapped == -RAMP).all()


@in_modes("card")
def test_drop_in_pool_at_the_limits_of_the_device(queue, kernels, driver):
    driver["largest_buffer"], driver["capacity"] = 1 << 16, 1 << 18
    pool, held = Pool(queue), []
    with pytest.raises(am.OutOfMemoryError):
        held.extend(pool(1 << 15) for _ in range(9))
    assert len(held) >= 7
    held.clear()
    assert (drop_in_pass(pool, queue, kernels) == RAMP + 3).all()


@in_modes("strict", "card", "adreno")
def test_a_steady_drop_in_pass_calls_no_driver_function(queue, driver):
    pool = Pool(queue)

    def one_pass():
        with pool.planned():
            for size in (1000, 50_000, 3000):
                kept = pool(size), pool(2 * size)
            del kept

    for _ in range(3):
        one_pass()
    with driver.growing("calls", 0):
        one_pass()
