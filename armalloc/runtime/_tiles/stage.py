"""The op that runs a stage: each thread takes the next tile, in a pool of its own."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from armalloc._tiles import reductions, seams
from armalloc._tiles.backgrounds import range_of
from armalloc._tiles.scheduler import run_tiles
from armalloc._tiles.seams import Alter, Array
from armalloc.errors import LayerError
from armalloc.numpy import Pool
from armalloc.runtime._backends.base import Box, bytes_of
from armalloc.runtime._calls import BoundSequence, View, view_of
from armalloc.runtime._network import Layer
from armalloc.runtime._ops import BoundOp, Context, Op, Operand, Sizes
from armalloc.runtime._tiles import temporaries, trials
from armalloc.runtime._tiles.layout import Layout, Part, Ranges, Tiling
from armalloc.runtime._tiles.ops import Tile, Watch
from armalloc.runtime._values import Value

Check = Callable[[list[Op]], list[Op]]  # adds the checks of a first run

# Once a seam's gap has proved to be rounding, this run's seams may differ by so many times that.
LIKE_ROUNDING = 4


class Reduction(NamedTuple):
    layer: Layer
    parts: list[Part]  # its outputs

    def pick(self, partials: dict[Part, Array]) -> Any:
        results = tuple(partials[part] for part in self.parts)
        return results if len(results) > 1 else results[0]


class TileParameter(NamedTuple):
    """A parameter, in the slots of the run and of a tile. A ufunc's may be an array to cut."""

    slot: int
    tile_slot: int
    like: Part | None  # that ufunc's output, which it is cut like


@dataclass(eq=False)
class RunStage(Op):
    tiling: Tiling
    ops_for: Callable[[Sizes], list[Op]]  # of one tile
    wholes: dict[Part, Operand]  # the tensors that it reads and writes
    parameters: list[TileParameter]
    reductions: list[Reduction]
    has_temporaries: bool  # whether layers on the host may make arrays of their own
    passed_trials: bool = False

    @property
    def reads(self) -> list[Value]:
        return [part.whole for part, operand in self.wholes.items() if not operand.writable]

    def bind(self, context: Context, sizes: Sizes, check: Check | None = None) -> BoundOp:
        layout = Layout(self.tiling, sizes)
        views = {part: view_of(operand, sizes) for part, operand in self.wholes.items()}
        # Each context's ops, by the shape of a tile.
        bound: dict[Context, dict[Any, BoundSequence]] = {}
        allows_threads = all(each.allows_threads for each in context.backends.values())

        def run() -> None:
            nonlocal layout
            tiling = self.tiling
            try:
                context.wait()  # other queues are about to read what this one has made
                if tiling.room is not None and not tiling.measured and layout.grid.count > 1:
                    _StageRun(self, layout, context, views, bound).measure_temporaries(check)
                if layout.largest is not tiling.grid:  # measuring has made the tiles smaller
                    layout = Layout(tiling, sizes)
                    bound.clear()
                stage = _StageRun(self, layout, context, views, bound)
                stage.run_trials(check)
                more_threads = min(tiling.threads, layout.grid.count) - 1 if allows_threads else 0
                context.with_idle_contexts(more_threads, stage.run_tiles)
            except Exception as error:
                stage = None
                traceback.clear_frames(error.__traceback__)  # they hold the caller's memory
                raise

        return run


@dataclass(eq=False)
class CheckedStage(Op):
    """The stage in a checked run. Its layers are checked on the first tile and on the last."""

    op: RunStage
    check: Check

    def bind(self, context: Context, sizes: Sizes) -> BoundOp:
        return self.op.bind(context, sizes, self.check)


class _StageRun:
    """What the threads of one run of a stage share."""

    def __init__(
        self,
        op: RunStage,
        layout: Layout,
        context: Context,
        views: dict[Part, View],
        bound: dict[Context, dict[Any, BoundSequence]],
    ) -> None:
        self._op, self._layout, self._context, self._bound = op, layout, context, bound
        self._wholes = {
            part: _whole(part, view, context.memories[view.slot]) for part, view in views.items()
        }
        self._parameters = [self._parameter(each) for each in op.parameters]
        self._combiners = [reductions.combiner(each.layer.reduce) for each in op.reductions]
        self._seams = seams.Seams()
        self._rounding: dict[Part, float] = {}

    def measure_temporaries(self, check: Check | None) -> None:
        layout, trial = self._layout, partial(self._trial, self._context)
        corner = next(trials.corners(layout))
        if check:  # first, since it learns whether a layer returns its result
            trial(corner, check=check)
        layout.tiling.measured = temporaries.grid_within_room(layout, corner, trial)

    def run_trials(self, check: Check | None) -> None:
        """Check the layers and their halos on a few windows, whose results are dropped."""
        layout, context = self._layout, self._context
        for number in sorted({0, layout.grid.count - 1}) if check else ():
            self._trial(context, *layout.ranges(number), check=check)
        if layout.grid.count > 1 and (check or not self._op.passed_trials):
            corners = list(trials.corners(layout))
            for corner in corners + self._beyond_background(corners):
                self._try_corner(corner)
            if layout.grid.seams:
                windows = trials.fullest_tile(layout, self._cut_inputs())
                where = "its results for a tile, and for the middle of that tile alone,"
                trials.compare(partial(self._trial, context), layout, *windows, where)
            self._op.passed_trials = True

    def _cut_inputs(self) -> dict[Part, Array]:
        """The inputs that are cut, lie on the host, and hold real numbers."""
        layout, op = self._layout, self._op
        return {
            part: array
            for part, array in self._wholes.items()
            if part.cuts and part not in layout.broadcast and not op.wholes[part].writable
            if isinstance(array, np.ndarray) and array.size and array.dtype.kind in "biuf"
        }

    def _beyond_background(self, corners: list[Ranges]) -> list[Ranges]:
        """A further corner for each input on the host that is flat in all of these."""
        layout, op = self._layout, self._op
        if not (layout.grid.seams or op.reductions):
            return []
        found = [
            trials.around_peak(layout, part, array, corners[0])
            for part, array in self._cut_inputs().items()
            if not any(range_of(array[layout.extents[part].index(each)]) for each in corners)
        ]
        return [corner for corner in found if corner]

    def run_tiles(self, contexts: list[Context]) -> None:
        op = self._op
        for context in contexts[1:]:
            for whole in self._wholes.values():
                if isinstance(whole, Box):
                    whole.memory.prepare(context.queue)
        workers = [
            partial(self._run_tile, context, Pool() if op.has_temporaries else nullcontext())
            for context in contexts
        ]
        combine = self._combine if op.reductions else None
        totals = run_tiles(self._layout.grid.count, workers, combine=combine)
        for reduction, total in zip(op.reductions, totals or (), strict=True):
            self._store(reduction, total)

    def _run_tile(self, context: Context, pool: Any, number: int) -> list[Any]:
        window, core = self._layout.ranges(number)
        tile = Tile(self._layout, self._wholes, window, core, number, self._seams)
        sequences = self._bound.setdefault(context, {})
        # Tiles of one shape share their bound ops. The last may be longer in a scaled value.
        key = tuple(
            [
                (stop - start, stop == axis.length, last - first, last == axis.length)
                for (start, stop), (first, last), axis in zip(
                    window, core, self._layout.grid.axes, strict=True
                )
            ]
        )
        if key not in sequences:
            sequences[key] = self._bind(context, tile)
        with pool:
            self._run_ops(context, tile, sequences[key])
            if tile.gaps:
                self._check_gaps(context, tile)
        return [reduction.pick(tile.partials) for reduction in self._op.reductions]

    def _bind(self, context: Context, tile: Tile, check: Check | None = None) -> BoundSequence:
        sizes = self._layout.sizes(tile.window, tile.core)
        ops = [op for op in self._op.ops_for(sizes) if tile.observe or type(op) is not Watch]
        return BoundSequence(check(ops) if check else ops, context, sizes)

    def _run_ops(self, context: Context, tile: Tile, sequence: BoundSequence) -> None:
        for slot, given, extent in self._parameters:
            context.memories[slot] = given[extent.index(tile.window)] if extent else given
        context.tile = tile
        try:
            sequence()
        finally:
            context.tile = None
            context.unmap()
        context.wait()

    def _trial(
        self,
        context: Context,
        window: Ranges,
        core: Ranges | None = None,
        check: Check | None = None,
        **fields: Any,
    ) -> Tile:
        tile = Tile(self._layout, self._wholes, window, core or self._core_in(window), **fields)
        self._run_ops(context, tile, self._bind(context, tile, check))
        return tile

    def _core_in(self, window: Ranges) -> Ranges:
        """Any core that the pool has room for."""
        grid = self._layout.grid
        return [
            (start, stop if count == 1 else min(stop, start + size))
            for (start, stop), size, count in zip(window, grid.core, grid.counts, strict=True)
        ]

    def _check_gaps(self, context: Context, tile: Tile) -> None:
        """Raise unless rounding explains the gaps at a tile's seams."""
        judged = set()
        for part, gap, largest, seam in tile.gaps:
            if gap <= self._rounding.get(part, 0):
                continue
            if seam not in judged:
                axis, other, position = seam
                windows = tile.window, self._layout.ranges(other)[0]
                where = f"the tiles that meet at {position:,} along axis {axis}"
                trials.compare(partial(self._trial, context), self._layout, *windows, where)
                judged.add(seam)
            self._rounding[part] = min(LIKE_ROUNDING * gap, seams.MOST_NOISE * largest)

    def _try_corner(self, corner: Ranges) -> None:
        grid, trial = self._layout.grid, partial(self._trial, self._context)
        for pair in trials.halves(grid, corner, overlapping=True) if grid.seams else ():
            for half in pair:
                where = "its results for a corner, whole and in tiles,"
                trials.compare(trial, self._layout, corner, half, where)
        core = self._core_in(corner)

        def result(reduction: Reduction, part: Ranges, alter: Alter) -> Any:
            # Only a stage with seams has a core that differs from its window.
            tile = trial(corner if grid.seams else part, part, alter=alter)
            return reduction.pick(tile.partials)

        for reduction, combine in zip(self._op.reductions, self._combiners, strict=True):
            of = partial(result, reduction)
            for pair in trials.halves(grid, core, overlapping=False):
                reductions.require_same(
                    f"layer {reduction.layer.name!r}",
                    partial(of, core),
                    lambda alter, of=of, pair=pair: [of(half, alter) for half in pair],  # type: ignore[misc]
                    combine,
                )

    def _parameter(self, parameter: TileParameter) -> tuple[int, Any, Any]:
        given = self._context.memories[parameter.slot]
        if parameter.like is None or isinstance(given, int | float) or not np.ndim(given):
            return parameter.tile_slot, given, None
        extent = self._layout.extents[parameter.like]
        try:
            return parameter.tile_slot, np.broadcast_to(given, extent.info.shape), extent
        except ValueError:
            raise LayerError(
                f"layer {parameter.like.whole.name!r} got a parameter of shape {np.shape(given)}, "
                f"which does not broadcast to {extent.info.shape}"
            ) from None

    def _combine(self, totals: list[Any], results: list[Any]) -> list[Any]:
        for number, (reduction, combine) in enumerate(
            zip(self._op.reductions, self._combiners, strict=True)
        ):
            try:
                totals[number] = combine(totals[number], results[number])
            except Exception as error:
                raise LayerError(
                    f"the reduce of layer {reduction.layer.name!r} raised "
                    f"{type(error).__name__}: {error}"
                ) from error
        return totals

    def _store(self, reduction: Reduction, total: Any) -> None:
        results = total if len(reduction.parts) > 1 else [total]
        for part, result in zip(reduction.parts, results, strict=True):
            whole, info = self._wholes[part], self._layout.extents[part].info
            if np.shape(result) != info.shape:
                raise LayerError(
                    f"the reduce of layer {reduction.layer.name!r} gave the shape "
                    f"{np.shape(result)}, and its output has {info.shape}"
                )
            if isinstance(whole, Box):
                data = bytes_of(np.ascontiguousarray(result, info.dtype))
                self._context.device.write(self._context.queue, whole.memory, 0, data)
            else:
                whole[...] = result


def _whole(part: Part, view: View, memory: Any) -> Array | Box:
    """A caller's array may have any strides here."""
    if not isinstance(memory, np.ndarray):
        return Box(memory, view.offset, view.info)
    if part.whole._root is part.whole and not memory.flags.c_contiguous:
        return memory
    array: Array = view.array(np.ascontiguousarray(memory), None)
    return array
