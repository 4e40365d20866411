"""One pool of a loaded network, with its queue and its layers' prepared arguments."""

from collections.abc import Callable
from typing import Any

from armalloc._group import MemoryGroup
from armalloc._pool import Pool
from armalloc._storage import MappableView
from armalloc.runtime._arguments import Argument, Port, bind_host_arrays, unbind
from armalloc.runtime._engine import Engine, Import
from armalloc.runtime._importer import Importer
from armalloc.runtime._network import Value
from armalloc.runtime._program import Program
from armalloc.runtime._schedule import QUEUE_SLOT, Schedule


class Workspace(Pool):
    """A Pool only so that a PoolManager can lend it, to one run at a time."""

    def __init__(self, engine: Engine, importer: Importer, schedule: Schedule, queue: Any) -> None:
        self.bytes_copied = 0
        self._engine = engine
        self._importer = importer
        self._schedule = schedule
        self._queue = queue
        self._binds_directly = engine.on_host and importer.enabled
        self._slots: list[Any] = [None] * schedule.slot_count
        self._program = Program(schedule.steps, self._slots)
        self._staging: dict[Port, MappableView] = {}  # made when a port first needs a copy

    def occupy(self, group: MemoryGroup, constants: dict[Value, MappableView]) -> None:
        """Prepare the layers' arguments in the pool that `group` holds."""
        self._slots[QUEUE_SLOT] = self._queue
        views = {value: group[tensor]._view() for value, tensor in self._schedule.tensors.items()}
        for value, view in (constants | views).items():
            self._bind(self._schedule.slot_of[value], self._engine.operands(view, self._queue))

    def vacate(self) -> None:
        self._slots[:] = [None] * len(self._slots)
        self._staging.clear()

    def run(self, arguments: list[Argument]) -> None:
        try:
            others = bind_host_arrays(arguments, self._slots) if self._binds_directly else arguments
            if others:
                departures = self._run_with(others)
            else:
                departures = []
                self._engine.execute(self._program, self._queue)
            self.bytes_copied += self._schedule.bytes_copied
        finally:
            unbind(arguments, self._slots)
        # The caller may free its memory as soon as `run` returns.
        for await_departure in departures:
            await_departure()

    def _run_with(self, arguments: list[Argument]) -> list[Callable[[], None]]:
        engine, queue = self._engine, self._queue
        imports = [(argument, self._importer.find(argument)) for argument in arguments]
        begun: list[tuple[Argument, Import]] = []
        idle = False
        try:
            for argument, found in imports:
                if found is None:
                    self._stage(argument)
                else:
                    self._bind(argument.port.slot, found.begin(argument, queue))
                    begun.append((argument, found))
            engine.execute(self._program, queue)
            idle = True
        except Exception:
            idle = True  # only Ctrl-C leaves the queue running
            raise
        finally:
            for argument, found in begun:
                found.end(queue, idle, argument.port.is_output)
        for argument, found in imports:
            if found is None and argument.port.is_output:
                engine.copy_out(self._staging[argument.port], argument, queue)
                self.bytes_copied += argument.port.info.nbytes
        return [found.departure() for _, found in begun]

    def _stage(self, argument: Argument) -> None:
        port = argument.port
        if port not in self._staging:
            self._staging[port] = self._engine.new_view(port.info)
        if not port.is_output:
            self._engine.copy_in(argument, self._staging[port], self._queue)
            self.bytes_copied += port.info.nbytes
        self._bind(port.slot, self._engine.operands(self._staging[port], self._queue))

    def _bind(self, slot: int, operands: tuple[Any, Any]) -> None:
        self._slots[slot], self._slots[slot + 1] = operands
