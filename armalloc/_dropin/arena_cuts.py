"""Cuts a plan into arenas that can come and go one by one, and counts what they cost."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._dropin.core import Core
from armalloc.planning import Trace
from armalloc.planning._regions import cut_into_regions
from armalloc.planning._trace import Column

Placer = Callable[[Trace], Column]  # gives the offsets of a plan
# Unless one block is larger, a fine cut has arenas of this share of the plan.
FINE_SHARE = 8
# Small blocks get arenas of their own, so that they never keep a large one, where that costs only
# this share of the plan.
SLIGHT = 64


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


def cut(trace: Trace, offsets: Column, largest: int, core: Core, place: Placer) -> Places:
    """Arenas of up to `largest` bytes, cut again between blocks wherever that costs nothing."""
    spread = cut_into_regions(trace, offsets, largest, place)
    bases = np.cumsum([0, *(region.size for region in spread.regions)])
    starts = bases[spread.region_of] + spread.offsets
    run_of, run_starts, _ = runs_of(starts, starts + trace.size)
    # Short runs of one region stay together, or there could be an arena for each block.
    region_of_run = bases.searchsorted(run_starts, "right")
    group = region_of_run + run_starts // max(bases[-1] // SLIGHT, 1)
    _, first_runs, arena_of_run = np.unique(group, return_index=True, return_inverse=True)
    arena_of = arena_of_run[run_of]
    offsets = starts - run_starts[first_runs][arena_of]
    sizes = np.zeros(len(first_runs), np.int64)
    for arena in range(len(sizes)):
        rows = arena_of == arena
        if core.stagger:
            moved = staggered(offsets[rows], trace.size[rows], core.alignment)
            if (moved + trace.size[rows]).max() <= core.max_region_size:
                offsets[rows] = moved
        sizes[arena] = (offsets[rows] + trace.size[rows]).max()
    return Places(arena_of, offsets, sizes)


def cuts_of(trace: Trace, core: Core, place: Placer) -> list[Places]:
    """A fine cut, whose arenas are easily reused, and then a coarse one, which may be smaller."""
    peak = trace.lower_bound
    slight = np.zeros(len(trace), bool)
    for share in 8 ** np.arange(1, 7):
        rows = trace.size < trace.size.max() // share
        if part_of(trace, rows).lower_bound * SLIGHT <= peak:
            slight = rows
            break
    main = part_of(trace, ~slight)
    offsets = place(main)
    fine = min(max(int(main.size.max()), peak // FINE_SHARE), core.max_region_size)
    cuts = [cut(main, offsets, largest, core, place) for largest in (fine, core.max_region_size)]
    if not slight.any():
        return cuts
    apart = cuts_of(part_of(trace, slight), core, place)[-1]
    joined = []
    for places in cuts:
        arena_of, offsets = np.empty((2, len(trace)), np.int64)
        arena_of[~slight], offsets[~slight] = places.arena_of, places.offsets
        arena_of[slight], offsets[slight] = apart.arena_of + len(places.arena_sizes), apart.offsets
        joined.append(Places(arena_of, offsets, np.append(places.arena_sizes, apart.arena_sizes)))
    return joined


def cost_of(places: Places, placed: Trace, others: Trace, results: list[Column]) -> int:
    """The most bytes needed at once: by those arenas that are in use and the heap's blocks, or by
    all arenas and the `results` of a pass that cannot take an arena's region for their own.
    """
    # On a line that gives each arena a stretch of its own, a run is a time of unbroken use.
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
