"""Finds an erosion that reaches further than its halo, where the corners are empty.

SciPy's erosions take what lies beyond the edge for background. Two tiles then both erase their
seam, and agree. So the function is tried on a solid block, and on one that ends a step sooner.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from armalloc._tiles import outlines, seams
from armalloc._tiles.calls import WHOLE, Call, Result
from armalloc._tiles.geometry import Grid
from armalloc._tiles.seams import Array
from armalloc.numpy import Pool

# A block must be twice as thick as the erosion is deep. It gets at most this, plus its halos.
THICKNESS = 64
# If every tile gave background, tiles may be too thin. A block may then have the size of so many.
MOST_TILES = 8


def require_local(
    call: Call, results: Sequence[Result], grid: Grid, is_empty: bool, limit: int | None
) -> None:
    """`is_empty` says that every tile gave only background."""
    for tiles in (1, MOST_TILES) if is_empty else (1,):
        lengths = _lengths(grid, tiles)
        for is_negative in (False, True):
            gap = 0.0
            # The function may refuse such data, and the limit may leave no room for it.
            with suppress(Exception), np.errstate(all="ignore"):
                gap = _gap(call, results, grid, lengths, is_negative, Pool(limit))
            if gap:
                where = "its results for two solid blocks, one a little longer,"
                raise seams.reaches_further(call.name, call.halo, where, gap, optional=True)


def _lengths(grid: Grid, tiles: int) -> dict[int, int]:
    """A block's length along each axis that may be cut."""
    reaches = {number: axis.reach for number, axis in enumerate(grid.axes) if axis.reach}
    lengths = {}
    for number, reach in reaches.items():
        thickest = max(2 * (reach.margin + reach.step) + THICKNESS, 2 * grid.axes[number].least)
        longest = grid.window[number] if tiles == 1 else grid.axes[number].length
        lengths[number] = min(thickest, longest)
    while math.prod(lengths.values()) > tiles * math.prod(grid.window[n] for n in lengths):
        lengths[max(lengths, key=lengths.__getitem__)] -= 1
    return {n: lengths[n] // reach.step * reach.step for n, reach in reaches.items()}


def _gap(
    call: Call,
    results: Sequence[Result],
    grid: Grid,
    lengths: dict[int, int],
    is_negative: bool,
    pool: Pool,
) -> float:
    def compute(shorter: bool) -> Sequence[Array]:
        window = [WHOLE] * len(grid.axes)
        for number, length in lengths.items():
            axis = grid.axes[number]
            start = (axis.length - length) // 2
            window[number] = slice(start, start + length - shorter * axis.reach.step)  # type: ignore[union-attr]
        fill = partial(_fill, is_negative)
        return call.arrays_in(call.on(call.read(tuple(window), pool), pool, fill))

    longer = compute(shorter=False)
    if all((each == each.flat[0]).all() for each in longer):
        return 0.0
    for result, long, short in zip(results, longer, compute(shorter=True), strict=True):
        near, far = [WHOLE] * len(grid.axes), [WHOLE] * len(grid.axes)
        for number in lengths:
            reach, size = result.reaches[number], short.shape[number]
            assert reach is not None
            near[number] = slice(max(size - reach.scaled(reach.margin), 0))
            far[number] = slice(-max(size // 2, 1), None)
        ends = tuple(near), tuple(far)
        at_near, at_far = (seams.difference(long[end], short[end]) for end in ends)
        # What is erased moves with the far end. Rounding does not, though a threshold magnifies it.
        if at_near > seams.rounding(long) >= at_far:
            return at_near
    return 0.0


def _fill(is_negative: bool, part: Array) -> None:
    if part.dtype.kind in "biuf":
        part[...] = outlines.background_and_foreground(part, is_negative)[1]
