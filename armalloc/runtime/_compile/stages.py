"""Finds the stages: series of neighbouring layers that can be cut along the same axes."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from armalloc._checks import round_up
from armalloc._tiles.geometry import Axis, Reach
from armalloc.runtime._compile.cuts import LayerAxis, axes_of
from armalloc.runtime._compile.schedule import PlacedLayer, Schedule
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._tiles.layout import Cut
from armalloc.runtime._values import Value

# Arithmetic on tensors this many times smaller than a stage's may run before it, and not end it.
MUCH_SMALLER = 16


@dataclass
class StageAxis:
    length: int
    step: int = 1  # tiles start at multiples of this
    # How each operand is cut, by its layer's number in the stage. Margins grow with each halo.
    cuts: dict[tuple[int, Value], Cut] = field(default_factory=dict)
    first_cuts: dict[Value, Cut] = field(default_factory=dict)  # as each value was first met
    scales: dict[int, Fraction] = field(default_factory=dict)  # by a tensor's length


class Stage:
    """It takes the place of the schedule's layers from `start` to `stop`."""

    def __init__(self, start: int, placed: PlacedLayer, axes: dict[int, LayerAxis]) -> None:
        self.start = self.stop = start
        self.before: list[PlacedLayer] = []  # small arithmetic, which is moved out of its way
        self.layers: list[PlacedLayer] = []
        self.made: set[Value] = set()
        self.results: set[Value] = set()  # those of `made` that are needed after it
        self.widest = 0  # the bytes of its largest tensor that is cut
        self._reduced: set[Value] = set()
        self._axes = {number: StageAxis(each.length) for number, each in axes.items()}
        for axis in self._axes.values():
            axis.scales[axis.length] = Fraction(1)
        self.admit(placed, axes)

    @property
    def name(self) -> str:
        first, last = self.layers[0].layer.name, self.layers[-1].layer.name
        return repr(first) if len(self.layers) == 1 else f"{first!r} to {last!r}"

    @property
    def has_seams(self) -> bool:
        return any(has_declared_halo(layer) for layer, _ in self.layers)

    def axes(self) -> list[Axis]:
        """The leading axes, up to the last that can be cut."""
        axes = []
        for number in range(max(self._axes) + 1):
            if (axis := self._axes.get(number)) is None:
                axes.append(Axis(1, None))
                continue
            reach = Reach(max(cut.margin for cut in axis.cuts.values()), axis.step)
            # Some functions refuse an array that is shorter than their halo.
            least = 2 * (reach.margin + reach.step) if self.has_seams else 1
            axes.append(Axis(axis.length, reach, least))
        return axes

    def cuts_of(self, number: int, value: Value) -> tuple[Cut, ...]:
        """How an operand of that layer follows the stage's axes."""
        found = (axis.cuts.get((number, value)) for axis in self._axes.values())
        return tuple(cut for cut in found if cut is not None)

    def admit(self, placed: PlacedLayer, axes: dict[int, LayerAxis]) -> bool:
        """Add a layer, if the stage can still be cut then. It may lose some of its axes."""
        layer = placed.layer
        inner = [value for value in layer.tensor_inputs if value._root in self.made]
        if any(value not in self.made or value in self._reduced for value in inner):
            return False
        scales = {
            number: scale
            for number, axis in self._axes.items()
            if number in axes and (scale := _scale_of(axis, axes[number], inner)) is not None
        }
        if not scales or (layer.is_elementwise and min(self._axes) not in scales):
            return False
        self._axes = {number: self._axes[number] for number in scales}
        for number, scale in scales.items():
            self._add_cuts(number, layer, axes[number], scale)
        self.layers.append(placed)
        self.stop += 1
        self.made.update(layer.outputs)
        self._reduced.update(layer.outputs if layer.reduce is not None else ())
        return True

    def put_before(self, placed: PlacedLayer) -> bool:
        """Move small arithmetic ahead of the stage, if it reads nothing that the stage makes."""
        layer = placed.layer
        if not layer.is_elementwise or any(v._root in self.made for v in layer.tensor_inputs):
            return False
        if MUCH_SMALLER * max(value.info.nbytes for value in layer.outputs) > self.widest:
            return False
        self.before.append(placed)
        self.stop += 1
        return True

    def _add_cuts(self, number: int, layer: Layer, layer_axis: LayerAxis, scale: Fraction) -> None:
        """Note how a new layer's operands are cut along the axis `number`."""
        axis, outputs = self._axes[number], set(layer.outputs)
        scales = {value: scale * ratio for value, (_, ratio) in layer_axis.operands.items()}
        # The fewest positions that give each operand whole elements, and the layer whole blocks.
        block = scale / layer_axis.reach.multiple
        unit = math.lcm(block.denominator, *(each.denominator for each in scales.values()))
        axis.step = math.lcm(axis.step, unit)
        inputs = [value for value in scales if value not in outputs]
        margins = {value: axis.first_cuts[value].margin for value in inputs if value in self.made}
        halo = math.ceil(layer_axis.reach.halo / min((scales[v] for v in inputs), default=scale))
        margin = round_up(max(margins.values(), default=0) + halo, unit)
        for value, (own_axis, _) in layer_axis.operands.items():
            cut = Cut(own_axis, number, scales[value], margins.get(value, 0))
            if value in outputs:
                cut = cut._replace(margin=margin)
            axis.cuts[len(self.layers), value] = cut
            if value in outputs or own_axis == number:
                axis.first_cuts.setdefault(value, cut)
                axis.scales.setdefault(value.info.shape[own_axis], cut.scale)
            self.widest = max(self.widest, value.info.nbytes)


def has_declared_halo(layer: Layer) -> bool:
    """Whether its halo is only the user's claim, which seams and trials must check."""
    return layer.reduce is None and not layer.is_elementwise


def _scale_of(axis: StageAxis, layer_axis: LayerAxis, inner: list[Value]) -> Fraction | None:
    """The layer's elements for each position, if it cuts the stage's values as they are cut."""
    scales = set()
    for value in inner:
        own_axis, ratio = layer_axis.operands.get(value, (None, 1))
        if own_axis != axis.first_cuts[value].own_axis:
            return None
        scales.add(axis.first_cuts[value].scale / ratio)
    if not inner:
        return axis.scales.get(layer_axis.length)
    return scales.pop() if len(scales) == 1 else None


class _ShapeGroups:
    """Values that some chain of layers cuts together, so that their lengths change together."""

    def __init__(self) -> None:
        self._parents: dict[Value, Value] = {}
        self._varying: set[Value] = set()

    def join(self, axes: dict[int, LayerAxis]) -> Value:
        """Put a layer's operands in one group, but those that it broadcasts."""
        operands = list(axes[min(axes)].operands)
        values = [v for v in operands if all(v in each.operands for each in axes.values())]
        group = self._find((values or operands)[0])
        for value in values:
            other = self._find(value)
            self._parents[other] = group
            if value._varies or other in self._varying:
                self._varying.add(group)
        return group

    def may_share_tiles(self, one: Value, other: Value) -> bool:
        groups = {self._find(one), self._find(other)}
        is_alike = len(one.info.shape) == len(other.info.shape)
        return len(groups) == 1 or (is_alike and not groups & self._varying)

    def _find(self, value: Value) -> Value:
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value


def find_stages(network: Network, schedule: Schedule) -> list[Stage]:
    reduced: set[Value] = set()  # the results of reductions
    summaries: set[Value] = set()  # those, and what is made from them alone
    groups, described = _ShapeGroups(), []
    for layer, _ in schedule.layers:
        axes = axes_of(layer, network._constants, reduced, summaries)
        described.append((axes, groups.join(axes) if axes else None))
        roots = [v._root for v in layer.tensor_inputs if v._root not in network._constants]
        if layer.reduce is not None or (roots and all(root in summaries for root in roots)):
            summaries.update(layer.outputs)
        if layer.reduce is not None:
            reduced.update(layer.outputs)

    stages: list[Stage] = []
    stage, stage_group = None, None
    for position, (placed, (axes, group)) in enumerate(
        zip(schedule.layers, described, strict=True)
    ):
        if stage is not None and stage_group is not None:
            fits = group is not None and groups.may_share_tiles(stage_group, group)
            if (fits and stage.admit(placed, axes)) or stage.put_before(placed):
                continue
        stage, stage_group = None, group
        if axes:
            stages.append(stage := Stage(position, placed, axes))

    last_reads = last_reads_in(schedule)
    for stage in stages:
        stage.results = {value for value in stage.made if last_reads.get(value, 0) >= stage.stop}
    return stages


def last_reads_in(schedule: Schedule) -> dict[Value, int]:
    """The position of each value's last reader. Outputs and next states are read after them all."""
    last = {
        value._root: position
        for position, (layer, _) in enumerate(schedule.layers)
        for value in layer.tensor_inputs
    }
    for value in (*schedule.outputs.values(), *schedule.next_values.values()):
        last[value._root] = len(schedule.layers)
    return last
