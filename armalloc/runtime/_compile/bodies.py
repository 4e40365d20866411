"""Rewrites a stage's layers for one tile, with the ops that load and store its tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from armalloc._tensor_info import TensorInfo
from armalloc._tiles.geometry import Grid
from armalloc.errors import TraceError
from armalloc.runtime._compile.schedule import PlacedLayer, Target
from armalloc.runtime._compile.stages import Stage, has_declared_halo
from armalloc.runtime._network import Layer, apply_rule, checked_infos, like_first
from armalloc.runtime._tiles import ops
from armalloc.runtime._tiles.layout import Cut, Infos, Part, Tiling
from armalloc.runtime._tiles.stage import Reduction
from armalloc.runtime._values import Parameter, Value


class Surroundings(NamedTuple):
    """What a stage needs to know of its network."""

    target: Target
    constants: set[Value]
    read_only: set[Value]  # inputs and constants, which have a slot on each side that reads them
    only_returned: set[Value]  # outputs of the network that no layer reads


class PendingOp(NamedTuple):
    """The `function` of a layer that becomes an op of `_tiles/ops.py`, once values have slots."""

    make: Callable[..., ops.TileOp]
    part: Part


class Body:
    """The body of a stage's loop over its tiles: its layers, between loads and stores.

    In the schedule the stage becomes one layer, with this as its `function`. The values of the
    body's layers are a tile's, and lie in the pool like any other.
    """

    def __init__(self, stage: Stage, grid: Grid, threads: int, surroundings: Surroundings) -> None:
        self.tiling = Tiling(stage.name, grid, threads)
        self.layers: list[PlacedLayer] = []
        # Each bool below is a side: whether the tensor is used on the device.
        self.reads: dict[Part, bool] = {}
        self.writes: dict[Part, bool] = {}
        self.views: dict[Value, bool] = {}  # tile values that lie inside their whole tensor
        # Those that do so only where a sub-buffer can start, and so have room in the pool too.
        self.maybe_views: set[Value] = set()
        # For each parameter of a tile: the network's, and the ufunc output that it broadcasts to.
        self.parameters: dict[Parameter, tuple[Parameter, Part | None]] = {}
        self.reductions: list[Reduction] = []
        self.has_temporaries = any(
            not side and not layer.is_elementwise for layer, side in stage.layers
        )
        self._stage, self._grid, self._surroundings = stage, grid, surroundings
        self._has_device = surroundings.target.has_device
        self._all_on_host = not any(side for _, side in stage.layers)
        self._varies = any(v._varies for layer, _ in stage.layers for v in layer.tensor_inputs)
        self._parts: dict[Any, Part] = {}
        self._checked: set[Part] = set()
        for number, (layer, on_device) in enumerate(stage.layers):
            self._add_layer(number, layer, on_device)

    def as_layer(self) -> PlacedLayer:
        reads, writes = ([part.whole for part in parts] for parts in (self.reads, self.writes))
        return PlacedLayer(Layer(self._stage.name, self, reads, writes, []), self._has_device)

    def planned_layers(self) -> list[Layer]:
        """The layers that set lifetimes. `OpenView` is left out: it writes nothing."""
        return [
            layer
            for layer, _ in self.layers
            if not (isinstance(layer.function, PendingOp) and layer.function.make is ops.OpenView)
        ]

    def with_wholes(self) -> list[Layer]:
        """Its layers, between two that keep its whole tensors alive for all tiles."""
        whole = self.as_layer().layer
        first = whole._replace(inputs=[])
        last = whole._replace(inputs=[*whole.inputs, *whole.outputs], outputs=[])
        return [first, *self.planned_layers(), last]

    def _add_layer(self, number: int, layer: Layer, on_device: bool) -> None:
        outputs = [self._new_part(value, self._cuts(number, value)) for value in layer.outputs]
        self._parts.update(zip(layer.outputs, outputs, strict=True))
        inputs: list[Value | Parameter] = []
        parts = list(outputs)
        for each in layer.inputs:
            if isinstance(each, Parameter):
                inputs.append(own := Parameter(each.name))
                self.parameters[own] = each, outputs[0] if layer.is_elementwise else None
                continue
            cuts = self._cuts(number, each)
            if not cuts and each._root in self._surroundings.constants and not each._varies:
                inputs.append(each)  # every pool's context has the constants
                continue
            part = self._parts.get(each) or self._load(each, cuts, on_device)
            if cuts and layer.reduce is not None and self._grid.seams:
                part = self._crop(part, on_device)
            inputs.append(part.tile)
            parts.append(part)
        # Loads come first in the list, so that the stage's first input gives its length.
        self.tiling.parts += outputs
        for part in outputs:
            if part.whole in self._stage.results and self._is_written_directly(part):
                self.views[part.tile] = False
                self._add_op(ops.OpenView, part, False, outputs=[part.tile])
        tile = layer._replace(inputs=inputs, outputs=[part.tile for part in outputs])
        tile = tile._replace(
            scratch=self._scratch(tile, parts),
            inplace=layer.inplace and self._may_overwrite(tile, parts),
            output_rule=like_first if layer.output_rule is like_first else None,
        )
        self.layers.append(PlacedLayer(tile, on_device))
        for part in outputs:
            self._store(part, layer, on_device)
        if layer.reduce is not None:
            self.reductions.append(Reduction(layer, outputs))

    def _cuts(self, number: int, value: Value) -> tuple[Cut, ...]:
        cuts = self._stage.cuts_of(number, value)
        return tuple(cut for cut in cuts if self._grid.counts[cut.axis] > 1)

    def _new_part(self, whole: Value, cuts: tuple[Cut, ...], is_core: bool = False) -> Part:
        shape = list(whole.info.shape)
        for own_axis, number, scale, _ in cuts:
            axis: Any = self._grid.axes[number]
            size = self._grid.core[number] if is_core else self._grid.window[number]
            # The last tile takes in what is left over after the last whole step.
            if self._varies and axis.reach.step > 1:
                most = (size + 2 * axis.reach.step) * scale
            else:
                most = (size + (axis.length % axis.reach.step if is_core else 0)) * scale
                most += max(shape[own_axis] - axis.length * scale, 0)
            shape[own_axis] = min(math.ceil(most), shape[own_axis])
        return Part(whole, _varying(whole.name, TensorInfo(shape, whole.dtype)), cuts, is_core)

    def _load(self, value: Value, cuts: tuple[Cut, ...], reader_side: bool) -> Part:
        """Any tensor but an input or a constant may be on the device, so it is loaded there."""
        side = reader_side if value._root in self._surroundings.read_only else self._has_device
        key = value, cuts, reader_side
        if key in self._parts:
            return self._parts[key]
        self._parts[key] = part = self._new_part(value, cuts)
        self.tiling.parts.append(part)
        self.reads[part], make = side, ops.Load
        if side == reader_side and _is_contiguous(part):
            if not side or not cuts:  # the host can view any dense part, and a device the whole
                self.views[part.tile], make = side, ops.LoadView
            elif self._surroundings.target.allows_tile_sub_buffers:
                self.maybe_views.add(part.tile)
                make = ops.LoadView
        self._add_op(make, part, side, outputs=[part.tile])
        return part

    def _crop(self, part: Part, on_device: bool) -> Part:
        if part.whole in self._stage.made:
            self._check_seams(part, on_device)
        core = self._new_part(part.whole, part.cuts, is_core=True)
        self.tiling.parts.append(core)
        self._add_op(ops.Crop, part, on_device, [part.tile], [core.tile])
        return core

    def _store(self, part: Part, layer: Layer, on_device: bool) -> None:
        if has_declared_halo(layer):
            self._add_op(partial(ops.Watch, layer=layer), part, on_device, [part.tile])
        side = on_device if part.whole in self._surroundings.only_returned else self._has_device
        if layer.reduce is not None:
            self.writes[part] = side
            self._add_op(ops.Collect, part, on_device, [part.tile])
        elif part.whole in self._stage.results:
            self.writes[part] = side
            self._checked.add(part)
            self._add_op(ops.Store, part, side, [part.tile])

    def _check_seams(self, part: Part, on_device: bool) -> None:
        if self._grid.seams and part not in self._checked:
            self._checked.add(part)
            self._add_op(ops.CheckSeams, part, on_device, [part.tile])

    def _add_op(
        self, make: Any, part: Part, side: bool, inputs: Any = (), outputs: Any = ()
    ) -> None:
        layer = Layer(part.whole.name, PendingOp(make, part), inputs, list(outputs), [])
        self.layers.append(PlacedLayer(layer, side))

    def _is_written_directly(self, part: Part) -> bool:
        """Whether its tiles are disjoint, and can be written where they belong."""
        on_host = not self._has_device or part.whole in self._surroundings.only_returned
        is_dense = bool(part.cuts) and _is_contiguous(part)
        return on_host and self._all_on_host and not self._grid.seams and is_dense

    def _may_overwrite(self, layer: Layer, parts: list[Part]) -> bool:
        first = next((part for part in parts if part.tile is layer.tensor_inputs[0]), None)
        if first is None or first.tile in self.maybe_views:
            return False
        source, target = ([cut._replace(margin=0) for cut in p.cuts] for p in (first, parts[0]))
        return source == target

    def _scratch(self, layer: Layer, parts: list[Part]) -> list[Value]:
        if not layer.scratch:
            return []
        infos_for = partial(_ruled_scratch if layer.scratch_rule else _fixed_scratch, layer, parts)
        infos = infos_for({part.tile: part.tile.info for part in parts})
        values = [_varying(v.name, info) for v, info in zip(layer.scratch, infos, strict=True)]
        self.tiling.scratch.append((values, infos_for))
        return values


def _varying(name: str, info: TensorInfo) -> Value:
    value = Value(name, info)
    value._let_vary()
    return value


def _is_contiguous(part: Part) -> bool:
    return not part.cuts or math.prod(part.tile.info.shape[: part.cuts[-1].own_axis]) == 1


def _ruled_scratch(layer: Layer, parts: list[Part], infos: Infos) -> list[TensorInfo]:
    assert layer.scratch_rule is not None
    given = [infos.get(value, value.info) for value in layer.tensor_inputs]
    what = f"the scratch of layer {layer.name!r}"
    found = checked_infos(apply_rule(layer.scratch_rule, given, layer.name), what)
    if len(found) != len(layer.scratch):
        raise TraceError(f"{what} has {len(found)} infos for a tile, and must always have as many")
    return found


def _fixed_scratch(layer: Layer, parts: list[Part], infos: Infos) -> list[TensorInfo]:
    """An axis as long as an operand's, or padded by up to the halo, is cut with that operand."""
    found = []
    for value in layer.scratch:
        shape = list(value.info.shape)
        for part in parts:
            for axis, *_ in part.cuts:
                reach: Any = layer.reaches[axis]
                if axis >= value.ndim:
                    continue
                padding = value.info.shape[axis] - part.whole.info.shape[axis]
                if 0 <= padding <= 2 * reach.halo:
                    shape[axis] = infos[part.tile].shape[axis] + padding
        found.append(TensorInfo(shape, value.dtype))
    return found
