"""Decides, for each argument, between using it in place and copying it."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import cast

from armalloc.errors import MemoryImportError, StateError
from armalloc.memory._weak_values import WeakValues
from armalloc.runtime._adapters import DmaBufAdapter
from armalloc.runtime._arguments import Argument, checked_names, named_ports, port_for
from armalloc.runtime._backends.base import Backends, Import
from armalloc.runtime._ports import Port

_logger = logging.getLogger("armalloc")


class Imports:
    """The imports of one loaded network. Ports hold those that are kept, and runs the others."""

    def __init__(self, backends: Backends, enabled: bool) -> None:
        self.enabled, self._backends = enabled, backends
        self._live: WeakValues[Hashable, Import] = WeakValues()  # one memory has one import
        self._reported: dict[str, object] = {}

    def find(self, argument: Argument) -> Import | None:
        """Return the argument's import, made now if need be, or None if it must be copied."""
        port, adapter = argument.port, argument.adapter
        backend = self._backends[port.on_device]
        dma_buf = adapter.dma_buf if isinstance(adapter, DmaBufAdapter) else None
        if backend.protected != (dma_buf is not None and dma_buf.protected):
            raise StateError(
                f"{port} must be a protected DmaBuf: protected mode refuses host access"
                if backend.protected
                else f"{port} is protected; load the network with a protected allocator"
            )
        if not self.enabled and not backend.protected:
            return None
        try:
            if argument.overlaps and port.is_output:
                raise MemoryImportError("it overlaps an input or another output")
            if argument.overlaps and port.on_device and dma_buf is None:
                # OpenCL leaves buffers over overlapping host memory undefined. A dma-buf may be
                # imported twice, and may not be copied by the host while OpenCL has it.
                raise MemoryImportError("it overlaps another input")
            key = argument.key, port.info, port.on_device
            return self._live.get(key) or self._live.setdefault(key, backend.new_import(argument))
        except MemoryImportError as error:
            if backend.protected:
                raise MemoryImportError(f"protected {port} cannot be used: {error}") from None
            if not argument.is_made_by_runtime:
                self.report(f"{port} is copied, not imported: {error}")
            return None

    def keep(self, ports: dict[str, Port], kind: str, given: Mapping[str, object]) -> list[str]:
        """Import ahead of time, and return the names that took. An error keeps none of them."""
        named = checked_names(ports, given, kind)
        arguments = [Argument(port_for(ports[n], memory), memory) for n, memory in named.items()]
        taken = [(argument, found) for argument in arguments if (found := self.find(argument))]
        for _, found in taken:
            found.keep()
        for argument, found in taken:
            # An import serves every smaller shape at its address too.
            if argument.port.imports.setdefault(argument.key, found).nbytes <= found.nbytes:
                argument.port.imports[argument.key] = found
        return [argument.port.name for argument, _ in taken]

    def clear(self, ports: dict[str, Port], kind: str, names: Iterable[str] | None) -> None:
        if names is None:
            chosen = list(ports.values())
        else:
            many = isinstance(names, Iterable) and not isinstance(names, str)
            chosen = named_ports(ports, list(names) if many else [cast(str, names)], kind)
            for port in chosen:
                if not port.imports:
                    raise StateError(f"{port} has no import to clear")
        for backend in self._backends.values():
            backend.drain()
        releases = [kept.release_waiter() for p in chosen for kept in list(p.imports.values())]
        for port in chosen:
            port.imports.clear()
        for await_release in releases:
            await_release()

    def report(self, message: str) -> None:
        """Warn once, so that a loop does not flood the log."""
        mine = object()  # of threads that come at once, only one can leave its own
        is_news = self._reported.setdefault(message, mine) is mine
        _logger.log(logging.WARNING if is_news else logging.DEBUG, "%s", message)
