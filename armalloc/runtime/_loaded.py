"""A network that is planned for its backends, and ready to run."""

import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsIndex

from numpy.typing import NDArray

from armalloc._checks import Uncopyable, checked_instance, checked_timeout
from armalloc.errors import StateError, TraceError
from armalloc.planning import BlobPlan, Plan, Trace, plan
from armalloc.runtime._arguments import Request, RequestReader, named_ports
from armalloc.runtime._backends.base import Backend, Backends
from armalloc.runtime._checks import Checks
from armalloc.runtime._compile import compile_network
from armalloc.runtime._compile.budget import Budget
from armalloc.runtime._compile.program import Program
from armalloc.runtime._compile.schedule import Target
from armalloc.runtime._context import Runner, StateBuffers
from armalloc.runtime._elementwise import ArithmeticCall
from armalloc.runtime._imports import Imports
from armalloc.runtime._managers import BaseMemoryManager
from armalloc.runtime._memory import NetworkMemory
from armalloc.runtime._network import Kernel, Layer, Network
from armalloc.runtime._ports import Port, ShapeCache
from armalloc.runtime._refills import RefillGuard
from armalloc.runtime._state import State
from armalloc.runtime._workers import Results, Workers, in_order

if TYPE_CHECKING:
    from typing_extensions import Self

_logger = logging.getLogger("armalloc")


class LoadedNetwork(Uncopyable):
    """A network that is planned and ready to run. `Runtime.load` makes it.

    Any number of threads may call `run`, `submit` and `map`. The first run takes the working
    memory, and `close` or the end of a `with` block gives it back.
    """

    def __init__(
        self,
        network: Network,
        named: Mapping[str, Backend],
        import_memory: bool,
        debug: bool,
        limit: int | None,
        reorder: bool,
    ) -> None:
        """`named` has the backends by their ids, and first the one for layers that name none."""
        self._backend_ids = list(named)
        backends = _by_side(named, debug)
        self._backend = backends.main
        target, budget = _target(named, backends, debug), _budget(self._backend, limit)
        self._program = program = compile_network(network, target, budget, reorder)
        cache = _shape_cache(program)
        # An input that both sides read has two ports. This keeps the last, which is the device's.
        self._inputs = {port.name: port for port in cache.largest.inputs}
        self._outputs = {port.name: port for port in cache.largest.outputs}
        self._imports = Imports(backends, import_memory)
        self._memory = NetworkMemory(
            program, backends, cache, self._imports, Checks(program, debug)
        )
        self._reader = RequestReader(cache, list(network._parameters))
        self._runner = Runner(self._reader, self._memory, program.starts_with_state)
        threads = self.memory_manager.num_pools if self._backend.allows_threads else 0
        self._workers = Workers(self._runner, threads)
        self._closes_when_idle = False
        try:
            self._memory.place_constants()
            self._state = self._memory.new_state()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views
            self._close_if_idle()
            raise
        self._default_buffers = self._state._buffers if program.initial_states else None

    def __repr__(self) -> str:
        layers = f"{self._program.layer_count:,} layer{'s' * (self._program.layer_count != 1)}"
        what = f"{type(self).__name__} of {layers} on {' and '.join(self._backend_ids)}"
        if self._memory.closed:
            return f"<{what}, closed>"
        count = self.memory_manager.num_pools
        pools = f"{count} pool{'s' * (count != 1)} of {self.pool_bytes:,} bytes"
        stages = "".join(f"; stage {body.tiling}" for body in self._program.bodies)
        return f"<{what}, with {pools}{stages}>"

    def report(self) -> str:
        """The stages, the pool's buffers, and the reason for each declined `inplace=True`."""
        trace = self.trace
        columns = trace.ids, trace.size.tolist()
        rows = [f"{size:>15,}  {name}" for name, size in zip(*columns, strict=True)]
        return "\n".join([repr(self)[1:-1], *rows, *self._program.declined_inplace])

    @property
    def memory_manager(self) -> BaseMemoryManager:
        """The manager of its pools. A layer's own group belongs on its `intra_layer_manager`."""
        return self._memory.manager

    @property
    def trace(self) -> Trace:
        """The lifetimes of the pool's buffers, with the backend's alignment."""
        return self.plan.trace

    @property
    def plan(self) -> Plan | BlobPlan:
        """Where each buffer lies in a pool. `plan.plot()` draws that, and the stages.

        Values that share a buffer in place are one row, named after them all, as "a = b". There
        "sqrt#1" is layer 1, ":0" is a first output, and "@336" is the byte at which a view starts.
        """
        manager = self.memory_manager
        placements = manager.inter_layer_manager.lifetime_manager._placements(manager.allocator)
        placement = placements.get(manager.inter_layer_group._hold.lifetimes.number)
        result = plan(manager.inter_layer_group.trace) if placement is None else placement.plan
        vars(result)["notes"] = tuple(self._program.declined_inplace)  # for its picture
        vars(result)["spans"] = tuple(
            (first, last + 1, f"stage {body.tiling}")
            for body, (first, last) in self._program.slots.times.items()
        )
        return result

    @property
    def pool_bytes(self) -> int:
        """The bytes of one pool, of which there are `num_pools`. Constants and state are extra."""
        self.memory_manager.finalize()
        return sum(manager.pool_bytes for manager in self.memory_manager._managers)

    @property
    def bytes_copied(self) -> int:
        """The bytes that the runtime has copied, in all runs so far."""
        return self._runner.bytes_copied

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

        Inputs and outputs may be arrays, buffers, DLPack objects, pyopencl Arrays or `DmaBuf`s.
        They are used in place where they can be, and copied otherwise. `inputs` holds the
        parameters too. `state` is one from `new_state`.

        It waits at most `timeout` seconds for the state and a pool, and then raises
        `PoolTimeoutError`. Wrong arguments raise `TraceError`, and a layer that fails `LayerError`.
        The state is then unchanged, and the network stays usable.
        """
        buffers = self._default_buffers if state is None else self._buffers_of(state)
        try:
            return self._runner.run(inputs, outputs, timeout, buffers)
        finally:
            if self._closes_when_idle:
                self._close_if_idle()

    def submit(
        self,
        inputs: Mapping[str, object],
        outputs: Mapping[str, object] | None = None,
        timeout: float | None = None,
        *,
        state: State | None = None,
    ) -> Future[Results]:
        """Start `run` on another thread, and return a `concurrent.futures.Future` of its outputs.

        Wrong arguments raise here. Leave the arrays alone until the future is done. Runs start in
        the order of the calls, `num_pools` at a time, and `timeout` counts from this call.
        """
        seconds = checked_timeout(timeout)
        return self._workers.submit(self._read(inputs, outputs, state), seconds)

    def map(
        self, frames: Iterable[Mapping[str, object]], *, state: State | None = None
    ) -> Iterator[Results]:
        """Run each dict of inputs in `frames`, and yield the outputs in the same order.

        It keeps `num_pools` runs in flight, and takes one more frame than that. When the iterator
        ends, fails or is dropped, runs that have not started are cancelled, and the rest awaited.

        Unless `frames` is a list, it may refill its buffers. So the first `num_pools` frames are
        copied, and after them each input that shares a buffer with a recent frame, as rows of one
        array do unless they are imported. If memory comes again only later, while a run still
        reads it, this raises `StateError`. Parameters are never copied.
        """
        if isinstance(frames, Mapping):
            raise TraceError("map() takes an iterable of dicts, one for each frame, not one dict")
        guard = None
        if type(frames) not in (list, tuple):  # a list runs no code that could refill a frame
            guard = RefillGuard(self._workers.count, self._backend.new_output, self._imports.report)
        read = partial(self._read, outputs=None, state=state)
        return in_order(read, iter(frames), guard, self._workers)

    def empty(
        self, name: str, shape: SupportsIndex | Sequence[SupportsIndex] | None = None
    ) -> NDArray[Any]:
        """A new array for an input or output, which is sure to be used in place.

        Where the shape changes from run to run, it is the largest unless `shape` is given.
        """
        (port,) = named_ports(self._outputs | self._inputs, [name], "input or output")
        if name in self._outputs and self._outputs[name].info != port.info:
            raise TraceError(f"an input and an output that differ are both named {name!r}")
        if self._backend.protected:
            raise StateError("protected mode refuses host access; pass protected DmaBufs")
        return self._backend.empty((port if shape is None else port.resized(shape)).info)

    def import_inputs(self, inputs: Mapping[str, object]) -> list[str]:
        """Do the driver's set-up for these arrays or dma-bufs once, rather than in each run.

        Returns the names that are taken in place. The memory is kept alive until
        `clear_imported_inputs`, and is still passed to `run`. A name may have several imports, as a
        ring of frames does.
        """
        return self._import_ahead(self._inputs, "input", inputs)

    def import_outputs(self, outputs: Mapping[str, object]) -> list[str]:
        """As `import_inputs`, for the memory that is passed as outputs."""
        return self._import_ahead(self._outputs, "output", outputs)

    def clear_imported_inputs(self, names: Iterable[str] | None = None) -> None:
        """Let go of every import under these names, or under all names."""
        self._imports.clear(self._inputs, "input", names)

    def clear_imported_outputs(self, names: Iterable[str] | None = None) -> None:
        """Let go of every output that was imported under these names, or under all names."""
        self._imports.clear(self._outputs, "output", names)

    def free_working_memory(self) -> None:
        """Give the pools back, until the next run. States stay. No run may be in progress."""
        self._free(None)

    def close(self) -> None:
        """Wait for the submitted runs, and give back all memory and all imports.

        No call of `run` may be in progress.
        """
        try:
            self._workers.join()
        except BaseException:  # Ctrl-C
            self._abort()
            raise
        self._free(self._clear_imports)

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
        else:
            self._abort()

    def _read(
        self,
        inputs: Mapping[str, object],
        outputs: Mapping[str, object] | None,
        state: State | None,
    ) -> Request:
        buffers = self._default_buffers if state is None else self._buffers_of(state)
        self._memory.require_open()
        return self._reader.read(inputs, outputs, buffers)

    def _abort(self) -> None:
        self._closes_when_idle = self._memory.closed = True
        self._workers.cancel_waiting()
        self._workers.join()
        self._close_if_idle()

    def _free(self, clear_imports: Any) -> None:
        if not self._memory.free(clear_imports):
            raise StateError("a run is in progress; wait for it before freeing memory")

    def _close_if_idle(self) -> None:
        """A failure is only logged, since it would replace the caller's exception or results."""
        try:
            if self._memory.free(self._clear_imports):
                self._closes_when_idle = False
        except Exception as error:  # as text, since a log may keep a traceback, and so the memory
            _logger.error("closing a network failed: %s", str(error))

    def _clear_imports(self) -> None:
        self.clear_imported_inputs()
        self.clear_imported_outputs()

    def _buffers_of(self, state: State) -> StateBuffers | None:
        """None if the network has no states, so that its runs need no order."""
        if checked_instance(state, State, "state")._program is not self._program:
            raise TraceError(
                "this state belongs to another network, or to another load of it; "
                "take one from this one's new_state()"
            )
        return None if self._default_buffers is None else state._buffers

    def _import_ahead(
        self, ports: dict[str, Port], kind: str, given: Mapping[str, object]
    ) -> list[str]:
        self._memory.require_open()
        taken = self._imports.keep(ports, kind, given)
        if self._memory.closed:  # by another thread, which may have missed these
            self._imports.clear(ports, kind, None)
            self._memory.require_open()
        return taken


def _by_side(named: Mapping[str, Backend], debug: bool) -> Backends:
    backends = Backends()
    for name, backend in named.items():
        if backends.setdefault(backend.on_device, backend) is not backend:
            raise TraceError(
                f"a network uses one backend on the host and one on a device, and {name!r} would "
                f"be a second; its layers name {list(named)}"
            )
    if backends.main.protected and (debug or False in backends):
        reason = "debug=True" if debug else "a layer on the host"
        raise StateError(f"protected memory refuses host access, which {reason} needs")
    return backends


def _target(named: Mapping[str, Backend], backends: Backends, debug: bool) -> Target:
    main, default = backends.main, next(iter(named.values()))

    def on_device(layer: Layer) -> bool:
        if isinstance(layer.function, Kernel):
            main.require_kernel(layer.name, layer.function.kernel)
            return True
        if layer.backend is None:
            return default.on_device and not isinstance(layer.function, ArithmeticCall)
        return named[layer.backend].on_device

    return Target(
        on_device,
        has_host=False in backends,
        has_device=True in backends,
        defaults_to_device=default.on_device,
        sub_buffer_alignment=main.sub_buffer_alignment,
        allows_inplace=not debug,
        allows_tile_sub_buffers=main.allows_tile_sub_buffers,
    )


def _budget(backend: Backend, limit: int | None) -> Budget:
    manager = backend.memory_manager
    return Budget(
        limit,
        manager.num_pools,
        pool_bytes=manager._planned_bytes,
        largest_buffer=manager.allocator.max_region_size,
        device_bytes=backend.device_bytes,
        may_cut=not backend.protected,
    )


def _shape_cache(program: Program) -> ShapeCache:
    inputs = [
        Port(name, slot.value, False, slot.number, slot.on_device)
        for name, slots in program.slots.inputs.items()
        for slot in slots
    ]
    outputs = [
        Port(name, program.outputs[name], True, slot.number, slot.on_device)
        for name, slot in program.slots.outputs.items()
    ]
    return ShapeCache(inputs, outputs, program.shapes.sizes_for)
