"""The driver runs out of resources at its nth call, for every n."""

import contextlib
import itertools
import time

import pyopencl as cl
import pytest

import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper, Pool
from armalloc.opencl._driver import findings
from tests.opencl.standin.inside.kit import (
    INFO,
    RAMP,
    Custom,
    contents,
    dma_buf,
    eventually,
    host_array,
)
from tests.planned.helpers import blocked

MALLOC, DMA_BUF = am.MemorySource.MALLOC, am.MemorySource.DMA_BUF


def each_failure(driver, expected=am.OutOfMemoryError):
    """Yield contexts that fail at each call in turn: once, and then from that call on.

    Once the error is gone, nothing may be left.
    """

    @contextlib.contextmanager
    def failing(nth, count):
        try:
            with driver.failing(nth, count):
                yield
        except expected:
            pass
        except am.LayerError as error:
            assert isinstance(error.__cause__, cl.MemoryError)
        finally:
            reached.append(driver["fallible_calls"] > driver["fail_from"])

    reached = [True]
    for nth in itertools.takewhile(lambda _: reached[-1], itertools.count()):
        for count in (1, 1 << 20):
            yield failing(nth, count)
            driver.assert_nothing_left()
            assert driver.take_broken_rules() == [], f"after {count} failures from call {nth}"
    assert nth > 1


@pytest.mark.parametrize("mode", ["strict", "nvidia"])
def test_a_failed_probe_is_not_remembered(mode, queue, driver):
    allocator = ClAllocator(queue, "host")
    for failure in each_failure(driver):
        findings._findings.clear()
        with failure:
            assert ClAllocator(queue, "host").zero_copy
        assert allocator.zero_copy


@pytest.mark.parametrize("mode", ["card", "nvidia", "mali", "adreno"])
@pytest.mark.parametrize("placement", ["host", "device"])
def test_planned_pools(placement, queue, other_queue, kernels, driver):
    def scenario(failure):
        manager = am.MemoryManagerOnDemand(am.OffsetLifetimeManager(), am.PoolManager())
        group = am.MemoryGroup(manager)
        tensor, _ = group.tensor(INFO.shape, INFO.dtype), group.tensor(INFO.shape, INFO.dtype)
        twin = group.clone(other_queue)
        for attempt in (failure, contextlib.nullcontext()):
            with attempt:
                if not manager.pool_manager.num_pools:
                    manager.populate(ClAllocator(queue, placement))
                with group, tensor.mapped() as array:
                    array[:] = RAMP
                with twin, twin[tensor].mapped() as array:
                    assert (array == RAMP).all()
        with group:
            assert (kernels.read(queue, tensor.buffer) == RAMP).all()

    scenario(contextlib.nullcontext())  # probes
    for failure in each_failure(driver):
        scenario(failure)


@pytest.mark.parametrize("mode", ["card", "mali"])
def test_a_failed_unmap_does_not_silently_end_a_map_that_overlaps(queue, kernels, driver):
    def scenario(failure):
        region, tensor = allocator.make_region(8192), am.Tensor(INFO.shape, INFO.dtype)
        tensor.import_memory(region)
        region.map()
        with contextlib.suppress(am.StateError):
            with tensor.mapped() as array:
                with failure:
                    region.unmap()
                array[:] = RAMP
            assert (kernels.read(queue, tensor.buffer) == RAMP).all()

    allocator = ClAllocator(queue, "host")
    scenario(contextlib.nullcontext())  # probes
    for failure in each_failure(driver):
        scenario(failure)


@pytest.mark.parametrize(
    ("mode", "source", "new_memory"),
    [
        ("khr", MALLOC, host_array),
        ("card", MALLOC, host_array),
        ("arm_1_0", MALLOC, host_array),
        ("arm_1_1", DMA_BUF, dma_buf),
        ("khr", DMA_BUF, dma_buf),
    ],
)
def test_networks(source, new_memory, queue, kernels, driver):
    def scenario(failure):
        x, y, loaded = new_memory(RAMP), new_memory(), None
        for attempt in (failure, contextlib.nullcontext()):
            with attempt:
                loaded = loaded or runtime.load(network, "GpuAcc")
                loaded.import_inputs({"x": x})
                for _ in range(2):
                    loaded.run({"x": x}, {"y": y})
                    assert (contents(y) == RAMP + 2).all()
        loaded.close()

    custom, network = Custom(source), kernels.chain(2)
    network.add_constant(RAMP)
    runtime = am.Runtime({"GpuAcc": custom}, queue)
    scenario(contextlib.nullcontext())  # probes
    for failure in each_failure(driver):
        scenario(failure)
        eventually(lambda: not custom.live)


@pytest.mark.parametrize("mode", ["strict", "card"])
def test_drop_in_pool(queue, other_queue, kernels, driver, monkeypatch):
    # A free whose fence fails has no caller to tell. Its block waits for the next fence.
    # pytest's own hook keeps the traceback, and on Python 3.10 that keeps the pool.
    monkeypatch.setattr("sys.unraisablehook", lambda unraisable: None)

    def scenario(failure):
        pool = Pool(queue, [other_queue])
        for attempt in (failure, contextlib.nullcontext()):
            with attempt:
                for _ in range(3):
                    with pool.planned():
                        assert [pool(size).size for size in (100, 5000)] == [100, 5000]
        assert pool.active_bytes == 0

    scenario(contextlib.nullcontext())  # probes
    for failure in each_failure(driver, (am.OutOfMemoryError,)):
        scenario(failure)


@pytest.mark.parametrize("mode", ["strict"])
def test_a_failed_status_query_frees_nothing_early_and_nothing_is_lost(queue, driver):
    custom = Custom(MALLOC)
    region = ClCustomAllocatorWrapper(custom, queue).make_region(4096)
    try:
        with blocked(queue):
            driver["refuses_event_queries"] = 1
            del region
            time.sleep(0.2)
            assert custom.live
        eventually(lambda: not custom.live)
    finally:
        driver["refuses_event_queries"] = 0
