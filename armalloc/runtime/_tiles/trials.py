"""Finds the layer that reaches further than its halo, by trials: tiles that store nothing.

Two windows that overlap must give the same for each layer, except near their inner edges. After
each layer, the second trial goes on with the first's values. So a layer is judged only on its own
rounding, however much later layers magnify that.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from armalloc._checks import round_up
from armalloc._tiles import seams
from armalloc._tiles.backgrounds import range_of
from armalloc._tiles.geometry import Grid, Index, halo_of
from armalloc._tiles.seams import Alter, Array
from armalloc.runtime._tiles.layout import Layout, Part, Ranges
from armalloc.runtime._tiles.ops import Tile, Watch

Trial = Callable[..., Tile]  # takes a window, and any of Tile's fields

# A corner has about this many positions, or a tile's if fewer, so that there is enough to compare.
POSITIONS = 1 << 14


def compare(trial: Trial, layout: Layout, first: Ranges, second: Ranges, where: str) -> None:
    """Raise LayerError if a layer gives other results in `first` than in `second`."""
    kept: dict[Watch, Array] = {}
    gaps: dict[Watch, float] = {}

    def keep(watch: Watch, array: Array) -> bool:
        kept[watch] = array[_overlap(layout, watch, first, second)].copy()
        return False

    def replace(watch: Watch, array: Array) -> bool:
        shared, other = array[_overlap(layout, watch, second, first)], kept.pop(watch)
        if not (gap := seams.difference(shared, other)):
            return False
        if gap > seams.rounding(array):
            gaps[watch] = gap
        shared[...] = other
        return True

    trial(first, observe=keep)
    trial(second, observe=replace)
    for watch, gap in gaps.items():
        results = (partial(_result, trial, window, watch) for window in (first, second))
        if all(gap > seams.allowance(gap, result) for result in results):
            halo = halo_of(watch.layer.reaches)
            raise seams.reaches_further(f"layer {watch.layer.name!r}", halo, where, gap)


def corners(layout: Layout) -> Iterator[Ranges]:
    """Small windows at the start and in the middle, since a picture's border is often flat."""
    grid = layout.grid
    axes: list[Any] = list(grid.axes)
    cut = [number for number, count in enumerate(grid.counts) if count > 1]
    extent = next(each for part, each in layout.extents.items() if part.cuts)
    sizes = [axis.length for axis in axes]
    most = {n: grid.window[n] // axes[n].reach.step * axes[n].reach.step for n in cut}
    for n in cut:
        sizes[n] = min(2 * round_up(axes[n].least, axes[n].reach.step), most[n])
    for n in cut:
        while 2 * sizes[n] <= most[n]:
            info = extent.info_of([(0, size) for size in sizes])
            if info.nbytes >= POSITIONS * info.dtype.itemsize:
                break
            sizes[n] *= 2
    yield [(0, size) for size in sizes]
    starts = [0] * len(axes)
    for n in cut:
        step = axes[n].reach.step
        # It ends before the last whole step, so that it takes in nothing that is left over.
        starts[n] = (axes[n].length - sizes[n]) // 2 // step * step
    yield [(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def around_peak(layout: Layout, part: Part, array: Array, corner: Ranges) -> Ranges | None:
    """`corner`, moved to the value furthest from its own. None if `array` is all one value."""
    grid, extent = layout.grid, layout.extents[part]
    background = np.nan_to_num(float(array[extent.index(corner)].flat[0]))
    best = None
    for number in range(grid.count):
        index = extent.index(layout.ranges(number)[0])
        if (found := range_of(array[index])) is None:
            continue
        peak = max(found, key=lambda value: abs(value - background))
        if best is None or abs(peak - background) > abs(best[0] - background):
            best = peak, index
    if best is None:
        return None
    peak, index = best
    place = np.unravel_index((array[index] == peak).argmax(), array[index].shape)
    moved = list(corner)
    for own, number, scale, _ in part.cuts:
        if grid.counts[number] > 1:
            axis: Any = grid.axes[number]
            size, step = corner[number][1] - corner[number][0], axis.reach.step
            middle = int((index[own].start + int(place[own])) / scale)
            start = max(min(middle - size // 2, axis.length - size), 0) // step * step
            moved[number] = start, start + size
    return moved


def fullest_tile(layout: Layout, inputs: dict[Part, Array]) -> tuple[Ranges, Ranges]:
    """The window whose middle is least like the first tile's, and a small window in that middle.

    An erosion may erase its seams and small corners alike, but leaves the middle of a solid tile.
    In a tie, as when there are no `inputs` on the host to look at, the middle tile is taken.
    """
    grid = layout.grid

    def middle(number: int, least: bool) -> Ranges:
        ranges = layout.ranges(number)[0]
        for n, axis in enumerate(grid.axes):
            if axis.reach and grid.counts[n] > 1:
                (start, stop), step = ranges[n], axis.reach.step
                size = round_up(axis.least, step) if least else step
                start += max(stop - start - size, 0) // 2 // step * step
                ranges[n] = start, min(start + size, stop)
        return ranges

    def levels(number: int) -> list[float]:
        ranges = middle(number, least=False)
        return [a[layout.extents[part].index(ranges)].mean() for part, a in inputs.items()]

    with np.errstate(all="ignore"):
        found = np.nan_to_num([levels(number) for number in range(grid.count)])
        contrast = abs(found - found[0]).sum(1)
    fullest = np.flatnonzero(contrast == contrast.max())
    number = int(fullest[len(fullest) // 2])
    return layout.ranges(number)[0], middle(number, least=True)


def halves(grid: Grid, corner: Ranges, overlapping: bool) -> Iterator[tuple[Ranges, Ranges]]:
    """The corner's two halves, along each axis that is cut."""
    for number, (axis, count) in enumerate(zip(grid.axes, grid.counts, strict=True)):
        start, stop = corner[number]
        if count == 1 or axis.reach is None or stop - start < 2 * axis.reach.step:
            continue
        step, near, far = axis.reach.step, corner.copy(), corner.copy()
        size = (stop - start) // 2 // step * step
        if overlapping:
            size = min(max(size, round_up(axis.least, step)), stop - start - step)
        near[number] = start, start + size
        far[number] = stop - size if overlapping else start + size, stop
        yield near, far


def _overlap(layout: Layout, watch: Watch, window: Ranges, other: Ranges) -> Index:
    """Where in `window` both must agree. An edge that they share is the same to both."""
    ranges = list(window)
    for _, axis, _, margin in watch.part.cuts:
        (start, stop), (other_start, other_stop) = window[axis], other[axis]
        low = max(start, other_start) + margin * (start != other_start)
        high = min(stop, other_stop) - margin * (stop != other_stop)
        ranges[axis] = (low, high) if low < high else (start, start)
    return layout.extents[watch.part].within(window, ranges)


def _result(trial: Trial, window: Ranges, wanted: Watch, alter: Alter) -> Array:
    found = []

    def keep(watch: Watch, array: Array) -> bool:
        if watch is wanted:
            found.append(array.copy())
        return False

    trial(window, observe=keep, alter=alter)
    return found[0]
