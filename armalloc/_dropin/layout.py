"""Turns the tapes of a loop's passes into one set of arenas, and a place for each temporary."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._dropin.core import Core
from armalloc._dropin.one_pass import PLACE_IN_HEAP, PLACE_LASTING, RESIZED
from armalloc.planning import Trace
from armalloc.planning._regions import cut_into_regions, quick_offsets

Column = NDArray[np.int64]
Placer = Callable[[Trace], Column]
# Unless one block is larger, a fine cut has arenas of this share of the plan.
FINE_SHARE = 8
# Small blocks get arenas of their own, so that they never keep a large one, where that costs only
# this share of the plan.
SLIGHT = 64


def alike_for(one: Column, other: Column) -> int:
    """The number of events with which two tapes both begin."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


class Recording:
    """The allocations of a tape, as `tape.pxd` describes it. Lasting ones end with the tape."""

    def __init__(self, tape: bytes, core: Core) -> None:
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


class Timeline:
    """Tapes one after another, so that they share their arenas.

    Where two begin alike, a pass cannot tell yet which it follows, so both must place each block of
    that beginning alike. Such blocks are twins.
    """

    def __init__(self, tapes: Sequence[Column]) -> None:
        self.starts = starts = np.cumsum([0, *map(len, tapes)])
        self.first_twin = np.arange(starts[-1])  # for each time, the time of that
        for one, other in combinations(range(len(tapes)), 2):
            length = alike_for(tapes[one], tapes[other])
            self.first_twin[starts[other] :][:length] = self.first_twin[starts[one] :][:length]

    def offsets_of(self, trace: Trace) -> Column:
        """Plan the largest tape first, and each other around the places that it shares."""
        twin = self.first_twin[trace.lower]
        if (twin == trace.lower).all():
            return quick_offsets(trace)
        tape = self.starts.searchsorted(trace.lower, "right")
        parts = [part_of(trace, tape == number) for number in np.unique(tape)]
        offsets = np.full(len(self.first_twin), -1)
        for part in sorted(parts, key=lambda part: -part.lower_bound):
            twins = self.first_twin[part.lower]
            fixed = offsets[twins]
            offsets[twins] = quick_offsets(
                Trace(part.lower, part.upper, part.size, part.alignment, fixed=fixed)
            )
        return offsets[twin]


class Places(NamedTuple):
    """Block i lies at `offsets[i]` in an arena of `arena_sizes[arena_of[i]]` bytes."""

    arena_of: Column
    offsets: Column
    arena_sizes: Column


class Layout(NamedTuple):
    """The arguments of `adopt_plan`."""

    tapes: list[Column]
    arena_sizes: list[int]
    peak: int  # the most bytes that a pass may take, in arenas and the heap

    def pinning(self, tape: bytes) -> set[tuple[int, int]]:
        """The position and size of each tenant that outlives this pass, in a larger arena."""
        events = np.frombuffer(tape, np.int64)
        steps = max(self.tapes, key=lambda steps: alike_for(steps[:, 0], events))
        lasting = np.zeros(len(events), bool)
        length = alike_for(steps[:, 0], events)
        lasting[:length] = steps[:length, 1] >= 0
        lasting[~events[events < 0]] = False
        positions = np.flatnonzero(lasting)
        arenas = steps[positions, 1]
        used = np.bincount(arenas, events[positions])[arenas]
        positions = positions[np.array(self.arena_sizes)[arenas] > used * 9 / 8]
        return set(zip(positions.tolist(), events[positions].tolist(), strict=True))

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


def lay_out(
    recordings: Sequence[Recording], core: Core, plain_bytes: int, with_arenas: bool
) -> Layout:
    """Where arenas would cost more than the `plain_bytes` that the heap needed, there are none."""
    timeline = Timeline([each.events for each in recordings])
    starts = timeline.starts
    lower = np.concatenate([each.lower + starts[i] for i, each in enumerate(recordings)])
    upper = np.concatenate([each.upper + starts[i] for i, each in enumerate(recordings)])
    size = -(-np.concatenate([each.size for each in recordings]) // core.alignment) * core.alignment
    whole, twin = Trace(lower, upper, size, core.alignment), timeline.first_twin[lower]
    chosen = ~np.isin(twin, twin[~np.concatenate([each.placeable for each in recordings])])
    peak = peak_of(lower, upper, np.concatenate([each.size for each in recordings]))

    steps = np.zeros((starts[-1], 3), np.int64)
    steps[:, 0], steps[:, 1] = np.concatenate([each.events for each in recordings]), PLACE_IN_HEAP
    steps[lower[np.concatenate([each.lasting for each in recordings])], 1] = PLACE_LASTING
    arena_sizes, allowance = [], peak + peak // 32
    if with_arenas and chosen.any():
        placed, others = part_of(whole, chosen), part_of(whole, ~chosen)
        fine, coarse = cuts_of(placed, core, timeline.offsets_of)
        results = [each.size[each.lasting] for each in recordings if core.has_regions]
        fine_cost, coarse_cost = (cost_of(each, placed, others, results) for each in (fine, coarse))
        places, cost = coarse, coarse_cost
        if fine_cost <= max(coarse_cost, peak + peak // SLIGHT):
            places, cost = fine, fine_cost
        if cost <= max(plain_bytes, allowance):
            steps[placed.lower, 1], steps[placed.lower, 2] = places.arena_of, places.offsets
            arena_sizes, allowance = places.arena_sizes.tolist(), max(cost, allowance)
    return Layout(np.split(steps, starts[1:-1]), arena_sizes, allowance)
