"""The runtime: it owns the backends, and loads networks onto them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from armalloc._checks import Uncopyable, checked_bytes, checked_instance
from armalloc.errors import StateError, TraceError
from armalloc.memory import MemorySource
from armalloc.memory._custom import ICustomAllocator
from armalloc.runtime._backends.base import Backend
from armalloc.runtime._elementwise import ArithmeticCall
from armalloc.runtime._loaded import LoadedNetwork
from armalloc.runtime._managers import MemoryAffinity
from armalloc.runtime._network import Kernel, Layer, Network
from armalloc.runtime._registry import BackendRegistry

if TYPE_CHECKING:
    import pyopencl as cl


class Runtime(Uncopyable):
    """Backends and their allocators. Runtimes share neither.

    GpuAcc runs on `queue`, or else on the device that PYOPENCL_CTX picks. With `protected_mode`,
    only backends that have a DMA_BUF_PROTECTED allocator load networks.

    `registry` is its `BackendRegistry`.
    """

    def __init__(
        self,
        custom_allocators: Mapping[str, ICustomAllocator] | None = None,
        queue: "cl.CommandQueue | None" = None,
        protected_mode: bool = False,
    ) -> None:
        self.registry = BackendRegistry(queue)
        self._protected_mode = protected_mode
        if custom_allocators is not None:
            checked_instance(custom_allocators, Mapping, "custom_allocators")
            for backend_id, allocator in custom_allocators.items():
                self.registry.register_allocator(backend_id, allocator)
                self._require_protection(backend_id)

    def __repr__(self) -> str:
        custom = self.registry.get_allocators()
        backends = [
            f"{name} (from a {type(custom[name]).__name__})" if name in custom else name
            for name in self.registry.backend_ids
        ]
        mode = ", in protected mode" * bool(self._protected_mode)
        return f"<{type(self).__name__} of {', '.join(backends) or 'no backend'}{mode}>"

    def load(
        self,
        network: Network,
        backend: str = "CpuAcc",
        num_pools: int = 1,
        import_memory: bool = True,
        affinity: MemoryAffinity | None = None,
        time_limit: float | None = None,
        *,
        reorder: bool = False,
        debug: bool = False,
        memory_limit: int | str | None = None,
    ) -> LoadedNetwork:
        """Plan `network` as it now stands, and place its constants.

        `num_pools` runs can proceed at once. Without `import_memory`, every input and output is
        copied. `affinity` is OFFSET where the memory allows. `time_limit` lets the planner search.
        With `reorder`, layers run in the order that needs the least memory.

        The first run checks the layers, and so does the first with a smaller shape. `debug` is
        slow: it checks every run, and more thoroughly.

        Layers with a halo run tile by tile, `num_pools` tiles at once: on the host where that is
        faster, and on a device where they must. `memory_limit`, in bytes or as "200MiB", bounds
        all pools together. If nothing fits, `OutOfMemoryError` gives the least limit that would.
        """
        checked_instance(network, Network, "network")
        limit = None if memory_limit is None else checked_bytes(memory_limit, "memory_limit")
        options = affinity, num_pools, time_limit
        backends = {backend: self._new_backend(backend, *options)}

        def add(name: str, layer: Layer) -> None:
            try:
                backends[name] = self._new_backend(name, *options)
            except (TraceError, StateError) as error:
                raise type(error)(f"layer {layer.name!r}: {error}") from None

        for layer in network._layers:
            if layer.backend is not None and layer.backend not in backends:
                add(layer.backend, layer)
        kernels = [layer for layer in network._layers if isinstance(layer.function, Kernel)]
        if kernels and not any(each.on_device for each in backends.values()):
            add("GpuAcc", kernels[0])
        arithmetic = [
            layer for layer in network._layers if isinstance(layer.function, ArithmeticCall)
        ]
        if arithmetic and all(each.on_device for each in backends.values()):
            add("CpuAcc", arithmetic[0])
        return LoadedNetwork(network, backends, import_memory, debug, limit, bool(reorder))

    def _new_backend(
        self, name: str, affinity: MemoryAffinity | None, num_pools: int, limit: float | None
    ) -> Backend:
        chosen = self.registry.get_backend(name)
        self._require_protection(name)
        return chosen._for_load(affinity, num_pools, limit)

    def _require_protection(self, backend_id: str) -> None:
        allocator = self.registry.get_allocators().get(backend_id)
        protects = (
            allocator is not None and allocator.memory_source is MemorySource.DMA_BUF_PROTECTED
        )
        if self._protected_mode and not protects:
            raise StateError(
                f"protected mode admits only DMA_BUF_PROTECTED allocators; {backend_id} has none"
            )
