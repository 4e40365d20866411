"""Turns groups' lifetimes into the regions of a pool, and a place in them for each tensor."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from armalloc._planned.lifetimes import Life, trace_of
from armalloc.errors import OutOfMemoryError, TraceError
from armalloc.planning import BlobPlan, Plan, Trace, plan, plan_blobs
from armalloc.planning._regions import RegionSpec, cut_into_regions


class Placement(NamedTuple):
    """One group's plan. Tensor i lies at `offsets[i]` in region `region_of[i]`."""

    plan: Plan | BlobPlan
    regions: list[RegionSpec]
    region_of: list[int]
    offsets: list[int]


# Takes a trace, the size of the largest region and a time limit.
Placer = Callable[[Trace, int, float | None], Placement]


def place_in_blobs(trace: Trace, max_region_size: int, time_limit: float | None) -> Placement:
    if (trace.fixed >= 0).any():
        raise TraceError("blobs have no offsets to fix; use an OffsetLifetimeManager")
    blobs = plan_blobs(trace)
    # Largest first, so that groups share regions rank by rank.
    order = np.argsort(-np.asarray(blobs.sizes), kind="stable")
    regions = [RegionSpec(int(blobs.sizes[blob]), int(blobs.alignments[blob])) for blob in order]
    return Placement(blobs, regions, np.argsort(order)[blobs.blob_of].tolist(), [0] * len(trace))


def place_at_offsets(trace: Trace, max_region_size: int, time_limit: float | None) -> Placement:
    whole = plan(trace, time_limit=time_limit)
    if whole.size > max_region_size and (trace.fixed >= 0).any():
        raise OutOfMemoryError(
            f"fixed offsets need one region of {whole.size:,} bytes, "
            f"and the largest is {max_region_size:,}"
        )
    regions, region_of, offsets = cut_into_regions(trace, whole.offsets, max_region_size)
    return Placement(whole, regions, region_of.tolist(), offsets.tolist())


def place(
    placer: Placer,
    lives: Sequence[Life],
    alignment: int,
    max_region_size: int,
    time_limit: float | None,
) -> Placement:
    for life in lives:
        if life.fixed > 0 and life.fixed % alignment:
            raise TraceError(
                f"tensor {life.name!r} is fixed at offset {life.fixed}, and the allocator needs "
                f"multiples of {alignment}; plan the trace with that alignment"
            )
    trace = trace_of(lives, alignment)
    largest = int(trace.size.argmax())
    if trace.size[largest] > max_region_size:
        raise OutOfMemoryError(
            f"tensor {trace.ids[largest]!r} needs {trace.size[largest]:,} bytes, and the "
            f"allocator's largest region has {max_region_size:,}; split the tensor"
        )
    return placer(trace, max_region_size, time_limit)


def shared_regions(placements: Sequence[Placement]) -> list[RegionSpec]:
    """Regions that suit each of the groups."""
    ranks = zip_longest(*(placed.regions for placed in placements), fillvalue=RegionSpec(0, 1))
    return [RegionSpec(*map(max, zip(*rank, strict=True))) for rank in ranks]
