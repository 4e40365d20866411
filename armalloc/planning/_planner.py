"""The entry points of planning."""

from collections.abc import Callable

import numpy as np

from armalloc.errors import PlanError
from armalloc.planning._first import first_fit
from armalloc.planning._plans import BlobPlan, Plan, Progress
from armalloc.planning._trace import Trace, require_trace
from armalloc.planning._validate import validate


def plan(
    trace: Trace,
    *,
    capacity: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
) -> Plan:
    """Give each buffer an offset."""
    require_trace(trace)
    plans = []
    for key in (trace.size, trace.upper - trace.lower):
        offsets = trace.fixed.copy()
        order = np.argsort(-key, kind="stable")
        first_fit(trace.lower, trace.upper, trace.size, trace.alignment, order, offsets)
        size = (offsets + trace.size).max(initial=0)
        plans.append(Plan(trace, offsets, bool(size == trace.lower_bound) and not trace.has_gaps))
    best = min(plans, key=lambda found: found.size)
    validate(trace, best.offsets)
    if capacity is not None and best.size > capacity:
        proven = capacity < trace.lower_bound and not trace.has_gaps
        raise PlanError(f"no plan found within {capacity:,} bytes", proven)
    return best


def plan_blobs(trace: Trace) -> BlobPlan:
    """Give each buffer a blob."""
    require_trace(trace)
    order = np.argsort(-trace.size, kind="stable")
    blob_of, ones = np.full(len(trace), -1), np.ones(len(trace), np.int64)
    first_fit(trace.lower, trace.upper, ones, ones, order, blob_of)
    sizes = np.zeros(blob_of.max(initial=-1) + 1, np.int64)
    alignments = np.ones_like(sizes)
    np.maximum.at(sizes, blob_of, trace.size)
    np.lcm.at(alignments, blob_of, trace.alignment)
    moments, depth, bound = np.unique(trace.lower), 0, 0
    live = np.zeros_like(moments)
    for row in order:
        during = live[slice(*moments.searchsorted((trace.lower[row], trace.upper[row])))]
        during += 1
        if during.max() > depth:
            depth, bound = depth + 1, bound + int(trace.size[row])
    return BlobPlan(trace, blob_of, sizes, alignments, bound)
