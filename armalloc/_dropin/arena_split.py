"""Splits a plan into arenas that can come and go one by one, and counts what they cost."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._dropin.core import Core
from armalloc.planning import Trace
from armalloc.planning._regions import cut_into_regions
from armalloc.planning._trace import Column

Placer = Callable[[Trace], Column]  # gives the offsets of a plan
SMALL_SHARE = 64  # the small blocks' own arenas may cost 1/64 of the plan
MOST_ARENAS = 64  # roughly; shorter ranges are joined, or each block could get an arena of its own


class Places(NamedTuple):
    """Block i lies at `offsets[i]` in an arena of `arena_sizes[arena_of[i]]` bytes."""

    arena_of: Column
    offsets: Column
    arena_sizes: Column


def peak_of(lower: Column, upper: Column, size: Column) -> int:
    return Trace(lower, upper, size).lower_bound


def part_of(trace: Trace, rows: NDArray[np.bool_]) -> Trace:
    return Trace(trace.lower[rows], trace.upper[rows], trace.size[rows], trace.alignment[rows])


def runs_of(starts: Column, ends: Column) -> tuple[Column, Column, Column]:
    """Join the intervals that overlap. Returns the run of each, and the runs' starts and ends."""
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(ends[order])
    opens = np.append(True, starts[order][1:] >= reach[:-1])
    run_of = np.empty_like(order)
    run_of[order] = np.cumsum(opens) - 1
    return run_of, starts[order][opens], reach[np.append(opens[1:], True)]


def staggered(offsets: Column, sizes: Column, step: int) -> Column:
    """Move each large block a step further up than the one below, for at most 0.2% more memory.

    Nothing moves less than what lies below it, so no two blocks come to collide.
    """
    starts = np.unique(offsets[sizes >= 256 * step])[1:]
    steps = np.minimum(starts.searchsorted(offsets, "right"), offsets.max() // (500 * step))
    moved: Column = offsets + steps * step
    return moved


def split_plan(trace: Trace, core: Core, place: Placer) -> Places:
    """Plan the trace, and split the plan at each offset that no block spans."""
    spread = cut_into_regions(trace, place(trace), core.max_region_size, place)
    bases = np.cumsum([0, *(region.size for region in spread.regions)])
    starts = bases[spread.region_of] + spread.offsets
    run_of, run_starts, _ = runs_of(starts, starts + trace.size)
    region_of_run = bases.searchsorted(run_starts, "right")
    group = region_of_run + run_starts // max(bases[-1] // MOST_ARENAS, 1)
    _, first_runs, arena_of_run = np.unique(group, return_index=True, return_inverse=True)
    arena_of = arena_of_run[run_of]
    offsets = starts - run_starts[first_runs][arena_of]
    sizes = np.zeros(len(first_runs), np.int64)
    for arena in range(len(sizes)):
        rows = arena_of == arena
        moved = staggered(offsets[rows], trace.size[rows], core.alignment)
        if (moved + trace.size[rows]).max() <= core.max_region_size:
            offsets[rows] = moved
        sizes[arena] = (offsets[rows] + trace.size[rows]).max()
    return Places(arena_of, offsets, sizes)


def split_into_arenas(trace: Trace, core: Core, place: Placer) -> Places:
    """Small blocks get arenas of their own, so that one which survives never pins a large arena."""
    below = (trace.size < trace.size.max() // 8**power for power in range(1, 7))
    most = trace.lower_bound // SMALL_SHARE
    small = next((rows for rows in below if part_of(trace, rows).lower_bound <= most), None)
    if small is None or not small.any():
        return split_plan(trace, core, place)
    main = split_plan(part_of(trace, ~small), core, place)
    apart = split_into_arenas(part_of(trace, small), core, place)
    arena_of, offsets = np.empty((2, len(trace)), np.int64)
    arena_of[~small], offsets[~small] = main.arena_of, main.offsets
    arena_of[small], offsets[small] = apart.arena_of + len(main.arena_sizes), apart.offsets
    return Places(arena_of, offsets, np.append(main.arena_sizes, apart.arena_sizes))


def cost_of(places: Places, placed: Trace, others: Trace, results: list[Column]) -> int:
    """The most bytes needed at once: by those arenas that are in use and the heap's blocks, or by
    all arenas and the `results` of a pass that cannot take an arena's region for their own.
    """
    # On a line that gives each arena a range of its own, a run is a time of unbroken use.
    stride = int(placed.upper.max()) + 1
    shift = places.arena_of * stride
    _, starts, ends = runs_of(placed.lower + shift, placed.upper + shift)
    in_use = peak_of(
        np.append(starts % stride, others.lower),
        np.append(ends % stride, others.upper),
        np.append(places.arena_sizes[starts // stride], others.size),
    )
    sizes = np.sort(np.append(places.arena_sizes, np.iinfo(np.int64).max))
    apart = (each[sizes[sizes.searchsorted(each)] > each + each // 4].sum() for each in results)
    return max(in_use, int(places.arena_sizes.sum() + max(apart, default=0)))
