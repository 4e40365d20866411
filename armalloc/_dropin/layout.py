"""Turns the logs of a loop's passes into one set of arenas, and a place for each temporary."""

from collections.abc import Iterable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from armalloc._dropin.arena_split import cost_of, part_of, peak_of, split_into_arenas
from armalloc._dropin.core import Core
from armalloc._dropin.one_pass import PLACE_IN_HEAP, PLACE_LASTING
from armalloc.planning import Trace
from armalloc.planning._regions import quick_offsets
from armalloc.planning._trace import Column


def alike_for(one: Column, other: Column) -> int:
    """The number of events with which two logs both begin."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


class Allocations:
    """The allocations of a log, as `pass_log.pxd` describes it. Lasting ones end with the log."""

    def __init__(self, log: bytes, core: Core) -> None:
        self.events = events = np.frombuffer(log, np.int64)
        self.lower = np.flatnonzero(events > 0)
        frees = np.flatnonzero(events < 0)
        freed_at = np.full(len(events), len(events))
        freed_at[~events[frees]] = frees
        self.upper = freed_at[self.lower]
        self.size = events[self.lower] + core.guard
        self.lasting = self.upper == len(events)
        kept = ~self.lasting
        self.trace = Trace(self.lower[kept], self.upper[kept], self.size[kept], core.alignment)


class Timeline:
    """Logs one after another, so that they share their arenas.

    Where two begin alike, a pass cannot tell yet which it follows, so both must place each block of
    that beginning alike. Such blocks are twins.
    """

    def __init__(self, logs: Sequence[Column]) -> None:
        self.starts = starts = np.cumsum([0, *map(len, logs)])
        self.first_twin = np.arange(starts[-1])  # for each event, its earliest twin, or itself
        for one, other in combinations(range(len(logs)), 2):
            length = alike_for(logs[one], logs[other])
            self.first_twin[starts[other] :][:length] = self.first_twin[starts[one] :][:length]

    def offsets_of(self, trace: Trace) -> Column:
        """Plan the largest log first, and each other around the places that it shares."""
        twin = self.first_twin[trace.lower]
        if (twin == trace.lower).all():
            return quick_offsets(trace)
        log = self.starts.searchsorted(trace.lower, "right")
        parts = [part_of(trace, log == number) for number in np.unique(log)]
        offsets = np.full(len(self.first_twin), -1)
        for part in sorted(parts, key=lambda part: -part.lower_bound):
            twins = self.first_twin[part.lower]
            fixed = offsets[twins]
            offsets[twins] = quick_offsets(
                Trace(part.lower, part.upper, part.size, part.alignment, fixed=fixed)
            )
        return offsets[twin]


class Layout(NamedTuple):
    """The arguments of `adopt_plan`."""

    logs: list[Column]
    arena_sizes: list[int]
    peak: int  # the most bytes that a pass may take, in arenas and the heap

    def pinning(self, log: bytes) -> set[tuple[int, int]]:
        """The position and size of each block that outlives this pass, in a larger arena."""
        events = np.frombuffer(log, np.int64)
        steps = max(self.logs, key=lambda steps: alike_for(steps[:, 0], events))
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
        """Unplace the allocations that have these positions and sizes, in whichever log."""
        for steps, (position, size) in product(self.logs, events):
            if position < len(steps) and steps[position, 0] == size and steps[position, 1] >= 0:
                steps[position, 1] = PLACE_IN_HEAP

    def without_arenas(self) -> "Layout":
        logs = [steps.copy() for steps in self.logs]
        for steps in logs:
            steps[steps[:, 1] >= 0, 1] = PLACE_IN_HEAP
        return Layout(logs, [], self.peak)


def lay_out(
    passes: Sequence[Allocations], core: Core, plain_bytes: int, with_arenas: bool
) -> Layout:
    """Where arenas would cost more than the `plain_bytes` that the heap needed, there are none."""
    timeline = Timeline([each.events for each in passes])
    starts = timeline.starts
    lower = np.concatenate([each.lower + starts[i] for i, each in enumerate(passes)])
    upper = np.concatenate([each.upper + starts[i] for i, each in enumerate(passes)])
    size = -(-np.concatenate([each.size for each in passes]) // core.alignment) * core.alignment
    whole, twin = Trace(lower, upper, size, core.alignment), timeline.first_twin[lower]
    lasting = np.concatenate([each.lasting for each in passes])
    chosen = ~np.isin(twin, twin[lasting])
    peak = peak_of(lower, upper, np.concatenate([each.size for each in passes]))

    steps = np.zeros((starts[-1], 3), np.int64)
    steps[:, 0], steps[:, 1] = np.concatenate([each.events for each in passes]), PLACE_IN_HEAP
    steps[lower[lasting], 1] = PLACE_LASTING
    arena_sizes, allowance = [], peak + peak // 32
    if with_arenas and chosen.any():
        placed, others = part_of(whole, chosen), part_of(whole, ~chosen)
        results = [each.size[each.lasting] for each in passes]
        places = split_into_arenas(placed, core, timeline.offsets_of)
        cost = cost_of(places, placed, others, results)
        if cost <= max(plain_bytes, allowance):
            steps[placed.lower, 1], steps[placed.lower, 2] = places.arena_of, places.offsets
            arena_sizes, allowance = places.arena_sizes.tolist(), max(cost, allowance)
    return Layout(np.split(steps, starts[1:-1]), arena_sizes, allowance)
