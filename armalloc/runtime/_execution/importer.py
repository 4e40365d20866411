"""Decides, for each argument, between using it in place and copying it."""

import logging
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import cast

from armalloc.errors import MemoryImportError, StateError
from armalloc.runtime._backends.host import Engine, Import
from armalloc.runtime._execution.arguments import Argument, Port, checked_names, named_ports
from armalloc.runtime._execution.carriers import DmaBufCarrier

_logger = logging.getLogger("armalloc")


class Importer:
    def __init__(self, engine: Engine, enabled: bool) -> None:
        self.enabled = enabled
        self._engine = engine
        # Ports and runs hold the imports. One memory has one import, whoever uses it.
        self._live: weakref.WeakValueDictionary[Hashable, Import] = weakref.WeakValueDictionary()
        self._reported: set[str] = set()

    def find(self, argument: Argument) -> Import | None:
        """Return the argument's import, made now if need be, or None if it must be copied."""
        self._engine.admit(argument)
        carrier, port = argument.carrier, argument.port
        dma_buf = carrier.dma_buf if isinstance(carrier, DmaBufCarrier) else None
        if dma_buf is not None and (warning := dma_buf._size_warning(port.info)):
            self._report(f"{port}: {warning}")
        if not self.enabled and not self._engine.protected:
            return None
        try:
            if argument.overlaps and argument.port.is_output:
                raise MemoryImportError("it overlaps an input or another output")
            if argument.overlaps and self._engine.context is not None and dma_buf is None:
                # OpenCL leaves buffers over overlapping host memory undefined. A dma-buf may be
                # imported twice, and may not be copied by the host while OpenCL has it.
                raise MemoryImportError("it overlaps another input")
            key = argument.key, argument.port.info
            found = self._live.get(key)
            return found or self._live.setdefault(key, self._engine.new_import(argument))
        except MemoryImportError as error:
            if self._engine.protected:
                raise MemoryImportError(
                    f"protected {argument.port} cannot be used: {error}"
                ) from None
            if not argument.is_fresh:
                self._report(f"{argument.port} is copied, not imported: {error}")
            return None

    def keep(self, ports: dict[str, Port], given: Mapping[str, object], kind: str) -> list[str]:
        """Import ahead of time, and return the names that took. An error keeps none of them."""
        named = checked_names(ports, given, kind)
        arguments = [Argument(ports[name], memory) for name, memory in named.items()]
        taken = [(argument, found) for argument in arguments if (found := self.find(argument))]
        for _, found in taken:
            found.lend_to_owner()
        for argument, found in taken:
            argument.port.imports[argument.key] = found
        return [argument.port.name for argument, _ in taken]

    def clear(self, ports: dict[str, Port], names: Iterable[str] | None, kind: str) -> None:
        if names is None:
            chosen = list(ports.values())
        else:
            many = isinstance(names, Iterable) and not isinstance(names, str)
            chosen = named_ports(ports, list(names) if many else [cast(str, names)], kind)
            for port in chosen:
                if not port.imports:
                    raise StateError(f"{port} has no import to clear")
        self._engine.drain()
        departures = [kept.departure() for port in chosen for kept in list(port.imports.values())]
        for port in chosen:
            port.imports.clear()
        for await_departure in departures:
            await_departure()

    def _report(self, message: str) -> None:
        """Warn once, so that a loop does not flood the log."""
        _logger.log(logging.DEBUG if message in self._reported else logging.WARNING, "%s", message)
        self._reported.add(message)
