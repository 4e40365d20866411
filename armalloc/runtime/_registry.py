"""One runtime's backends, and their custom allocators."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from armalloc._checks import Uncopyable, checked_instance
from armalloc.errors import StateError, TraceError
from armalloc.memory._custom import ICustomAllocator
from armalloc.runtime._backends.backends import Backend, CpuAcc, GpuAcc

if TYPE_CHECKING:
    import pyopencl as cl

Factory = Callable[["cl.CommandQueue | None", "threading.RLock"], Backend]


class BackendRegistry(Uncopyable):
    """Backends by id. It starts with "CpuAcc" and "GpuAcc". Changes affect only later loads."""

    def __init__(self, queue: "cl.CommandQueue | None" = None) -> None:
        self._queue = queue
        self._layer_lock = threading.RLock()  # one for all OpenCL backends, which may share Kernels
        self._entries: dict[str, tuple[Factory, Backend]] = {}
        self.register("CpuAcc", CpuAcc)
        self.register("GpuAcc", GpuAcc)

    @property
    def backend_ids(self) -> list[str]:
        return list(self._entries)

    def register(self, backend_id: str, factory: Factory) -> None:
        """Add a backend, from a factory that `get_factory` returned."""
        if checked_instance(backend_id, str, "a backend's id") in self._entries:
            raise StateError(f"backend {backend_id!r} is already registered; deregister it first")
        if factory not in (CpuAcc, GpuAcc):
            raise TraceError(f"{factory!r} is no backend factory; take one from get_factory()")
        self._entries[backend_id] = (factory, factory(self._queue, self._layer_lock))

    def deregister(self, backend_id: str) -> None:
        """Remove a backend, if it is there, and its allocator with it."""
        self._entries.pop(backend_id, None)

    def get_factory(self, backend_id: str) -> Factory:
        return self._entry(backend_id)[0]

    def get_backend(self, backend_id: str) -> Backend:
        return self._entry(backend_id)[1]

    def register_allocator(self, backend_id: str, allocator: ICustomAllocator) -> None:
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

    def _entry(self, backend_id: str) -> tuple[Factory, Backend]:
        try:
            return self._entries[backend_id]
        except (KeyError, TypeError):
            raise TraceError(
                f"unknown backend {backend_id!r}; use one of {self.backend_ids}"
            ) from None
