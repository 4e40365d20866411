"""A network that is planned for one backend, and ready to run."""

import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from armalloc._checks import Uncopyable
from armalloc._planned.group import MemoryGroup
from armalloc._pool import PlannedPool, PoolManager
from armalloc.errors import PoolTimeoutError, StateError, TraceError
from armalloc.memory._storage import MappableView
from armalloc.planning import BlobPlan, Plan, Trace, plan
from armalloc.runtime._backends.host import Engine
from armalloc.runtime._execution.arguments import (
    Argument,
    Port,
    named_ports,
    read_arguments,
    results,
)
from armalloc.runtime._execution.importer import Importer
from armalloc.runtime._execution.schedule import Schedule
from armalloc.runtime._execution.workspace import Workspace, run_in
from armalloc.runtime._managers import BaseMemoryManager
from armalloc.runtime._network import Network, Value

if TYPE_CHECKING:
    from typing_extensions import Self

_DEADLOCK_CHECK_SECONDS = 0.01


class LoadedNetwork(Uncopyable):
    """What `Runtime.load` returns. Any number of threads may call `run`."""

    def __init__(self, network: Network, engine: Engine, import_memory: bool) -> None:
        self._engine = engine
        manager = engine.memory_manager
        group = manager.inter_layer_group
        self._schedule = Schedule(network, group, engine.copy_layer(), engine.context is not None)
        manager.finalize()
        self._importer = Importer(engine, import_memory)
        self._workspaces = [
            Workspace(engine, self._importer, self._schedule, engine.queue(index))
            for index in range(manager.num_pools)
        ]
        self._clones = [group.clone(engine.queue(i)) for i in range(1, manager.num_pools)]
        self._lender = PoolManager()  # has the workspaces while they have memory
        # One token, held to take or free memory. Unlike a lock, it refuses an allocator that
        # calls back into this network, where a lock would hang.
        self._gate = PoolManager()
        self._gate.register_pool(PlannedPool())
        self._closed = False
        self._constants: dict[Value, MappableView] = {}
        try:
            for value, data in network._constants.items():
                self._constants[value] = engine.new_view(value.info)
                engine.fill_constant(self._constants[value], data)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views
            self.close()
            raise

    @property
    def memory_manager(self) -> BaseMemoryManager:
        return self._engine.memory_manager

    @property
    def trace(self) -> Trace:
        """The lifetimes of intermediates and scratch, with the backend's alignment."""
        return self.plan.trace

    @property
    def plan(self) -> Plan | BlobPlan:
        manager = self.memory_manager
        placements = manager.inter_layer_manager.lifetime_manager._placements(manager.allocator)
        placement = placements.get(manager.inter_layer_group._hold.lifetimes.number)
        return plan(manager.inter_layer_group.trace) if placement is None else placement.plan

    @property
    def pool_bytes(self) -> int:
        """The working memory of one pool."""
        self.memory_manager.finalize()
        return sum(manager.pool_bytes for manager in self.memory_manager._managers)

    @property
    def bytes_copied(self) -> int:
        """The bytes of inputs and outputs that all runs so far have copied."""
        return sum(workspace.bytes_copied for workspace in self._workspaces)

    def run(
        self,
        inputs: Mapping[str, object],
        outputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run all layers, and return the outputs by name. Those not given are new arrays.

        It waits at most `timeout` seconds for a pool.
        """
        schedule = self._schedule
        arguments = read_arguments(
            schedule.inputs, inputs, schedule.outputs, outputs, self._engine.new_output
        )
        lock: Any = self._engine.layer_lock
        lend = self._lend_to_layer if lock and lock._is_owned() else self._lender._lend
        while not lend(run_in, arguments, timeout):
            self._gate._lend(self._take_working_memory, None, timeout)
        return results(arguments)

    def empty(self, name: str) -> NDArray[Any]:
        """A new array for an input or output, which is sure to be used in place."""
        inputs, outputs = self._schedule.inputs, self._schedule.outputs
        (port,) = named_ports(outputs | inputs, [name], "input or output")
        if name in outputs and outputs[name].info != port.info:
            raise TraceError(f"an input and an output that differ are both named {name!r}")
        if self._engine.protected:
            raise StateError("protected mode refuses host access; pass protected DmaBufs")
        return self._engine.empty(port.info)

    def import_inputs(self, inputs: Mapping[str, object]) -> list[str]:
        """Set up arrays for later runs, and keep them alive. Returns the names taken in place."""
        return self._keep(self._schedule.inputs, inputs, "input")

    def import_outputs(self, outputs: Mapping[str, object]) -> list[str]:
        """As `import_inputs`."""
        return self._keep(self._schedule.outputs, outputs, "output")

    def clear_imported_inputs(self, names: Iterable[str] | None = None) -> None:
        """Let go of every import under these names, or under all names."""
        self._importer.clear(self._schedule.inputs, names, "input")

    def clear_imported_outputs(self, names: Iterable[str] | None = None) -> None:
        """As `clear_imported_inputs`."""
        self._importer.clear(self._schedule.outputs, names, "output")

    def free_working_memory(self) -> None:
        """Give the pools back, until the next run. No run may be in progress."""
        self._gate._lend(self._free, False)

    def close(self) -> None:
        """Give back all memory, and all imports. No run may be in progress."""
        self._gate._lend(self._free, True)

    def __enter__(self) -> "Self":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise StateError("the network is closed; load it again")

    def _keep(self, ports: dict[str, Port], given: Mapping[str, object], kind: str) -> list[str]:
        self._require_open()
        taken = self._importer.keep(ports, given, kind)
        if self._closed:  # by another thread, which may have missed these
            self._importer.clear(ports, None, kind)
            self._require_open()
        return taken

    def _lend_to_layer(
        self, run: Callable[..., None], arguments: list[Argument], timeout: float | None
    ) -> bool:
        """Lend a pool to a run within a GpuAcc layer, which keeps other runs out of theirs."""
        start, pause = time.monotonic(), 0.0
        while True:
            try:
                return self._lender._lend(run, arguments, pause)
            except PoolTimeoutError:
                if all(workspace.needs_layer_lock for workspace in self._workspaces):
                    raise StateError(
                        "every pool is held by a run that waits for this layer to end, "
                        "so this would wait for ever; use more pools"
                    ) from None
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise
                pause = _DEADLOCK_CHECK_SECONDS

    def _take_working_memory(self, *_: object) -> None:
        self._require_open()
        if self._lender.num_pools:  # another thread was first
            return
        groups: list[MemoryGroup] = [self.memory_manager.inter_layer_group, *self._clones]
        try:
            for group in groups:  # Ctrl-C may have cut `_free` short
                group.release()
            self.memory_manager.acquire()
            for clone in self._clones:
                clone.acquire()
            for workspace, group in zip(self._workspaces, groups, strict=True):
                workspace.occupy(group, self._constants)
            self._lender._register(list(self._workspaces))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views
            self._free(None, False)
            raise

    def _free(self, _: object, for_good: bool) -> None:
        try:
            self._lender.clear_pools()
        except StateError:
            raise StateError("a run is in progress; wait for it before freeing memory") from None
        self._closed |= for_good  # first, so that no later failure leaves it half open
        for workspace in self._workspaces:
            workspace.vacate()
        for clone in self._clones:
            clone.release()
        if for_good:
            self._constants.clear()
            self.clear_imported_inputs()
            self.clear_imported_outputs()
        self.memory_manager.release()
        self._engine.settle()
