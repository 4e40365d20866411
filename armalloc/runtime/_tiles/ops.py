"""The ops around a stage's layers: they bring a tile in, and take its results out.

Each finds the tile in `context.tile`. For an op on the host, the whole tensor is a host array. For
one on a device it is a `Box`, or a caller's host array, which is uploaded tile by tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armalloc._tiles import seams
from armalloc._tiles.geometry import Index
from armalloc._tiles.seams import Alter, Array, Seams
from armalloc.runtime._backends.base import Box, array_in, bytes_of
from armalloc.runtime._backends.host_copy import copy_array
from armalloc.runtime._calls import View, view_of
from armalloc.runtime._network import Layer
from armalloc.runtime._ops import BoundOp, Context, Op, Operand, Sizes
from armalloc.runtime._tiles.layout import Layout, Part, Ranges
from armalloc.runtime._values import Value


@dataclass
class Tile:
    """One pass through a stage's ops. A trial has no number, and stores nothing."""

    layout: Layout
    wholes: dict[Part, Array | Box]
    window: Ranges
    core: Ranges
    number: int | None = None
    seams: Seams | None = None
    alter: Alter = None  # changes the copy of each input that is cut
    observe: Callable[["Watch", Array], bool] | None = None  # true if it changed the array
    written_directly: set[Part] = field(default_factory=set)  # results that need no copy
    partials: dict[Part, Array] = field(default_factory=dict)  # of the reductions
    # Where it differs from a neighbour: the value, the gap, its largest magnitude, and the seam.
    gaps: list[tuple[Part, float, float, tuple[int, int, int]]] = field(default_factory=list)


@dataclass(eq=False)
class TileOp(Op):
    part: Part
    operands: list[Operand]  # its inputs, and then its outputs
    on_device: bool

    @property
    def reads(self) -> list[Value]:
        return [
            each.value for each in self.operands if each.value is not None and not each.writable
        ]

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        run, views = self.run, [view_of(operand, sizes) for operand in self.operands]
        return lambda: run(context, context.tile, *views)

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        """It gets a view for each operand."""
        raise NotImplementedError

    def fetch(self, context: Context, view: View, index: Index = ()) -> Array:
        """Part of a tile, on the host. It is valid until the next op."""
        return self.fetch_all(context, view, [index])[0]

    def fetch_all(self, context: Context, view: View, indices: list[Index]) -> list[Array]:
        """Several parts with one wait, since each wait may queue behind other pools' transfers."""
        memory = context.memories[view.slot]
        if not self.on_device:
            array = view.array(memory, None)
        else:
            array = array_in(context.device.staging(memory, view.info), view.info)
            parts = [
                (rows[0].start * array.strides[0] if rows else 0, bytes_of(_at(array, rows)))
                for rows in _rows_of(indices)
            ]
            context.device.download_all(context.queue, memory, parts)
        return [_at(array, index) for index in indices]


class Load(TileOp):
    """Copies a window into the pool."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        whole, memory = tile.wholes[self.part], context.memories[view.slot]
        index = tile.layout.extents[self.part].index(tile.window)
        context.bytes_copied += view.info.nbytes
        if not self.on_device:
            array = view.array(memory, None)
            array[...] = _at(whole, index)
            if tile.alter and index:
                tile.alter(array)
            return
        device = context.device
        if isinstance(whole, Box):
            device.boxes.copy(context.queue, whole.at(index), Box(memory, 0, view.info))
        else:
            device.upload(context.queue, memory, _at(whole, index), tile.layout.tiling.threads)
        if tile.alter and index:
            tile.alter(array := self.fetch(context, view))
            device.write(context.queue, memory, 0, bytes_of(array))


@dataclass(eq=False)
class LoadView(Load):
    """Fills a slot with the window itself. Where that cannot be, a copy takes its place."""

    fallback: int | None = None  # the pool's slot for that copy, on a device

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        whole, memories = tile.wholes[self.part], context.memories
        index = tile.layout.extents[self.part].index(tile.window)
        if tile.alter and index:
            found = None
        elif isinstance(whole, Box):
            found = context.device.boxes.view(context.queue, whole.at(index))
        else:
            found = None if self.on_device else _if_dense(_at(whole, index))
        if found is not None:
            memories[view.slot] = found
            return
        is_planned = self.fallback is not None
        memories[view.slot] = memories[self.fallback] if is_planned else _empty(view)
        super().run(context, tile, view)


class OpenView(TileOp):
    """Lets a layer on the host write straight into the whole tensor. `Store` has nothing to do."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        found = None
        if tile.number is not None and self.part not in tile.layout.broadcast:
            index = tile.layout.extents[self.part].index(tile.core)
            found = _if_dense(_at(tile.wholes[self.part], index))
        if found is not None:
            tile.written_directly.add(self.part)
        context.memories[view.slot] = _empty(view) if found is None else found


class CheckSeams(TileOp):
    """Compares the slices that a tile shares with its neighbours."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        if tile.number is not None:
            self.fetch_and_compare(context, tile, view, [])

    def fetch_and_compare(
        self, context: Context, tile: Tile, view: View, wanted: list[Index]
    ) -> list[Array]:
        """Return the `wanted` parts, which come to the host together with the seams."""
        assert tile.number is not None and tile.seams is not None
        extent, grid = tile.layout.extents[self.part], tile.layout.grid
        found, indices = list(grid.seams_of(tile.number)), []
        for axis, _, position in found:
            ranges = tile.core.copy()
            ranges[axis] = position, position + grid.axes[axis].reach.step  # type: ignore[union-attr]
            indices.append(extent.within(tile.window, ranges))
        arrays = self.fetch_all(context, view, indices + wanted) if found or wanted else []
        for seam, shared in zip(found, arrays, strict=False):
            axis, other, _ = seam
            gap = tile.seams.difference((self, axis, min(tile.number, other)), shared)
            if gap > 0 and gap > seams.rounding(shared):
                largest = seams.largest(shared) if shared.dtype.kind in "fc" else 0
                tile.gaps.append((self.part, gap, largest, seam))
        return arrays[len(found) :]


class Store(CheckSeams):
    """Copies a tile's core into the whole tensor, and compares its seams."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        whole, memory = tile.wholes[self.part], context.memories[view.slot]
        if tile.number is None or self.part in tile.written_directly:
            return
        extent = tile.layout.extents[self.part]
        place, core = extent.index(tile.core), extent.within(tile.window, tile.core)
        if isinstance(whole, Box):
            source = Box(memory, 0, view.info).at(core)
            context.device.boxes.copy(context.queue, source, whole.at(place))
            self.fetch_and_compare(context, tile, view, [])
            context.bytes_copied += source.nbytes
        else:
            (array,) = self.fetch_and_compare(context, tile, view, [core])
            copy_array(_at(whole, place), array, tile.layout.tiling.threads)
            context.bytes_copied += array.nbytes


class Crop(TileOp):
    """Drops the halo, which a reduction would count twice."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        (core,), memories = others, context.memories
        index = tile.layout.extents[self.part].within(tile.window, tile.core)
        if self.on_device:
            source = Box(memories[view.slot], 0, view.info).at(index)
            target = Box(memories[core.slot], 0, core.info)
            context.device.boxes.copy(context.queue, source, target)
        else:
            core.array(memories[core.slot], None)[...] = self.fetch(context, view, index)
        context.bytes_copied += core.info.nbytes


class Collect(TileOp):
    """Takes a reduction's result for this tile."""

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        tile.partials[self.part] = self.fetch(context, view).copy()


@dataclass(eq=False)
class Watch(TileOp):
    """Shows a trial what a layer with a halo has made. Other passes leave it out."""

    layer: Layer

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        view = view_of(self.operands[0]._replace(writable=True), sizes)
        return lambda: self.run(context, context.tile, view)

    def run(self, context: Context, tile: Tile, view: View, *others: View) -> None:
        array = self.fetch(context, view)
        if tile.observe and tile.observe(self, array) and self.on_device:
            memory = context.memories[view.slot]
            context.device.write(context.queue, memory, 0, bytes_of(array))


def _rows_of(indices: list[Index]) -> list[Index]:
    """The fewest ranges of the first axis that cover them."""
    if not all(indices):
        return [()]
    ranges: list[slice] = []
    for start, stop in sorted((index[0].start, index[0].stop) for index in indices):
        if ranges and start <= ranges[-1].stop:
            ranges[-1] = slice(ranges[-1].start, max(stop, ranges[-1].stop))
        else:
            ranges.append(slice(start, stop))
    return [(rows,) for rows in ranges]


def _at(array: Any, index: Index) -> Array:
    """A view, even of a scalar."""
    view: Array = array[index or ...]
    return view


def _if_dense(array: Array) -> Array | None:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else None


def _empty(view: View) -> Array:
    return np.empty(view.info.shape, view.info.dtype)
