"""One tile of `map_tiles`: read its window, call the function, check it, and write its core."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from armalloc._tiles import seams
from armalloc._tiles.calls import WHOLE, Call, Result
from armalloc._tiles.corners import Survey
from armalloc._tiles.datasets import Dataset
from armalloc._tiles.geometry import Grid, Index, Span
from armalloc._tiles.seams import Array
from armalloc.errors import LayerError
from armalloc.numpy import Pool


class TileRunner:
    """What the threads of one call share."""

    def __init__(self, call: Call, grid: Grid, survey: Survey, targets: Sequence[Dataset]) -> None:
        self._call, self._grid, self._targets = call, grid, targets
        self._results, self._range_finder = survey.results, survey.range_finder
        self._seams = seams.Seams()
        # By result: the largest gap that is known to be rounding.
        self._rounding = [0.0] * len(self._results)

    def write_tile(self, pool: Pool, index: int) -> None:
        # A difference is judged only once the tile's arrays are freed, since that takes their room.
        for number, gap, axis, other, position in self._compute_and_write(pool, index):
            for tile in (index, other):
                if gap > self._rounding[number]:
                    allowed = seams.allowance(gap, partial(self._recompute, pool, tile, number))
                    self._rounding[number] = max(allowed, self._rounding[number])
            if gap > self._rounding[number]:
                where = f"the tiles that meet at {position:,} along axis {axis}"
                call = self._call
                raise seams.reaches_further(call.name, call.halo, where, gap, optional=True)

    def reduce_tile(self, pool: Pool, index: int) -> Any:
        """A reduction's result for a tile's core. Its window may overlap a neighbour's."""
        spans = self._grid.tile(index)
        cores = [span._replace(window_start=span.start, window_stop=span.stop) for span in spans]
        window = self._window(cores)
        result = self._call.tile(window, pool)
        if self._range_finder and self._range_finder.wants(index, result):
            self._range_finder.measure(index, window, pool)
        return result

    def _window(self, spans: Sequence[Span]) -> Index:
        return tuple(
            slice(span.window_start, span.window_stop) if axis.reach else WHOLE
            for span, axis in zip(spans, self._grid.axes, strict=True)
        )

    def _recompute(self, pool: Pool, index: int, number: int, alter: seams.Alter) -> Array:
        call, window = self._call, self._window(self._grid.tile(index))
        return call.arrays_in(call.on(call.read(window, pool), pool, alter))[number]

    def _compute_and_write(self, pool: Pool, index: int) -> list[tuple[int, float, int, int, int]]:
        """Compute and write a tile, and return the seams at which it differs from a neighbour."""
        call, spans, gaps = self._call, self._grid.tile(index), []
        window = self._window(spans)
        parts = call.arrays_in(call.tile(window, pool), len(self._results))
        for number, part in enumerate(parts):
            result = self._results[number]
            shape, core, place = result.layout(spans)
            if part.shape != shape or part.dtype != result.dtype:
                raise self._misfit(spans, part, result)
            for axis, other, position in self._grid.seams_of(index):
                step = self._grid.axes[axis].reach.step  # type: ignore[union-attr]
                first = result.at(axis, spans[axis].window_start)
                start, stop = result.at(axis, position), result.at(axis, position + step)
                shared = part[(*core[:axis], slice(start - first, stop - first), *core[axis + 1 :])]
                if gap := self._seams.difference((number, axis, min(index, other)), shared):
                    gaps.append((number, gap, axis, other, position))
            self._targets[number].write(place, part[core])
        if self._range_finder and self._range_finder.wants(index, parts):
            parts = part = shared = None  # type: ignore[assignment]  # measuring takes their room
            self._range_finder.measure(index, window, pool)
        return gaps

    def _misfit(self, spans: Sequence[Span], part: Array, result: Result) -> LayerError:
        name = self._call.name
        if part.dtype != result.dtype:
            return LayerError(
                f"{name} returned {result.dtype} for one tile and {part.dtype} for another; "
                "convert its result with astype"
            )
        window = [span.window_stop - span.window_start for span in spans]
        return LayerError(self._call.wrong_shape(window, part))
