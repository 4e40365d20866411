"""A few seconds of real work on one device. Each test returns a remark, or raises."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

import armalloc as am
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper, Pool
from armalloc.opencl._driver.device import build_quietly

_SOURCE = """
__kernel void add_one(__global const int *from, __global int *to) {
    to[get_global_id(0)] = from[get_global_id(0)] + 1;
}
"""
# A size that is no multiple of a cache line, and one that is more than some caches hold.
_COUNTS = (1001, 1 << 20)


class WrongResult(Exception):
    pass


def _expect(actual: Any, expected: Any, what: str) -> None:
    if wrong := np.count_nonzero(actual != expected):
        raise WrongResult(f"{what}: {wrong:,} of {np.size(actual):,} values are wrong")


class SelfTest:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._kernel = cl.Kernel(build_quietly(queue.context, _SOURCE), "add_one")

    def _add_one(self, source: Any, target: Any, count: int) -> cl.Event:
        return self._kernel(self._queue, (count,), None, source, target)

    def regions(self) -> str:
        """The host and kernels take turns, also through a view that overlaps the region's."""
        copied = set()
        placements: Any = "host", "device"
        for placement, count in itertools.product(placements, _COUNTS):
            region = ClAllocator(self._queue, placement).make_region(4 * count)
            head = am.Tensor(count // 2, np.int32)
            head.import_memory(region)
            for start in (0, 7):  # a driver may copy only the first time
                values = np.arange(start, start + count, dtype=np.int32)
                region.map().view(np.int32)[:] = values
                with head.mapped() as part:
                    part *= 2
                region.unmap()
                values[: count // 2] *= 2
                self._add_one(region.buffer, region.buffer, count)
                kept = region.map().view(np.int32)
                _expect(kept, values + 1, f"{count:,} values on the {placement}")
                region.unmap()
            if placement == "host" and not region.zero_copy:
                copied.add(f"{region.size:,}")
            del region, head
            kept.sum()  # it must still be valid memory
        return f"host regions of {' and '.join(sorted(copied))} bytes are copied" if copied else ""

    def imports(self) -> str:
        """A network runs on arrays of each kind, and says which it had to copy."""
        copied = set()
        for count in _COUNTS:
            with self._load(count) as loaded:
                pairs = {
                    "empty()": (loaded.empty("x"), loaded.empty("y")),
                    "misaligned": tuple(np.empty(count + 1, np.int32)[1:] for _ in "xy"),
                    "page-aligned": tuple(_on_own_pages(count) for _ in "xy"),
                }
                for kind, (x, y) in pairs.items():
                    before = loaded.bytes_copied
                    for start in (0, 7):
                        x[:] = np.arange(start, start + count)
                        loaded.run({"x": x}, {"y": y})
                        _expect(y, x + 2, f"{count:,} values in {kind} arrays")
                    if loaded.bytes_copied > before and kind != "misaligned":
                        copied.add(f"{kind} arrays of {x.nbytes:,} bytes")
                _expect(loaded.run({"x": x})["y"], x + 2, f"{count:,} values in a new array")
        return f"copied: {', '.join(sorted(copied))}" if copied else ""

    def _load(self, count: int) -> am.LoadedNetwork:
        def layer(queue: cl.CommandQueue, source: Any, target: Any) -> None:
            self._kernel(queue, (count,), None, source.data, target.data)

        info, network = am.TensorInfo((count,), np.int32), am.Network()
        middle = network.add_layer(layer, [network.add_input("x", info)], info)
        network.add_output("y", network.add_layer(layer, [middle], info))
        return am.Runtime(queue=self._queue).load(network, "GpuAcc")

    def planned_pools(self) -> str:
        """A chain of kernels, in which each tensor takes the place of an earlier one."""
        kinds: Any = am.OffsetLifetimeManager, am.BlobLifetimeManager
        for kind, count in itertools.product(kinds, _COUNTS):
            manager = am.MemoryManagerOnDemand(kind(), am.PoolManager())
            group = am.MemoryGroup(manager)
            tensors = [group.tensor(count, np.int32)]
            for _ in range(5):
                tensors.append(group.tensor(count, np.int32))
                group.end(tensors[-2])
            manager.populate(ClAllocator(self._queue))
            for start in (0, 7):
                values = np.arange(start, start + count, dtype=np.int32)
                with group:
                    with tensors[0].mapped("w") as first:
                        first[:] = values
                    for source, target in itertools.pairwise(tensors):
                        self._add_one(source.buffer, target.buffer, count)
                    with tensors[-1].mapped("r") as last:
                        _expect(last, values + 5, f"{count:,} values in a {kind.__name__}")
        return ""

    def drop_in_pool(self) -> str:
        """Blocks are freed, and handed out again, while kernels that use them are queued."""
        pool = Pool(self._queue)
        for count in _COUNTS * 2:
            values = np.arange(count, dtype=np.int32)
            array = pyopencl.array.to_device(self._queue, values, allocator=pool)
            for _ in range(8):
                source, array = array, pyopencl.array.empty_like(array)
                self._add_one(source.data, array.data, count)
            _expect(array.get(), values + 8, f"{count:,} values")
        return ""

    def release_under_a_kernel(self) -> str:
        """A region's block must come back, but not before the kernels that write it have ended."""
        count, blocks = _COUNTS[-1], _WatchedBlocks()
        region = ClCustomAllocatorWrapper(blocks, self._queue).make_region(4 * count)
        for _ in range(100):
            last = self._add_one(region.buffer, region.buffer, count)
        self._queue.flush()
        blocks.is_in_use = lambda: bool(last.command_execution_status > 0)
        del region
        was_running = blocks.is_in_use()
        # Some drivers let a kernel hold its arguments.
        spare = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, 4)
        self._kernel.set_args(spare, spare)
        self._queue.finish()
        deadline = time.monotonic() + 2
        while blocks.freed_in_use is None and time.monotonic() < deadline:
            time.sleep(0.001)
        if blocks.freed_in_use is None:
            raise WrongResult("the block was never freed")
        if blocks.freed_in_use:
            raise WrongResult("the block was freed while a kernel used it")
        return "" if was_running else "the kernels had ended before the release"


def _on_own_pages(count: int) -> Any:
    return am.HostAllocator().make_region(4 * count, 1 << 16).map().view(np.int32)


class _WatchedBlocks(am.ICustomAllocator):
    """Its one block stays valid, so that a free that comes too early is reported and no crash."""

    def __init__(self) -> None:
        self.is_in_use: Callable[[], bool] = lambda: False
        self.freed_in_use: bool | None = None

    def allocate(self, size: int, alignment: int) -> int:
        return am.HostAllocator().allocate(size, alignment)

    def free(self, handle: int) -> None:
        self.freed_in_use = self.is_in_use()
