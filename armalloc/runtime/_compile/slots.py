"""Gives each value a storage slot: the bytes that it lives in, with its views and its aliases."""

import enum
from dataclasses import dataclass

from armalloc._tensor_info import TensorInfo
from armalloc.runtime._compile.bodies import Body
from armalloc.runtime._compile.lifetimes import inplace_obstacle, pool_buffers
from armalloc.runtime._compile.schedule import PlacedLayer, Schedule, Target
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._values import Parameter, Value


class Kind(enum.Enum):
    """What a slot holds, in the words of `why_not_inplace`."""

    # A context fills these two once.
    POOL = "an intermediate"
    CONSTANT = "a constant"
    # Each run fills the rest.
    INPUT = "an input of the network"
    OUTPUT = "an output of the network"
    PARAMETER = "a parameter"
    STATE = "a state"
    SPARE = "a state's next value"
    TEMPORARY = "a copy or a host mapping"  # filled by `Allocate` or `Map`
    TILE = "a view of a whole tensor"


@dataclass(eq=False)
class Slot:
    number: int
    kind: Kind
    value: Value | None  # the first that lives in it, which gives it its size
    on_device: bool

    @property
    def info(self) -> TensorInfo:
        assert self.value is not None
        return self.value.info

    @property
    def is_fixed(self) -> bool:
        return self.kind in (Kind.POOL, Kind.CONSTANT)


def uses_of(placed: PlacedLayer) -> list[tuple[Value, bool]]:
    """The values that a layer reads and writes, each with the side that it needs them on."""
    layer, on_device = placed
    if not isinstance(body := layer.function, Body):
        return [(value._root, on_device) for value in (*layer.tensor_inputs, *layer.outputs)]
    wholes = [(part.whole._root, side) for part, side in (body.reads | body.writes).items()]
    return wholes + [use for each in body.layers for use in uses_of(each)]


class Slots:
    """Inputs and constants are only read, so they have a slot on each side that reads them.

    Any other value has one. If that is on the device, host layers reach it through a mapping.
    """

    def __init__(self, network: Network, schedule: Schedule, target: Target) -> None:
        self.all: list[Slot] = []
        self._by_side: dict[tuple[Value, bool], Slot] = {}
        self._target = target
        bodies = [each.function for each, _ in schedule.layers if isinstance(each.function, Body)]
        self._used = used = {use for placed in schedule.layers for use in uses_of(placed)}
        results = [
            v._unreshaped for v in (*schedule.outputs.values(), *schedule.next_values.values())
        ]
        external = {*network._inputs.values(), *network._constants, *network._states, *results}
        external.update(value for body in bodies for value in body.views)
        layers: list[Layer] = []
        for layer, _ in schedule.layers:
            layers += layer.function.with_wholes() if isinstance(layer.function, Body) else [layer]
        buffers = pool_buffers(layers, external, target.allows_inplace)
        self.trace = buffers.trace
        # When each tiled stage begins and ends, in the trace.
        self.times: dict[Body, list[int]] = {body: [] for body in bodies}
        for layer, time in zip(layers, buffers.times, strict=True):
            if isinstance(layer.function, Body):
                self.times[layer.function].append(time)
        self.pool = [self.add(Kind.POOL, owner, target.has_device) for owner in buffers.owners]
        for value, row in buffers.row_of.items():
            self._assign(value, self.pool[row])

        self.inputs = {name: self._read_only(Kind.INPUT, v) for name, v in network._inputs.items()}
        self.constants = {
            slot: data
            for value, data in network._constants.items()
            for slot in self._read_only(Kind.CONSTANT, value)
        }
        self.parameters: dict[Parameter, Slot] = {
            each: self.add(Kind.PARAMETER, None, False) for each in network._parameters.values()
        }
        self.outputs = {
            name: self._own(Kind.OUTPUT, value._unreshaped, (value._unreshaped, True) in used)
            for name, value in schedule.outputs.items()
        }
        self._add_states(
            {state: value._unreshaped for state, value in schedule.next_values.items()}
        )
        self.fallbacks: dict[Value, Slot] = {}  # in the pool, for a tile that cannot be a view
        for body in bodies:
            for value in body.maybe_views:
                self.fallbacks[value] = self.of(value, True)
            for value, side in (body.views | dict.fromkeys(body.maybe_views, True)).items():
                self._own(Kind.TILE, value, side)
        self.tile_parameters = {
            each: self.add(Kind.TILE, None, False) for body in bodies for each in body.parameters
        }

    def add(self, kind: Kind, value: Value | None, on_device: bool) -> Slot:
        self.all.append(Slot(len(self.all), kind, value, on_device))
        return self.all[-1]

    def of(self, value: Value, on_device: bool) -> Slot:
        """Where a layer on that side finds `value`."""
        return self._by_side[value._root, on_device]

    def why_not_inplace(self, layer: Layer, on_device: bool) -> str | None:
        """For a layer with `inplace=True`: why its output has other memory, or None."""
        source, target = (self.of(v, on_device) for v in (layer.tensor_inputs[0], layer.outputs[0]))
        if source is target:
            return None
        if not self._target.allows_inplace:
            return "debug=True gives every layer separate memory"
        if source.kind is not Kind.POOL:
            return f"its input is {source.kind.value}"
        if target.kind is not Kind.POOL:
            return f"its output is {target.kind.value}"
        return inplace_obstacle(layer) or "a later layer reads its input"

    def _assign(self, value: Value, slot: Slot) -> Slot:
        self._by_side[value, False] = self._by_side[value, True] = slot
        return slot

    def _own(self, kind: Kind, value: Value, on_device: bool) -> Slot:
        return self._assign(value, self.add(kind, value, on_device))

    def _read_only(self, kind: Kind, value: Value) -> list[Slot]:
        sides = [side for side in (False, True) if (value, side) in self._used]
        slots = [self.add(kind, value, side) for side in sides or [self._target.defaults_to_device]]
        self._by_side.update({(value, slot.on_device): slot for slot in slots})
        return slots

    def _add_states(self, sources: dict[Value, Value]) -> None:
        """`sources` has each state's next value: a result, or a state that hands its buffer on.

        A result is written to a spare buffer, and no state is ever copied. After a run, the buffers
        of `states + spares` change places: the one at `rotation[i]` moves to `i`.
        """
        # The state that each state hands its buffer on to.
        successors = {source: state for state, source in sources.items() if source in sources}
        index = {state: position for position, state in enumerate(sources)}
        on_device: dict[Value, bool] = {}
        self.rotation = [index.get(source, -1) for source in sources.values()]
        self.spares: list[Slot] = []
        # Delay lines first, each from its newest state. What is left then are cycles.
        for first in sorted(sources, key=lambda state: sources[state] in sources):
            if first in on_device:
                continue
            line = [first]
            while (successor := successors.get(line[-1], first)) is not first:
                line.append(successor)
            # Buffers move along the line, so all are on the device if a kernel needs one.
            side = not self._target.has_host or any(
                (value, True) in self._used for value in (sources[first], *line)
            )
            on_device.update(dict.fromkeys(line, side))
            if sources[first] not in sources:
                self.rotation[index[first]] = len(self.rotation)
                self.rotation.append(index[line[-1]])
                self.spares.append(self._own(Kind.SPARE, sources[first], side))
        self.states = [self._own(Kind.STATE, state, on_device[state]) for state in sources]
