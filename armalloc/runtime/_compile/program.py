"""Turns a network's layers into a flat list of ops."""

import dataclasses
import itertools
from functools import partial

from armalloc.runtime._compile.bodies import Body, PendingOp
from armalloc.runtime._compile.schedule import PlacedLayer, Schedule, Target
from armalloc.runtime._compile.shapes import ShapeRules
from armalloc.runtime._compile.slots import Kind, Slot, Slots, uses_of
from armalloc.runtime._network import Kernel, Layer, Network, like_first
from armalloc.runtime._ops import (
    Allocate,
    AwaitState,
    CallLayer,
    ClaimSpares,
    Compute,
    Copy,
    HostMapping,
    LaunchKernel,
    Map,
    Op,
    Operand,
    Sizes,
    Unmap,
)
from armalloc.runtime._tiles.ops import LoadView
from armalloc.runtime._tiles.stage import RunStage, TileParameter
from armalloc.runtime._values import Parameter, Value


class Program:
    """A network, compiled: `ops` over `slots`, whose sizes follow `shapes`."""

    def __init__(
        self, network: Network, target: Target, untiled: Schedule, schedule: Schedule
    ) -> None:
        """`schedule` is `untiled`, with one layer in the place of each tiled stage."""
        self.slots = Slots(network, schedule, target)
        self.shapes = ShapeRules(untiled)
        self.bodies: list[Body] = [
            layer.function for layer, _ in schedule.layers if isinstance(layer.function, Body)
        ]
        self.outputs = schedule.outputs
        self.initial_states = dict(network._states)
        self.layer_count = len(network._layers)
        self.declined_inplace = [
            f"{layer.name} is not in place: {reason}"
            for layer, on_device in schedule.layers
            if layer.inplace and (reason := self.slots.why_not_inplace(layer, on_device))
        ]
        self.ops: list[Op] = []
        self._has_device = target.has_device
        # What replaces an in-place op in a run where its input and its output differ in size.
        self._out_of_place: dict[Compute, list[Op]] = {}
        self._host_slots: dict[Slot, Slot] = {}  # where host layers find a slot of the device
        self._made_on_host: dict[Value, HostMapping] = {}  # results in such slots
        self._transferred: set[Value] = set()
        self._add_ops(schedule.layers)
        self.tiled_slots = self._tiled_slots(schedule)

    def ops_for(self, sizes: Sizes) -> list[Op]:
        return _ops_for(self.ops, self._out_of_place, sizes)

    def _tiled_slots(self, schedule: Schedule) -> set[int]:
        """The slots that are only used tile by tile, so that any host array can fill them."""
        if not self.bodies:
            return set()
        tiled = set()
        # The uses that need a slot's usual memory, starting with outputs that are reshaped.
        others = [(v._root, True) for v in self.outputs.values() if v._root is not v]
        for placed in schedule.layers:
            if not isinstance(body := placed.layer.function, Body):
                others += uses_of(placed)
                continue
            for part, side in (body.reads | body.writes).items():
                tiled.add(self.slots.of(part.whole, side).number)
                if side and not part.cuts and part.tile in body.views:
                    others.append((part.whole, side))
        return tiled - {self.slots.of(*use).number for use in others}

    def _add_ops(self, layers: list[PlacedLayer]) -> None:
        """A run waits for its state, and takes spare buffers, only where it first uses them."""
        first_use: dict[Kind, int] = {}
        for position, placed in enumerate(layers):
            for use in uses_of(placed):
                first_use.setdefault(self.slots.of(*use).kind, position)
        reads_at = first_use.get(Kind.STATE, len(layers)) if self.slots.states else -1
        writes_at = first_use.get(Kind.SPARE, -1)
        self.starts_with_state = reads_at == 0

        def segment_of(position: int) -> tuple[bool, ...]:
            return layers[position].on_device, position >= reads_at, position >= writes_at

        for _, group in itertools.groupby(range(len(layers)), segment_of):
            positions = list(group)
            if positions[0] == reads_at:
                self.ops.append(AwaitState())
            if positions[0] == writes_at:
                self.ops.append(ClaimSpares())
            self.ops += self._segment([layers[at] for at in positions])
        if reads_at == len(layers):  # no layer reads the state, but the run still advances it
            self.ops.append(AwaitState())

    def _segment(self, layers: list[PlacedLayer]) -> list[Op]:
        """The ops of neighbouring layers on one side."""
        mappings: dict[Slot, HostMapping] = {}
        ops = [self._op(layer, on_device, mappings) for layer, on_device in layers]
        if self._has_device and not layers[0].on_device:
            return [Map(list(mappings.values())), *ops, Unmap(list(mappings.values()))]
        return ops

    def _stage(self, body: Body) -> Op:
        wholes = {
            part: self._operand(part.whole, side, part in body.writes, {})
            for part, side in (body.reads | body.writes).items()
        }
        segments = itertools.groupby(body.layers, lambda placed: placed.on_device)
        ops = [op for _, layers in segments for op in self._segment(list(layers))]
        parameters = [
            TileParameter(
                self.slots.parameters[given].number, self.slots.tile_parameters[own].number, like
            )
            for own, (given, like) in body.parameters.items()
        ]
        ops_for = partial(_ops_for, ops, self._out_of_place)
        return RunStage(
            body.tiling, ops_for, wholes, parameters, body.reductions, body.has_temporaries
        )

    def _op(self, layer: Layer, on_device: bool, mappings: dict[Slot, HostMapping]) -> Op:
        if isinstance(layer.function, Body):
            return self._stage(layer.function)
        operands = [self._operand(value, on_device, False, mappings) for value in layer.inputs]
        for value in layer.outputs + layer.scratch:
            operands.append(self._operand(value, on_device, True, mappings))
        if layer.function is None:
            return Copy(operands[0], operands[1], on_device)
        if isinstance(layer.function, PendingOp):
            tile_op = layer.function.make(layer.function.part, operands, on_device)
            if isinstance(tile_op, LoadView) and tile_op.part.tile in self.slots.fallbacks:
                tile_op.fallback = self.slots.fallbacks[tile_op.part.tile].number
            return tile_op
        kind = LaunchKernel if isinstance(layer.function, Kernel) else CallLayer
        op = kind(layer, operands, on_device)
        if layer.inplace and self.slots.why_not_inplace(layer, on_device) is None:
            first = layer.tensor_inputs[0]
            if layer.output_rule is not like_first and (first._varies or layer.outputs[0]._varies):
                self._out_of_place[op] = self._with_copied_input(op, first)
        return op

    def _with_copied_input(self, op: Compute, value: Value) -> list[Op]:
        position = next(at for at, each in enumerate(op.layer.inputs) if each is value)
        operands = op.operands.copy()
        slot = self.slots.add(Kind.TEMPORARY, value, op.on_device).number
        operands[position] = Operand(value, slot)
        target = Operand(value, slot, writable=True)
        copy = Copy(op.operands[position], target, op.on_device)
        return [Allocate(target, op.on_device), copy, dataclasses.replace(op, operands=operands)]

    def _operand(
        self,
        value: Value | Parameter,
        on_device: bool,
        written: bool,
        mappings: dict[Slot, HostMapping],
    ) -> Operand:
        """Where a layer finds `value`. If that takes a mapping or a transfer, this notes it."""
        if isinstance(value, Parameter):
            slot = self.slots.parameters.get(value) or self.slots.tile_parameters[value]
            return Operand(None, slot.number)
        slot = self.slots.of(value, on_device)
        if on_device and value._root in self._made_on_host:
            self._transfer(value, self._made_on_host[value._root].uploads)
        elif slot.on_device and not on_device:
            if slot not in self._host_slots:
                self._host_slots[slot] = self.slots.add(Kind.TEMPORARY, slot.value, False)
            host_slot = self._host_slots[slot]
            mapping = mappings.setdefault(slot, HostMapping(slot.number, host_slot.number, [], []))
            if written:
                self._made_on_host[value] = mapping
                if slot.kind is not Kind.POOL:
                    self._transfer(value, mapping.uploads)
            elif value._root not in self._made_on_host:
                self._transfer(value, mapping.downloads)
            slot = host_slot
        return Operand(value, slot.number, written, slot.is_fixed)

    def _transfer(self, value: Value, transfers: list[Value]) -> None:
        """A value crosses at most once: after the host makes it, or before the host reads it."""
        if value._root not in self._transferred and value._unreshaped not in self._transferred:
            self._transferred.add(value._unreshaped)
            transfers.append(value._unreshaped)


def _ops_for(ops: list[Op], out_of_place: dict[Compute, list[Op]], sizes: Sizes) -> list[Op]:
    """An in-place layer gets a copy of its input, if that now differs in size."""
    if not out_of_place:
        return ops
    replaced: dict[Op, list[Op]] = {
        op: others
        for op, others in out_of_place.items()
        if sizes.info(op.layer.tensor_inputs[0]).nbytes != sizes.info(op.layer.outputs[0]).nbytes
    }
    return [each for op in ops for each in replaced.get(op, [op])]
