"""Decides, for each argument, between using it in place and copying it."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import cast

from armalloc.errors import MemoryImportError, StateError
from armalloc.memory._weak_values import WeakValues
from armalloc.runtime._execution.arguments import Argument, checked_names, fitted, named_ports
from armalloc.runtime._execution.carriers import DmaBufCarrier
from armalloc.runtime._execution.engine import Engine, Import
from armalloc.runtime._execution.ports import Port

_logger = logging.getLogger("armalloc")


class Importer:
    def __init__(self, engine: Engine, enabled: bool) -> None:
        self.enabled = enabled
        self.engine = engine
        # Ports and runs hold the imports. One memory has one import, whoever uses it.
        self._live: WeakValues[Hashable, Import] = WeakValues()
        self._reported: dict[str, object] = {}

    def find(self, argument: Argument) -> Import | None:
        """Return the argument's import, made now if need be, or None if it must be copied."""
        self.engine.admit(argument)
        carrier, port = argument.carrier, argument.port
        dma_buf = carrier.dma_buf if isinstance(carrier, DmaBufCarrier) else None
        if dma_buf is not None and (warning := dma_buf._size_warning(port.info)):
            self._report(f"{port}: {warning}")
        if not self.enabled and not self.engine.protected:
            return None
        try:
            if argument.overlaps and argument.port.is_output:
                raise MemoryImportError("it overlaps an input or another output")
            if argument.overlaps and self.engine.context is not None and dma_buf is None:
                # OpenCL leaves buffers over overlapping host memory undefined. A dma-buf may be
                # imported twice, and may not be copied by the host while OpenCL has it.
                raise MemoryImportError("it overlaps another input")
            key = argument.key, argument.port.info
            found = self._live.get(key)
            return found or self._live.setdefault(key, self.engine.new_import(argument))
        except MemoryImportError as error:
            if self.engine.protected:
                raise MemoryImportError(
                    f"protected {argument.port} cannot be used: {error}"
                ) from None
            if not argument.is_temporary:
                self._report(f"{argument.port} is copied, not imported: {error}")
            return None

    def _report(self, message: str) -> None:
        """Warn once, so that a loop does not flood the log."""
        mine = object()  # of threads that come at once, only one can leave its own
        is_news = self._reported.setdefault(message, mine) is mine
        _logger.log(logging.WARNING if is_news else logging.DEBUG, "%s", message)


class KeptImports:
    """The imports that `import_inputs` or `import_outputs` made. Each port holds its own."""

    def __init__(self, ports: dict[str, Port], kind: str, importers: Mapping[bool, Importer]):
        self._ports, self._kind, self._importers = ports, kind, importers

    def keep(self, given: Mapping[str, object]) -> list[str]:
        """Import ahead of time, and return the names that took. An error keeps none of them."""
        named = checked_names(self._ports, given, self._kind)
        arguments = [
            Argument(fitted(self._ports[n], memory), memory) for n, memory in named.items()
        ]
        taken = [
            (argument, found)
            for argument in arguments
            if (found := self._importers[argument.port.on_device].find(argument))
        ]
        for _, found in taken:
            found.lend_to_owner()
        for argument, found in taken:
            # An import serves every smaller shape at its address too.
            if argument.port.imports.setdefault(argument.key, found).nbytes <= found.nbytes:
                argument.port.imports[argument.key] = found
        return [argument.port.name for argument, _ in taken]

    def clear(self, names: Iterable[str] | None) -> None:
        if names is None:
            chosen = list(self._ports.values())
        else:
            many = isinstance(names, Iterable) and not isinstance(names, str)
            listed = list(names) if many else [cast(str, names)]
            chosen = named_ports(self._ports, listed, self._kind)
            for port in chosen:
                if not port.imports:
                    raise StateError(f"{port} has no import to clear")
        for importer in self._importers.values():
            importer.engine.drain()
        departures = [kept.departure() for port in chosen for kept in list(port.imports.values())]
        for port in chosen:
            port.imports.clear()
        for await_departure in departures:
            await_departure()
