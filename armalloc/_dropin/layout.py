"""Turns the tapes of a loop's passes into one set of arenas, and a place for each temporary."""

from collections.abc import Iterable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._dropin.core import Core
from armalloc._dropin.one_pass import PLACE_IN_HEAP, PLACE_LASTING, RESIZED
from armalloc.planning import Trace
from armalloc.planning._regions import cut_into_regions, quick_offsets

Column = NDArray[np.int64]
# Unless one block is larger, a fine cut has arenas of this share of the plan.
FINE_SHARE = 8
# Blocks this much smaller than the plan get arenas of their own, so that they never keep a large
# one. They must be as few, too.
SLIGHT = 64


class Recording:
    """The allocations of a tape, as `tape.pxd` describes it. Lasting ones end with the tape."""

    def __init__(self, tape: bytes, core: Core) -> None:
        self.tape = tape
        self.events = events = np.frombuffer(tape, np.int64)
        self.lower = np.flatnonzero(events > 0)
        frees = np.flatnonzero(events < 0)
        freed_at = np.full(len(events), len(events))
        freed_at[~events[frees]] = frees
        self.upper = freed_at[self.lower]
        asked = events[self.lower] & (RESIZED - 1)
        self.size = asked + core.guard
        self.lasting = self.upper == len(events)
        resized = np.append(events >= RESIZED, [False, False])
        self.placeable = ~(self.lasting | resized[self.lower] | resized[self.upper + 1])
        self.placeable &= asked > core.largest_retailed
        kept = ~self.lasting
        self.trace = Trace(self.lower[kept], self.upper[kept], self.size[kept], core.alignment)

    def alike_for(self, other: "Recording") -> int:
        """The number of events with which both begin."""
        length = min(len(self.events), len(other.events))
        return int(np.append(self.events[:length] != other.events[:length], True).argmax())


class Places(NamedTuple):
    """Block i lies at `offsets[i]` in an arena of `arena_sizes[arena_of[i]]` bytes."""

    arena_of: Column
    offsets: Column
    arena_sizes: Column


class Layout(NamedTuple):
    """The arguments of `adopt_plan`."""

    tapes: list[Column]
    arena_sizes: list[int]
    peak: int

    def leave_to_heap(self, events: Iterable[tuple[int, int]]) -> None:
        """Unplace the allocations that have these positions and sizes, in whichever tape."""
        for steps, (position, size) in product(self.tapes, events):
            if position < len(steps) and steps[position, 0] == size and steps[position, 1] >= 0:
                steps[position, 1] = PLACE_IN_HEAP

    def without_arenas(self) -> "Layout":
        tapes = [steps.copy() for steps in self.tapes]
        for steps in tapes:
            steps[steps[:, 1] >= 0, 1] = PLACE_IN_HEAP
        return Layout(tapes, [], self.peak)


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


def cut(trace: Trace, offsets: Column, largest: int, core: Core) -> Places:
    """Arenas of up to `largest` bytes, cut again between blocks wherever that costs nothing."""
    spread = cut_into_regions(trace, offsets, largest)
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


def cuts_of(trace: Trace, core: Core) -> list[Places]:
    """A fine cut, whose arenas are easily reused, and then a coarse one, which may be smaller."""
    peak = trace.lower_bound
    slight = np.zeros(len(trace), bool)
    for share in (SLIGHT, SLIGHT**2, SLIGHT**3):
        rows = trace.size * share < trace.size.max()
        if part_of(trace, rows).lower_bound * SLIGHT <= peak:
            slight = rows
            break
    main = part_of(trace, ~slight)
    offsets = quick_offsets(main)
    fine = min(max(int(main.size.max()), peak // FINE_SHARE), core.max_region_size)
    cuts = [cut(main, offsets, largest, core) for largest in (fine, core.max_region_size)]
    if not slight.any():
        return cuts
    apart = cuts_of(part_of(trace, slight), core)[-1]
    joined = []
    for places in cuts:
        arena_of, offsets = np.empty((2, len(trace)), np.int64)
        arena_of[~slight], offsets[~slight] = places.arena_of, places.offsets
        arena_of[slight], offsets[slight] = apart.arena_of + len(places.arena_sizes), apart.offsets
        joined.append(Places(arena_of, offsets, np.append(places.arena_sizes, apart.arena_sizes)))
    return joined


def cost_of(places: Places, placed: Trace, others: Trace) -> int:
    """The most bytes needed at once: by all arenas, or by those in use and the heap's blocks."""
    # On a line that gives each arena a stretch of its own, a run is a time of unbroken use.
    stride = int(placed.upper.max()) + 1
    shift = places.arena_of * stride
    _, starts, ends = runs_of(placed.lower + shift, placed.upper + shift)
    in_use = peak_of(
        np.append(starts % stride, others.lower),
        np.append(ends % stride, others.upper),
        np.append(places.arena_sizes[starts // stride], others.size),
    )
    return max(in_use, int(places.arena_sizes.sum()))


def lay_out(recordings: Sequence[Recording], core: Core, plain_bytes: int) -> Layout:
    """Plan the passes one after another in time, so that they share their arenas.

    Where arenas would cost more than the `plain_bytes` that the heap needed, it places every block.
    """
    placeable = [each.placeable.copy() for each in recordings]
    for pair in combinations(range(len(recordings)), 2):
        fork = recordings[pair[0]].alike_for(recordings[pair[1]])
        for index in pair:
            placeable[index] &= (recordings[index].lower >= fork) | (recordings[index].upper < fork)
    starts = np.cumsum([0, *(len(each.events) for each in recordings)])
    lower = np.concatenate([each.lower + starts[i] for i, each in enumerate(recordings)])
    upper = np.concatenate([each.upper + starts[i] for i, each in enumerate(recordings)])
    size = -(-np.concatenate([each.size for each in recordings]) // core.alignment) * core.alignment
    whole, chosen = Trace(lower, upper, size, core.alignment), np.concatenate(placeable)
    peak = peak_of(lower, upper, np.concatenate([each.size for each in recordings]))

    steps = np.zeros((starts[-1], 3), np.int64)
    steps[:, 0], steps[:, 1] = np.concatenate([each.events for each in recordings]), PLACE_IN_HEAP
    steps[lower[np.concatenate([each.lasting for each in recordings])], 1] = PLACE_LASTING
    arena_sizes = []
    if chosen.any():
        placed, others = part_of(whole, chosen), part_of(whole, ~chosen)
        fine, coarse = cuts_of(placed, core)
        fine_cost, coarse_cost = cost_of(fine, placed, others), cost_of(coarse, placed, others)
        places, cost = coarse, coarse_cost
        if fine_cost <= max(coarse_cost, peak + peak // SLIGHT):
            places, cost = fine, fine_cost
        if cost <= max(plain_bytes, peak + peak // 16):
            steps[placed.lower, 1], steps[placed.lower, 2] = places.arena_of, places.offsets
            arena_sizes = places.arena_sizes.tolist()
    return Layout(np.split(steps, starts[1:-1]), arena_sizes, peak)
