"""Chooses the tile and the number of threads, from a model of the time that each choice takes.

Nothing is timed, so the same call always gets the same tiles. The model's unit is the time that
element-wise arithmetic takes for one byte of its widest array, while that is in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from armalloc._checks import round_up
from armalloc._tiles.geometry import Axis, Grid

# Calling the function, and each array operation in it, costs as much as this many bytes.
CALL = 16 << 10
# Threads hand the GIL over around each array operation, which costs a tile this many bytes.
# Without a halo the operations are short, so threads meet at the GIL and sleep far more often.
HANDOVER, HANDOVER_WITHOUT_HALO = 48 << 10, 320 << 10
# Among many threads each handover wakes a sleeper, and only one can happen at a time. So tiles end
# at least this many units apart. It was 0.85 ms for 20 operations on 16 cores.
CONVOY = 448 << 10
# Starting a row of a tile costs this many bytes, so wide tiles beat square ones.
ROW = 128
# Each doubling of a thread's memory beyond the cache adds this much for each byte.
CACHE_MISS = 0.12
# A function with a halo costs more for each byte: this much per element of halo, up to a bound.
HALO, MOST_FOR_HALO = 0.25, 2.0
# Each byte of a chunk costs this much to read, wanted or not; to write; and to write in part, which
# means reading and writing the whole chunk while other threads wait.
DECODE, ENCODE, REWRITE = 2.0, 2.0, 12.0
# Several threads' tiles never cover more of the array than this.
MOST_IN_FLIGHT = 0.25
# Memory counts as time. Each doubling of it multiplies the time by this,
PER_DOUBLING = 1.03
# and tiles that together cover this share of the array double the time.
COSTLY_SHARE = 0.32
# A reproducible grid is the best one for this machine, whatever the real one is.
NOMINAL_THREADS, NOMINAL_CACHE = 8, 1 << 20


@dataclass(frozen=True)
class Cost:
    """The bytes that a tile takes. A position is one index into all of the grid's axes."""

    widest: float  # for each position, in the widest array
    working: float  # for each position of the window, in all arrays that are alive at once
    fixed: int = 0  # for each thread, whatever its tile
    seam: float = 0  # for each position of a seam that waits for its other tile
    slack: int = 0  # for each thread: what the system may keep resident beyond these
    shared_slack: int = 0  # the same, for all threads together

    def memory(self, grid: Grid, threads: int) -> int:
        """The working memory of `threads` tiles at once."""
        tile = self.fixed + self.working * math.prod(grid.window)
        # A limit of a few pages could never be met if it had to cover all the slack.
        slack = self.slack if threads > 1 else min(self.slack, tile)
        total = threads * (tile + slack) + self.seam * grid.waiting_positions(threads)
        return math.ceil(total + min(self.shared_slack, total))


@dataclass(frozen=True)
class Choice:
    grid: Grid
    threads: int
    memory: int  # above the limit if nothing fits; it is then the least limit that would do


def choose_tiles(
    axes: Sequence[Axis],
    cost: Cost,
    threads: int,
    limit: int | None = None,
    *,
    seams: bool = True,
    reproducible: bool = False,
    frugal: bool = True,
) -> Choice:
    """The fastest way to run on at most `threads` threads within `limit` bytes.

    A `reproducible` grid depends neither on `threads` nor on the machine, as a reduction needs.
    A `frugal` choice gives up a little time for much less memory.
    """
    grids = list(shrinking_grids(axes, cost, seams))
    most, cached = (NOMINAL_THREADS, NOMINAL_CACHE) if reproducible else (threads, cache_bytes())

    def allowed(grid: Grid, count: int) -> bool:
        is_small = count == 1 or count * grid.share <= MOST_IN_FLIGHT
        return is_small and (limit is None or cost.memory(grid, count) <= limit)

    options, penalty = [], _penalty if frugal else lambda share: 1.0
    for grid in grids:
        tile = _tile_time(grid, cost, cached)
        options += [
            (_time(grid, tile, count) * penalty(count * grid.share), grid, count)
            for count in _fewer(most)
            if allowed(grid, count)
        ]
    if not options:
        grid = min(grids, key=lambda grid: cost.memory(grid, 1))
        return Choice(grid, 1, cost.memory(grid, 1))
    _, grid, count = min(options, key=lambda option: option[0])
    if reproducible:
        count = next(count for count in range(threads, 0, -1) if allowed(grid, count))
    return Choice(grid, count, cost.memory(grid, count))


@cache
def cache_bytes() -> int:
    """The size of one core's second-level cache."""
    with suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10 or NOMINAL_CACHE
    return NOMINAL_CACHE


def _penalty(share: float) -> float:
    """By what factor a choice must be faster, to be worth covering this share of the array."""
    return math.pow(PER_DOUBLING, math.log2(share)) * (1 + (share / COSTLY_SHARE) ** 2)


def _fewer(threads: int) -> Iterator[int]:
    while threads:
        yield threads
        threads = threads * 7 // 8


def shrinking_grids(axes: Sequence[Axis], cost: Cost, seams: bool) -> Iterator[Grid]:
    """From one tile down to the smallest, each time along the axis that adds the least work."""
    grid = Grid(axes, [axis.length for axis in axes], seams)
    while True:
        yield grid
        smaller = [
            Grid(axes, (*grid.core[:number], size, *grid.core[number + 1 :]), seams)
            for number, axis in enumerate(axes)
            if (size := _smaller_core(axis, grid.core[number], seams))
        ]
        if not smaller:
            return
        grid = min(smaller, key=lambda grid: grid.count * _work(grid, cost))


def _smaller_core(axis: Axis, size: int, seams: bool) -> int:
    """About 0.7 of `size`, or 0 if no smaller core has a smaller window."""
    if axis.reach is None:
        return 0
    step = axis.reach.step
    if size <= max(step, axis.least - 2 * axis.reach.margin - step * seams):
        return 0
    aligned = math.lcm(step, axis.write_chunk if axis.write_chunk > 1 else axis.read_chunk)
    unit = aligned if size > aligned else step
    # Even parts, so that the last tile is not a sliver.
    parts = math.ceil(axis.length / max(size * 0.75, 1))
    even = -(-axis.length // (parts * unit)) * unit
    return min(even, (size - 1) // unit * unit)


def _work(grid: Grid, cost: Cost) -> float:
    """What one tile takes, if it fits the cache."""
    # The array's two ends have no halo, which spares as much as one tile's.
    mean = [
        size - (size - core) / n
        for size, core, n in zip(grid.window, grid.core, grid.counts, strict=True)
    ]
    cut = [number for number, count in enumerate(grid.counts) if count > 1]
    work = math.prod(mean) * cost.widest + ROW * math.prod(mean[: cut[-1] if cut else 0])
    if any(axis.read_chunk > 1 for axis in grid.axes):
        work += (
            DECODE * math.prod(map(_read_length, grid.axes, grid.core, grid.window)) * cost.widest
        )
    if any(axis.write_chunk > 1 for axis in grid.axes):
        written = tuple(map(_written_length, grid.axes, grid.core))
        work += (ENCODE if written == grid.core else REWRITE) * math.prod(written) * cost.widest
    return work


def _read_length(axis: Axis, core: int, window: int) -> int:
    """The mean length of the chunks that a window lies in."""
    chunk = axis.read_chunk
    if core % chunk:
        return min(window + chunk - 1, axis.length)
    before = axis.reach.margin if axis.reach else 0
    return min(round_up(before, chunk) + round_up(window - before, chunk), axis.length)


def _written_length(axis: Axis, core: int) -> int:
    if core % axis.write_chunk and core < axis.length:
        return core + axis.write_chunk - 1
    return core


def _tile_time(grid: Grid, cost: Cost, cached: int) -> float:
    doublings = math.log2(max(cost.working * math.prod(grid.window) / cached, 1))
    for_halo = min(HALO * grid.halo, MOST_FOR_HALO)
    return CALL + _work(grid, cost) * (1 + for_halo + CACHE_MISS * doublings)


def _time(grid: Grid, tile: float, threads: int) -> float:
    handover = HANDOVER if grid.halo else HANDOVER_WITHOUT_HALO
    parallel = -(-grid.count // threads) * (tile + handover * (threads > 1))
    # The longer of the two sets the pace, and both matter only where they are alike.
    return math.hypot(parallel, grid.count * CONVOY * (1 - 1 / threads) ** 4)
