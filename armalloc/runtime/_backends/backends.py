"""The two backends. But for `use_custom_memory_allocator`, their interface is private."""

import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from armalloc.memory import HostAllocator, IAllocator
from armalloc.memory._custom import CustomAllocatorWrapper, ICustomAllocator
from armalloc.runtime._backends.host import HostEngine
from armalloc.runtime._execution.engine import Engine
from armalloc.runtime._managers import MemoryAffinity, NeonMemoryManager

if TYPE_CHECKING:
    import pyopencl as cl

    from armalloc.opencl import ClAllocator


class Backend(ABC):
    def __init__(self, queue: "cl.CommandQueue | None", layer_lock: "threading.RLock") -> None:
        self._custom_allocator: ICustomAllocator | None = None

    def use_custom_memory_allocator(self, allocator: ICustomAllocator) -> None:
        """Take all memory of networks loaded from now on from `allocator`."""
        self._wrap(allocator)  # raises if it does not suit
        self._custom_allocator = allocator

    @abstractmethod
    def _wrap(self, custom: ICustomAllocator) -> IAllocator: ...

    @abstractmethod
    def _new_engine(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Engine: ...


class CpuAcc(Backend):
    """Layers are NumPy functions."""

    def _wrap(self, custom: ICustomAllocator) -> IAllocator:
        return CustomAllocatorWrapper(custom)

    def _new_engine(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Engine:
        custom = self._custom_allocator
        allocator = HostAllocator() if custom is None else self._wrap(custom)
        affinity = MemoryAffinity.OFFSET if affinity is None else affinity
        return HostEngine(NeonMemoryManager(allocator, affinity, num_pools, time_limit))


class GpuAcc(Backend):
    """Layers enqueue OpenCL work. It loads pyopencl only once it is given a queue, or used."""

    def __init__(self, queue: "cl.CommandQueue | None", layer_lock: "threading.RLock") -> None:
        super().__init__(queue, layer_lock)
        self._layer_lock = layer_lock
        self._queue_lock = threading.Lock()  # so that two first loads share one context
        self._own_queue = None
        if queue is not None:
            from armalloc.opencl._driver.device import in_order_handle

            self._own_queue = in_order_handle(queue)

    @property
    def _queue(self) -> "cl.CommandQueue":
        from armalloc.opencl._driver.device import default_queue

        with self._queue_lock:
            if self._own_queue is None:
                self._own_queue = default_queue()
            return self._own_queue

    def _wrap(self, custom: ICustomAllocator) -> "ClAllocator":
        from armalloc.opencl import ClCustomAllocatorWrapper

        return ClCustomAllocatorWrapper(custom, self._queue)

    def _new_engine(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Engine:
        from armalloc.opencl import ClAllocator
        from armalloc.runtime._backends.opencl import ClEngine

        custom = self._custom_allocator
        allocator = ClAllocator(self._queue) if custom is None else self._wrap(custom)
        return ClEngine(allocator, self._layer_lock, affinity, num_pools, time_limit)
