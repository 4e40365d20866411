"""Cuts a plan into several regions, for memory that cannot be had in one piece of its size."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from armalloc.planning._planner import plan
from armalloc.planning._trace import Column, Trace


class RegionSpec(NamedTuple):
    size: int
    alignment: int


class SpreadPlan(NamedTuple):
    """Buffer i lies at `offsets[i]` in `regions[region_of[i]]`."""

    regions: list[RegionSpec]
    region_of: Column
    offsets: Column


def quick_offsets(trace: Trace) -> Column:
    return plan(trace).offsets


def cut_into_regions(
    trace: Trace, offsets: Column, largest: int, replan: Callable[[Trace], Column] = quick_offsets
) -> SpreadPlan:
    """Each region takes what ends within `largest` bytes, in a plan of all that is left.

    `offsets` is the first such plan, and `replan` makes the others. Fixed offsets hold only in the
    first region. A buffer that is larger than `largest` gets a region that is larger too.
    """
    spread = SpreadPlan([], *np.zeros((2, len(trace)), np.int64))
    rest = np.arange(len(trace))
    while len(rest):
        if spread.regions:
            lower, upper = trace.lower[rest], trace.upper[rest]
            offsets = replan(Trace(lower, upper, trace.size[rest], trace.alignment[rest]))
        starts = np.where(trace.size[rest] > 0, offsets, 0)
        ends = starts + trace.size[rest]
        fits = ends <= max(largest, ends.min())
        taken, rest = rest[fits], rest[~fits]
        spread.region_of[taken], spread.offsets[taken] = len(spread.regions), starts[fits]
        spread.regions.append(RegionSpec(int(ends[fits].max()), int(trace.alignment[taken].max())))
    return spread
