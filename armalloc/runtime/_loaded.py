"""A network that is planned for its backends, and ready to run."""

import logging
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsIndex

from numpy.typing import NDArray

from armalloc._checks import Uncopyable, checked_instance, checked_timeout
from armalloc.errors import StateError, TraceError
from armalloc.planning import BlobPlan, Plan, Trace, plan
from armalloc.runtime._execution.arguments import Request, named_ports
from armalloc.runtime._execution.calls import Calls
from armalloc.runtime._execution.engine import Engine
from armalloc.runtime._execution.importer import Importer, KeptImports
from armalloc.runtime._execution.mistakes import ResultCheck, with_checks
from armalloc.runtime._execution.nesting import within_layer
from armalloc.runtime._execution.network_memory import NetworkMemory
from armalloc.runtime._execution.signature import read_requests
from armalloc.runtime._execution.state import State
from armalloc.runtime._execution.workspace import Workspace, run_in
from armalloc.runtime._managers import BaseMemoryManager
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._program.lowering import Target, copy
from armalloc.runtime._program.program import Program, Segment

if TYPE_CHECKING:
    from typing_extensions import Self

_logger = logging.getLogger("armalloc")


class LoadedNetwork(Uncopyable):
    """What `Runtime.load` returns. Any number of threads may call `run`."""

    def __init__(
        self,
        network: Network,
        engine: Engine,
        import_memory: bool,
        debug: bool = False,
        backends: Mapping[str, Engine] | None = None,
    ) -> None:
        """`engine` runs the layers that name no backend, and `backends` has the others'."""
        self._backends = dict(backends or {})
        engines = _engines_by_side(engine, self._backends, debug)
        self._engine = engines[max(engines)]
        on_device = {None: engine.on_device} | {n: e.on_device for n, e in self._backends.items()}
        program = Program(network, Target(on_device, self._engine.cut_alignment, not debug))
        self._program, self._layer_count = program, len(network._layers)
        self._layer_lock: Any = self._engine.layer_lock

        ports, reader = read_requests(program, engines)
        self._read_request = reader.read
        # Of an input's two ports, the device's comes last, and is the one to import ahead for.
        self._inputs = {port.name: port for port in ports.inputs}
        self._outputs = {port.name: port for port in ports.outputs}
        importers = {side: Importer(each, import_memory) for side, each in engines.items()}
        self._kept_inputs = KeptImports(self._inputs, "input", importers)
        self._kept_outputs = KeptImports(self._outputs, "output", importers)

        new_calls = _calls_maker(engines, debug)
        self._workspaces = [
            Workspace(program, importers, number, new_calls)
            for number in range(self._engine.memory_manager.num_pools)
        ]
        self._memory = NetworkMemory(program, engines, self._workspaces)
        self._lend: Callable[..., bool] = self._memory.lender._lend
        self._closes_when_idle = False
        try:
            self._memory.place_constants()
            self._state = self._memory.new_state()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views
            self._close_if_idle()
            raise
        self._state_of_runs = self._state if program.initial_states else None

    def __repr__(self) -> str:
        layers = f"{self._layer_count:,} layer{'s' * (self._layer_count != 1)}"
        what = f"{type(self).__name__} of {layers} on {' and '.join(self._backends)}"
        if self._memory.closed:
            return f"<{what}, closed>"
        count = len(self._workspaces)
        return f"<{what}, with {count} pool{'s' * (count != 1)} of {self.pool_bytes:,} bytes>"

    @property
    def memory_manager(self) -> BaseMemoryManager:
        return self._memory.manager

    @property
    def trace(self) -> Trace:
        """The lifetimes of the pool's buffers, with the backend's alignment."""
        return self.plan.trace

    @property
    def plan(self) -> Plan | BlobPlan:
        """Values that share a buffer in place are one row, named after them all."""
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
        """The bytes that the runtime has copied, in all runs so far."""
        return sum(workspace.bytes_copied for workspace in self._workspaces)

    @property
    def state(self) -> State:
        """The state of the runs that are given none."""
        return self._state

    def new_state(self) -> State:
        """Another stream's state, at the initial values. Pass it to `run`."""
        return self._memory.new_state()

    def run(
        self,
        inputs: Mapping[str, object],
        outputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
        *,
        state: State | None = None,
    ) -> dict[str, Any]:
        """Run all layers, and return the outputs by name. Those not given are new arrays.

        `inputs` holds the parameters too. It waits at most `timeout` seconds for its turn on the
        state, and for a pool.
        """
        state = self._state_of_runs if state is None else self._checked_state(state)
        request = self._read_request(inputs, outputs, state)
        try:
            if self._layer_lock is not None and self._layer_lock._is_owned():
                within_layer(partial(self._run, request), timeout, self._workspaces, state)
            elif state is not None or not self._lend(run_in, request, timeout):
                self._run(request, timeout)
        finally:
            if self._closes_when_idle:
                self._close_if_idle()
        return request.results

    def empty(
        self, name: str, shape: SupportsIndex | Sequence[SupportsIndex] | None = None
    ) -> NDArray[Any]:
        """A new array for an input or output, which is sure to be used in place.

        Where the shape changes from run to run, it is the largest unless `shape` is given.
        """
        (port,) = named_ports(self._outputs | self._inputs, [name], "input or output")
        if name in self._outputs and self._outputs[name].info != port.info:
            raise TraceError(f"an input and an output that differ are both named {name!r}")
        if self._engine.protected:
            raise StateError("protected mode refuses host access; pass protected DmaBufs")
        return self._engine.empty((port if shape is None else port.resized(shape)).info)

    def import_inputs(self, inputs: Mapping[str, object]) -> list[str]:
        """Set up arrays for later runs, and keep them alive. Returns the names taken in place."""
        return self._keep(self._kept_inputs, inputs)

    def import_outputs(self, outputs: Mapping[str, object]) -> list[str]:
        """As `import_inputs`."""
        return self._keep(self._kept_outputs, outputs)

    def clear_imported_inputs(self, names: Iterable[str] | None = None) -> None:
        """Let go of every import under these names, or under all names."""
        self._kept_inputs.clear(names)

    def clear_imported_outputs(self, names: Iterable[str] | None = None) -> None:
        """As `clear_imported_inputs`."""
        self._kept_outputs.clear(names)

    def free_working_memory(self) -> None:
        """Give the pools back, until the next run. States stay. No run may be in progress."""
        self._memory.free_pools()

    def close(self) -> None:
        """Give back all memory, and all imports. No run may be in progress."""
        self._memory.close(self._let_imports_go)

    def __enter__(self) -> "Self":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """After an exception, runs in progress are no error: the last to end frees the memory."""
        if kind is None:
            self.close()
            return
        self._closes_when_idle = self._memory.closed = True
        self._lend = lambda *_: False  # so that new runs ask for pools, and are refused
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """A failure is only logged, since it would replace the caller's exception or results."""
        try:
            if self._memory.close_if_idle(self._let_imports_go):
                self._closes_when_idle = False
        except Exception as error:  # as text, since a log may keep a traceback, and so the memory
            _logger.error("closing a network failed: %s", str(error))

    def _let_imports_go(self) -> None:
        self.clear_imported_inputs()
        self.clear_imported_outputs()

    def _checked_state(self, state: State) -> State | None:
        """None if the network has no states, so that its runs need not take turns."""
        if checked_instance(state, State, "state")._program is not self._program:
            raise TraceError(
                "this state belongs to another network, or to another load of it; "
                "take one from this one's new_state()"
            )
        return None if self._state_of_runs is None else state

    def _keep(self, kept: KeptImports, given: Mapping[str, object]) -> list[str]:
        self._memory.require_open()
        taken = kept.keep(given)
        if self._memory.closed:  # by another thread, which may have missed these
            kept.clear(None)
            self._memory.require_open()
        return taken

    def _run(self, request: Request, timeout: float | None) -> None:
        """The state comes before the pool, so that runs which wait for one state hold no pool."""
        if (state := request.state) is None:
            self._run_in_pool(request, timeout, None)
        else:
            start = None if timeout is None else time.monotonic()
            state._turns.advance(state._memories, self._run_in_pool, request, timeout, start)

    def _run_in_pool(self, request: Request, timeout: float | None, start: float | None) -> None:
        if start is not None:
            timeout = max(checked_timeout(timeout) - (time.monotonic() - start), 0)
        while not self._lend(run_in, request, timeout):
            self._memory.take_pools(timeout)


def _engines_by_side(main: Engine, backends: dict[str, Engine], debug: bool) -> dict[bool, Engine]:
    """The host's engine under False, and the device's under True."""
    engines = {main.on_device: main}
    for name, engine in backends.items():
        if engines.setdefault(engine.on_device, engine) is not engine:
            raise TraceError(
                f"a network uses one backend on the host and one on a device, and {name!r} would "
                f"be a second; its layers name {list(backends)}"
            )
    if engines[max(engines)].protected and (debug or False in engines):
        reason = "debug=True" if debug else "a layer on the host"
        raise StateError(f"protected memory refuses host access, which {reason} needs")
    return engines


def _calls_maker(engines: Mapping[bool, Engine], debug: bool) -> Callable[[Segment], Calls]:
    check_result = ResultCheck()

    def function_of(layer: Layer, engine: Engine) -> Callable[..., object]:
        if layer.function is copy:
            return engine.copy_layer()
        return with_checks(layer, engine) if debug else layer.function

    def new_calls(segment: Segment) -> Calls:
        engine = engines[segment.on_device]
        calls = [(layer, function_of(layer, engine), operands) for layer, operands in segment.calls]
        return Calls(calls, check_result)

    return new_calls
