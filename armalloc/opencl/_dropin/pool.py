"""The OpenCL drop-in pool."""

from collections.abc import Iterable
from functools import partial
from typing import Literal, cast

import pyopencl as cl

from armalloc._checks import checked_count
from armalloc._dropin.core import MAX_SIZE
from armalloc._dropin.pool import DropInPool, checked_bound
from armalloc.errors import TraceError
from armalloc.opencl._driver.device import is_out_of_order, own_handle
from armalloc.opencl._driver.interception import is_intercepted, warn_once
from armalloc.opencl._dropin.core import DeviceCore, PoolBase
from armalloc.opencl._memory.allocator import ClAllocator

_NAME_THE_QUEUES = (
    "this pool reuses no memory. To restore its speed, name every queue that will use its buffers, "
    "as in Pool(queue, queues=[queue])"
)


def own_handles(queues: Iterable[cl.CommandQueue]) -> list[cl.CommandQueue]:
    """A handle of our own to each distinct queue."""
    handles = list(dict.fromkeys(map(own_handle, queues)))
    if len({(each.context, each.device) for each in handles}) > 1:
        # A driver moves whole regions between devices, under the other blocks' feet.
        raise TraceError("a pool's queues must share one context and device; make a pool for each")
    return handles


class Pool(DropInPool, PoolBase):
    """An ``allocator=`` for pyopencl, in place of ``pyopencl.tools.MemoryPool``.

    ``pool(size)`` gives a `pyopencl.Buffer`. Its block is reused once it is released or dropped,
    and no command, map or image can touch it any more, on any queue.

    Args:
        queue: names the context and the device.
        queues: more queues of that device. Naming them is optional: a freed block then waits for
            all of them, and none of them is ever made to wait for another.
        limit: the most bytes to hold: a number, text such as "2GiB", or None for no bound. An
            allocation beyond it raises `OutOfMemoryError`, which is a `pyopencl.MemoryError` too.
        debug: fill new and freed memory with 0xFF, guard the end of each buffer, and note where it
            was made. See `live_blocks` and `check`.
    """

    __module__ = "armalloc.opencl"
    _placement: Literal["auto", "device"] = "auto"

    def __init__(
        self,
        queue: cl.CommandQueue,
        queues: Iterable[cl.CommandQueue] | None = (),
        limit: int | str | None = None,
        *,
        debug: bool = False,
    ) -> None:
        if not isinstance(queues, Iterable | None):
            kind = type(queues).__name__
            raise TraceError(f"queues must be a list of command queues, not {kind}")
        named = list(queues or ())
        handles = own_handles([queue, *named])
        reuses = bool(named) or is_intercepted(handles[0].context)
        # Only the driver can keep memory for a queue that is unknown, and only its own memory.
        allocator = ClAllocator(handles[0], self._placement if reuses else "device")
        core = DeviceCore(
            partial(self._make_buffer, allocator),
            allocator.alignment,
            allocator.max_region_size,
            handles,
            len(handles) > 1 or is_out_of_order(handles[0]),
            reuses,
            checked_bound(limit, "limit"),
            debug,
        )
        self._start(core)
        self._allocate_from(core)
        if not reuses:
            warn_once(handles[0].device, _NAME_THE_QUEUES)
            self.stop_holding()

    @staticmethod
    def _make_buffer(allocator: ClAllocator, size: int) -> cl.Buffer:
        return allocator.make_region(size).buffer

    @property
    def _device_core(self) -> DeviceCore:
        return cast(DeviceCore, self._core)

    def _inspect_guards(self) -> None:
        self._device_core.inspect_guards()

    @property
    def active_blocks(self) -> int:
        """Buffers handed out and not yet freed."""
        return self._core.count()["active_blocks"]

    @property
    def held_blocks(self) -> int:
        """The number of holes and of blocks that wait. Neighbouring holes merge into one."""
        return self._core.count()["waiting_blocks"] + self._core.inspect_heap()["idle_blocks"]

    def free_held(self) -> None:
        """Give back every region that has no live block, as `trim` does."""
        self.trim()

    def stop_holding(self) -> None:
        """Trim, and from now on give back each region as soon as it is empty."""
        self._replayer.enabled = False
        self._core.stop_holding()
        self.trim()

    def bin_number(self, size: int) -> int:
        """The size class of a request of `size` bytes. Classes are at most 1/64 apart."""
        return self._device_core.bin_number(min(checked_count(size, "size"), MAX_SIZE))

    def alloc_size(self, bin_number: int) -> int:
        """The bytes that a request of a size class takes."""
        if checked_count(bin_number, "bin_number") > self.bin_number(MAX_SIZE):
            raise TraceError(f"there is no bin {bin_number}; take one from bin_number()")
        return self._device_core.alloc_size(bin_number)
