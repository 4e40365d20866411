"""One runtime's backends, and their custom allocators."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from armalloc._checks import Uncopyable, checked_instance
from armalloc.errors import StateError, TraceError
from armalloc.memory import HostAllocator, IAllocator
from armalloc.memory._custom import CustomAllocatorWrapper, ICustomAllocator
from armalloc.runtime._backends.base import Backend
from armalloc.runtime._backends.host import HostBackend
from armalloc.runtime._managers import MemoryAffinity, NeonMemoryManager

if TYPE_CHECKING:
    import pyopencl as cl

    from armalloc.opencl import ClAllocator


class RegisteredBackend(ABC):
    """A backend as the registry has it. Only `use_custom_memory_allocator` is public."""

    def __init__(self, queue: "cl.CommandQueue | None") -> None:
        self._custom_allocator: ICustomAllocator | None = None

    def use_custom_memory_allocator(self, allocator: ICustomAllocator) -> None:
        """Take all memory of networks loaded from now on from `allocator`."""
        self._wrap(allocator)  # raises if it does not suit
        self._custom_allocator = allocator

    @abstractmethod
    def _wrap(self, custom: ICustomAllocator) -> IAllocator: ...

    @abstractmethod
    def _for_load(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Backend: ...


class CpuAcc(RegisteredBackend):
    """Layers are NumPy functions."""

    def _wrap(self, custom: ICustomAllocator) -> IAllocator:
        return CustomAllocatorWrapper(custom)

    def _for_load(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Backend:
        custom = self._custom_allocator
        allocator = HostAllocator() if custom is None else self._wrap(custom)
        affinity = MemoryAffinity.OFFSET if affinity is None else affinity
        return HostBackend(NeonMemoryManager(allocator, affinity, num_pools, time_limit))


class GpuAcc(RegisteredBackend):
    """Layers enqueue OpenCL work. It loads pyopencl only once it is given a queue, or used."""

    def __init__(self, queue: "cl.CommandQueue | None") -> None:
        super().__init__(queue)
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

    def _for_load(
        self, affinity: MemoryAffinity | None, num_pools: int, time_limit: float | None
    ) -> Backend:
        from armalloc.opencl import ClAllocator
        from armalloc.runtime._backends.opencl import ClBackend

        custom = self._custom_allocator
        allocator = ClAllocator(self._queue) if custom is None else self._wrap(custom)
        return ClBackend(allocator, affinity, num_pools, time_limit)


Factory = Callable[["cl.CommandQueue | None"], RegisteredBackend]


class BackendRegistry(Uncopyable):
    """Backends by id. It starts with "CpuAcc" and "GpuAcc". Changes affect only later loads."""

    def __init__(self, queue: "cl.CommandQueue | None" = None) -> None:
        self._queue = queue
        self._entries: dict[str, tuple[Factory, RegisteredBackend]] = {}
        self.register("CpuAcc", CpuAcc)
        self.register("GpuAcc", GpuAcc)

    @property
    def backend_ids(self) -> list[str]:
        """The names that `load` and `add_layer` take as a backend."""
        return list(self._entries)

    def register(self, backend_id: str, factory: Factory) -> None:
        """Add a backend, from a factory that `get_factory` returned."""
        if checked_instance(backend_id, str, "a backend's id") in self._entries:
            raise StateError(f"backend {backend_id!r} is already registered; deregister it first")
        if factory not in (CpuAcc, GpuAcc):
            raise TraceError(f"{factory!r} is no backend factory; take one from get_factory()")
        self._entries[backend_id] = (factory, factory(self._queue))

    def deregister(self, backend_id: str) -> None:
        """Remove a backend, if it is there, and its allocator with it."""
        self._entries.pop(backend_id, None)

    def get_factory(self, backend_id: str) -> Factory:
        """What `register` takes to add another backend of this kind."""
        return self._entry(backend_id)[0]

    def get_backend(self, backend_id: str) -> RegisteredBackend:
        """The backend, whose `use_custom_memory_allocator` replaces its allocator."""
        return self._entry(backend_id)[1]

    def register_allocator(self, backend_id: str, allocator: ICustomAllocator) -> None:
        """Let later loads take their memory from `allocator`. A backend has at most one."""
        backend = self.get_backend(backend_id)
        checked_instance(allocator, ICustomAllocator, f"the custom allocator for {backend_id}")
        if backend._custom_allocator is not None:
            raise StateError(
                f"backend {backend_id!r} already has an allocator; deregister it first"
            )
        backend.use_custom_memory_allocator(allocator)

    def deregister_allocator(self, backend_id: str) -> None:
        """Remove a backend's allocator, if it has one."""
        if entry := self._entries.get(backend_id):
            entry[1]._custom_allocator = None

    def get_allocators(self) -> dict[str, ICustomAllocator]:
        """A new dict of the custom allocators, by backend."""
        found = {name: entry[1]._custom_allocator for name, entry in self._entries.copy().items()}
        return {name: allocator for name, allocator in found.items() if allocator is not None}

    def _entry(self, backend_id: str) -> tuple[Factory, RegisteredBackend]:
        try:
            return self._entries[backend_id]
        except (KeyError, TypeError):
            raise TraceError(
                f"unknown backend {backend_id!r}; use one of {self.backend_ids}"
            ) from None
