"""The kinds of op. Each binds to a context and to one run's sizes, and gives a callable.

An op finds its memory in `context.memories`, by slot. `_compile/program.py` makes the ops.
Those of a stage are in `_tiles`.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from armalloc._tensor_info import TensorInfo
from armalloc.errors import LayerError
from armalloc.runtime._calls import LayerCall, view_of
from armalloc.runtime._network import Layer
from armalloc.runtime._results import Mistake, advice_for, as_outputs, require_ran
from armalloc.runtime._values import Value

Context = Any  # `_context.Context`, which this module may not import
BoundOp = Callable[[], object]


class Sizes(NamedTuple):
    """The shapes and offsets of values in one run. A value that is not listed has its largest."""

    infos: dict[Value, TensorInfo]
    offsets: dict[Value, int]
    input_shapes: tuple[tuple[int, ...], ...]  # of the resizable inputs

    def info(self, value: Value) -> TensorInfo:
        return self.infos.get(value, value.info)

    def offset(self, value: Value) -> int:
        return self.offsets.get(value, value._offset)


class Operand(NamedTuple):
    value: Value | None  # None for a parameter
    slot: int
    writable: bool = False
    is_fixed: bool = False  # whether the slot has the same memory in every run


class Op:
    @property
    def reads(self) -> list[Value]:
        """From these the checks learn which op is the last to read a value."""
        return []

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        """Only fixed slots have their memory yet. The others must be looked up in each call."""
        raise NotImplementedError

    def explain(self, error: Exception) -> None:
        """Raise a better error than `error`, which the bound op raised, if there is one."""


@dataclass
class Behaviour:
    """What a checked run saw a layer do, and later runs make up for."""

    # For a layer that returned arrays like its outputs: whether they must be copied there.
    returns_outputs: bool | None = None
    changes_arrays: bool = False  # it sets attributes of the pyopencl Arrays that it gets


@dataclass(eq=False)
class Compute(Op):
    """The user's own code. Its operands are the layer's inputs, outputs and scratch."""

    layer: Layer
    operands: list[Operand]
    on_device: bool
    behaviour: Behaviour = field(default_factory=Behaviour)

    @property
    def reads(self) -> list[Value]:
        return self.layer.tensor_inputs

    def explain(self, error: Exception) -> None:
        who = f"layer {self.layer.name!r}"
        if isinstance(error, Mistake):
            raise LayerError(f"{who} {error}") from None
        advice = advice_for(self.layer, self.on_device, error)
        raise LayerError(f"{who} raised {type(error).__name__}: {error}{advice}") from error


class LaunchKernel(Compute):
    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        launch: BoundOp = context.device.bind_kernel(self, context, sizes)
        return launch


class CallLayer(Compute):
    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        return LayerCall(self, context, sizes)

    @functools.cached_property
    def function(self) -> Callable[..., object]:
        function: Callable[..., object] = self.layer.function
        inner = function.func if isinstance(function, functools.partial) else function
        if (inner is np.maximum or inner is np.minimum) and len(self.layer.outputs) == 1:
            # NumPy 2.4 deprecates a positional output for these two.
            return lambda *arrays: function(*arrays[:-1], out=arrays[-1])
        return function

    def outputs_among(self, arguments: list[Any]) -> list[Any]:
        first = len(self.layer.inputs) + (1 if self.on_device else 0)  # the queue comes first
        return arguments[first : first + len(self.layer.outputs)]

    def take_result(self, result: object, arguments: list[Any], context: Context) -> bool:
        """Copy a layer's result to its outputs, if a checked run saw it return them.

        Returns false if the result is to be ignored, and so are later ones of its type.
        """
        require_ran(result)
        outputs = self.outputs_among(arguments)
        results = as_outputs(result, outputs)
        if results is None:
            if self.behaviour.returns_outputs:
                raise Mistake("returned no arrays that fit its outputs, as it did in its first run")
            return False
        if self.behaviour.returns_outputs is None:
            raise Mistake(
                "returned a new array, as it did not in its first run; "
                "it must write into its output, as with out[...] = result"
            )
        if self.behaviour.returns_outputs:
            for source, target in zip(results, outputs, strict=True):
                context.backends[self.on_device].copy_result(context.queue, source, target)
                context.bytes_copied += target.nbytes
        return self.behaviour.returns_outputs

    def note_returned_outputs(self) -> None:
        if not self.behaviour.returns_outputs:
            self.behaviour.returns_outputs = True
            logging.getLogger("armalloc").warning(
                "layer %r returns its result, which is copied; to spare that, write into its "
                "output, as with np.add(a, b, out=out)",
                self.layer.name,
            )


@dataclass(eq=False)
class Copy(Op):
    source: Operand
    target: Operand
    on_device: bool

    @property
    def reads(self) -> list[Value]:
        return [] if self.source.value is None else [self.source.value]

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        source, target = view_of(self.source, sizes), view_of(self.target, sizes)
        copy, memories = context.backends[self.on_device].copy, context.memories

        def run() -> None:
            copy(context.queue, memories[source.slot], source, memories[target.slot], target)
            context.bytes_copied += source.info.nbytes

        return run


@dataclass(eq=False)
class Allocate(Op):
    """Fills a temporary slot, until the run ends."""

    operand: Operand
    on_device: bool

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        view, backend = view_of(self.operand, sizes), context.backends[self.on_device]
        info = TensorInfo(view.offset + view.info.nbytes, np.uint8)

        def run() -> None:
            context.memories[view.slot] = backend.new_memory(info)

        return run


class HostMapping(NamedTuple):
    """Host layers' use of a slot that is on the device. They find it in `host_slot`.

    Shared memory is mapped. Other memory has a staging buffer, and only the listed values cross.
    """

    device_slot: int
    host_slot: int
    downloads: list[Value]
    uploads: list[Value]


@dataclass(eq=False)
class Map(Op):
    """Comes before each series of host layers, in a network that has a device."""

    mappings: list[HostMapping]

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        return functools.partial(self._run, context, sizes)

    def _run(self, context: Context, sizes: Sizes) -> None:
        # Even with nothing to map: a host layer may write bytes that a kernel has yet to read.
        context.wait()
        memories, device = context.memories, context.device
        for slot, host_slot, downloads, _ in self.mappings:
            context.mapped.append(memories[slot])
            memories[host_slot] = memories[slot].map(context.queue)
            for value in () if memories[slot].zero_copy else downloads:
                part = _part(memories[host_slot], value, sizes)
                device.download(context.queue, memories[slot], sizes.offset(value), part)
                context.bytes_copied += part.size


@dataclass(eq=False)
class Unmap(Op):
    """Comes after each series of host layers, and gives their memory back to the device."""

    mappings: list[HostMapping]

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        return functools.partial(self._run, context, sizes)

    def _run(self, context: Context, sizes: Sizes) -> None:
        memories, device = context.memories, context.device
        for slot, host_slot, _, uploads in self.mappings:
            for value in () if memories[slot].zero_copy else uploads:
                part = _part(memories[host_slot], value, sizes)
                device.write(context.queue, memories[slot], sizes.offset(value), part)
                context.bytes_copied += part.size
        context.unmap()


def _part(staging: Any, value: Value, sizes: Sizes) -> Any:
    return staging[sizes.offset(value) :][: sizes.info(value).nbytes]


class AwaitState(Op):
    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        wait: BoundOp = context.await_state
        return wait


class ClaimSpares(Op):
    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        claim: BoundOp = context.claim_spares
        return claim
