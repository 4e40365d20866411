"""Turns a network's layers into a flat list of ops."""

import dataclasses
import itertools

from armalloc.runtime._compile.copies import PlacedLayer, Target, add_copies
from armalloc.runtime._compile.shapes import ShapeRules
from armalloc.runtime._compile.slots import Kind, Slot, Slots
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
from armalloc.runtime._values import Parameter, Value


class Program:
    """A network, compiled: `ops` over `slots`, whose sizes follow `shapes`."""

    def __init__(self, network: Network, target: Target) -> None:
        schedule = add_copies(network, target)
        self.slots = Slots(network, schedule, target)
        self.shapes = ShapeRules(schedule)
        self.outputs = schedule.outputs
        self.initial_states = dict(network._states)
        self.layer_count = len(network._layers)
        self.declined_inplace = [
            f"{layer.name} is not in place: {reason}"
            for layer, on_device in schedule.layers
            if layer.inplace and (reason := self.slots.why_not_inplace(layer, on_device))
        ]
        self.ops: list[Op] = []
        self._has_device = max(target.sides)
        self._separated: dict[Compute, list[Op]] = {}  # what replaces an in-place op, where needed
        self._host_slots: dict[Slot, Slot] = {}  # where host layers find a slot of the device
        self._made_on_host: dict[Value, HostMapping] = {}  # results in such slots
        self._transferred: set[Value] = set()
        self._add_ops(schedule.layers)

    def ops_for(self, sizes: Sizes) -> list[Op]:
        """An in-place layer gets a copy of its input, if that now differs in size."""
        if not self._separated:
            return self.ops
        replaced: dict[Op, list[Op]] = {
            op: ops
            for op, ops in self._separated.items()
            if sizes.info(op.layer.tensor_inputs[0]).nbytes
            != sizes.info(op.layer.outputs[0]).nbytes
        }
        return [each for op in self.ops for each in replaced.get(op, [op])]

    def _add_ops(self, layers: list[PlacedLayer]) -> None:
        """A run waits for its state, and takes spare buffers, only where it first uses them."""
        first_use: dict[Kind, int] = {}
        for position, (layer, on_device) in enumerate(layers):
            for value in (*layer.tensor_inputs, *layer.outputs):
                first_use.setdefault(self.slots.of(value, on_device).kind, position)
        reads_at = first_use.get(Kind.STATE, len(layers)) if self.slots.states else -1
        writes_at = first_use.get(Kind.SPARE, -1)
        self.starts_with_state = reads_at == 0

        def segment_of(position: int) -> tuple[bool, ...]:
            return layers[position].on_device, position >= reads_at, position >= writes_at

        for (on_device, *_), group in itertools.groupby(range(len(layers)), segment_of):
            positions = list(group)
            self.ops += [AwaitState()] * (positions[0] == reads_at)
            self.ops += [ClaimSpares()] * (positions[0] == writes_at)
            mappings: dict[Slot, HostMapping] = {}
            ops = [self._op(layers[at].layer, on_device, mappings) for at in positions]
            if self._has_device and not on_device:
                ops = [Map(list(mappings.values())), *ops, Unmap(list(mappings.values()))]
            self.ops += ops
        self.ops += [AwaitState()] * (reads_at == len(layers))

    def _op(self, layer: Layer, on_device: bool, mappings: dict[Slot, HostMapping]) -> Op:
        operands = [self._operand(value, on_device, False, mappings) for value in layer.inputs]
        for value in layer.outputs + layer.scratch:
            operands.append(self._operand(value, on_device, True, mappings))
        if layer.function is None:
            return Copy(operands[0], operands[1], on_device)
        kind = LaunchKernel if isinstance(layer.function, Kernel) else CallLayer
        op = kind(layer, operands, on_device)
        if layer.inplace and self.slots.why_not_inplace(layer, on_device) is None:
            first = layer.tensor_inputs[0]
            if layer.output_rule is not like_first and (first._varies or layer.outputs[0]._varies):
                self._separated[op] = self._with_copied_input(op, first)
        return op

    def _with_copied_input(self, op: Compute, value: Value) -> list[Op]:
        position, operands = op.layer.inputs.index(value), op.operands.copy()
        slot = self.slots.add(Kind.TEMPORARY, value, op.on_device).number
        operands[position] = Operand(value, slot, False, False)
        target = Operand(value, slot, True, False)
        copy = Copy(op.operands[position], target, op.on_device)
        return [Allocate(target, op.on_device), copy, dataclasses.replace(op, operands=operands)]

    def _operand(
        self,
        value: Value | Parameter,
        on_device: bool,
        written: bool,
        mappings: dict[Slot, HostMapping],
    ) -> Operand:
        if isinstance(value, Parameter):
            return Operand(None, self.slots.parameters[value].number, False, False)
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
        if value._root not in self._transferred and value._whole not in self._transferred:
            self._transferred.add(value._whole)
            transfers.append(value._whole)
