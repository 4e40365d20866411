"""A network, flattened for running: segments of calls over numbered operands."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from armalloc.runtime._network import Layer, Network
from armalloc.runtime._program.homes import Home, Homes, Role
from armalloc.runtime._program.lowering import Call, Target, lower
from armalloc.runtime._program.resizing import Resizer
from armalloc.runtime._values import Parameter, Value, ValueView

QUEUE_OPERAND = 0


class Form(NamedTuple):
    """How layers get a value. Each form is one operand: one array, however many layers get it."""

    value: Value
    on_device: bool
    writable: bool  # only a host array can say so
    uncut: bool  # a view for a device's copy, which takes any offset


@dataclass
class Visit:
    """A host segment's use of a home on the device. Shared memory is mapped for the segment.

    Other memory is mirrored on the host, and only `fetched` and `published` cross.
    """

    home: Home
    operands: set[int] = field(default_factory=set)
    fetched: list[Value] = field(default_factory=list)  # before the segment
    published: list[Value] = field(default_factory=list)  # after it


class Segment(NamedTuple):
    """Consecutive calls on one side. One on the host begins once the queue is idle."""

    on_device: bool
    calls: list[tuple[Layer, list[int]]]  # each with its operands
    visits: list[Visit]


class Program:
    """Operands are numbered: the queue, then the parameters, then the forms."""

    def __init__(self, network: Network, target: Target) -> None:
        lowered = lower(network, target)
        self.homes = Homes(network, lowered, target)
        self.resizer = Resizer(network, lowered)
        self.outputs = lowered.outputs
        self.parameters = list(network._parameters)
        self.constants = [(home, network._constants[home.value]) for home in self.homes.constants]
        self.initial_states = list(zip(self.homes.states, network._states.values(), strict=False))
        self.copied = [call.layer.outputs[0] for call in lowered.calls if call.is_copy]
        self._numbers: dict[Form | Parameter, int] = {
            parameter: number
            for number, parameter in enumerate(network._parameters.values(), QUEUE_OPERAND + 1)
        }
        self.forms: list[Form] = []
        self.segments = [
            Segment(on_device, [(call.layer, self._operands(call)) for call in calls], [])
            for on_device, calls in itertools.groupby(lowered.calls, lambda call: call.on_device)
        ]
        self._add_visits()

    def form(self, operand: int) -> Form:
        return self.forms[operand - len(self.parameters) - QUEUE_OPERAND - 1]

    def is_plain(self, home: Home) -> bool:
        """Whether layers use it only as its own value, and only from its own side."""
        return home not in self.visited and all(
            self.form(operand).value is home.value for operand in home.operands
        )

    def _operands(self, call: Call) -> list[int]:
        layer = call.layer
        return [
            *[QUEUE_OPERAND] * call.on_device,
            *(self._operand(value, call, written=False) for value in layer.inputs),
            *(self._operand(value, call, written=True) for value in layer.outputs + layer.scratch),
        ]

    def _operand(self, value: Value | Parameter, call: Call, written: bool) -> int:
        if isinstance(value, Parameter):
            return self._numbers[value]
        on_device = call.on_device
        uncut = on_device and call.is_copy and isinstance(value, ValueView)
        form = Form(value, on_device, written and not on_device, uncut)
        if form not in self._numbers:
            self._numbers[form] = QUEUE_OPERAND + 1 + len(self._numbers)
            self.forms.append(form)
            if (home := self.homes.of(value, on_device)).on_device == on_device:
                home.operands.append(self._numbers[form])
        return self._numbers[form]

    def _add_visits(self) -> None:
        """A value crosses at most once: after the host makes it, or before the host reads it."""
        made_in: dict[Value, Visit] = {}  # results of host layers, in homes on the device
        crossed: set[Value] = set()

        def cross(value: Value, crossings: list[Value]) -> None:
            if value._root not in crossed and value._whole not in crossed:
                crossed.add(value._whole)
                crossings.append(value._whole)

        for segment in self.segments:
            visits: dict[Home, Visit] = {}
            for layer, operands in segment.calls:
                if segment.on_device:
                    for value in layer.tensor_inputs:
                        if value._root in made_in:
                            cross(value, made_in[value._root].published)
                    continue
                values = (*layer.inputs, *layer.outputs, *layer.scratch)
                for position, (each, operand) in enumerate(zip(values, operands, strict=True)):
                    if isinstance(each, Value) and (home := self.homes.of(each, False)).on_device:
                        visit = visits.setdefault(home, Visit(home))
                        visit.operands.add(operand)
                        if position >= len(layer.inputs):
                            made_in[each] = visit
                            if home.role is not Role.POOL:
                                cross(each, visit.published)
                        elif each._root not in made_in:
                            cross(each, visit.fetched)
            segment.visits.extend(visits.values())
        self.visited = {visit.home for segment in self.segments for visit in segment.visits}
