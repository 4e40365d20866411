"""Offset plans: the quick plan first, then a search if the caller asked for one."""

import math
import numbers
import os
import time
from collections.abc import Callable

import numpy as np

from armalloc._checks import checked_instance, checked_integer
from armalloc.errors import PlanError, TraceError
from armalloc.planning._plans import Plan, Progress
from armalloc.planning._solvers.parts import gather, split
from armalloc.planning._solvers.quick import quick_plan
from armalloc.planning._solvers.workers import Workers
from armalloc.planning._trace import Trace
from armalloc.planning._validate import validate

DEFAULT_TIME_LIMIT = 10.0
MAX_THREADS = 1024
GRACE_SECONDS = 0.05  # past a time limit, for the quick plan, so that a short limit costs little


def plan(
    trace: Trace,
    *,
    capacity: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
) -> Plan:
    """Give each buffer an offset, so that no two live buffers share a byte.

    With neither `capacity` nor `time_limit` this is the quick plan, the same on any machine. With
    `time_limit`, in seconds, a search shrinks it until then or until a proof. With `capacity` the
    search stops at the first plan that fits, and raises `PlanError` if there is none or if the
    limit, by default 10 seconds, runs out.

    The search runs on `threads` threads, by default one for each core. `progress` is called on the
    calling thread, many times a second; an exception from it ends the search and is passed on.
    """
    checked_instance(trace, Trace, "trace")
    if capacity is not None:
        capacity = checked_integer(capacity, "capacity")
        time_limit = DEFAULT_TIME_LIMIT if time_limit is None else time_limit
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and time_limit >= 0):
        raise TraceError(f"time_limit is {time_limit!r}; give a number of seconds, 0 or more")
    if threads is not None:
        threads = min(checked_integer(threads, "threads", 1), MAX_THREADS)
    seed = checked_integer(seed, "seed")
    if progress is not None and not callable(progress):
        raise TraceError(f"progress is {progress!r}; give a function that takes a Progress")
    started = time.monotonic()
    deadline = math.inf if time_limit is None else started + time_limit

    offsets = np.maximum(trace.fixed, 0)
    _check_fixed(trace)
    presolved, problems = split(trace, offsets)
    presolved = max(presolved, int(trace.fixed.max(initial=0)))  # an empty buffer can be fixed too

    def size() -> int:
        return max([presolved, *(problem.size for problem in problems)])

    def bound() -> int:
        return max([presolved, *(problem.bound for problem in problems)])

    def report() -> None:
        if progress is not None:
            progress(Progress(size(), trace.lower_bound, time.monotonic() - started))

    least = bound()
    if capacity is not None and capacity < least:
        raise _impossible(trace, capacity, least)
    # The last bytes of padding are not worth the quick plan's time, unless the trace is tiny.
    padding = min(int(trace.alignment.min()) - 1, least >> 10) if problems else 0
    quick_plan(problems, least + padding, lambda: time.monotonic() < deadline + GRACE_SECONDS)
    report()

    goal = bound() if capacity is None else capacity
    if time_limit is not None and bound() <= goal < size():
        above = [problem for problem in problems if problem.size > goal]
        Workers(above, goal, capacity is not None).run(
            threads or _usable_cores(), seed, deadline, report
        )
        report()
    if capacity is not None and capacity < bound():
        raise _impossible(trace, capacity, bound())
    if capacity is not None and capacity < size():
        raise PlanError(
            f"found no plan within {capacity:,} bytes in {time_limit:g} s, though one may exist;"
            f" the smallest takes {size():,}. Raise the time limit or the capacity"
        )
    gather(problems, offsets)
    return Plan(trace, offsets, size() <= bound() and not trace.has_gaps)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _check_fixed(trace: Trace) -> None:
    rows = np.flatnonzero(trace.fixed >= 0)
    if len(rows) < 2:
        return
    ids = [trace.ids[row] for row in rows.tolist()]
    try:
        validate(
            Trace(trace.lower[rows], trace.upper[rows], trace.size[rows], ids=ids),
            trace.fixed[rows],
        )
    except PlanError as error:
        raise PlanError(f"the fixed {error}", proven=not trace.has_gaps) from None


def _impossible(trace: Trace, capacity: int, least: int) -> PlanError:
    condition = " while gaps count as live" if trace.has_gaps else ""
    return PlanError(
        f"no plan fits in {capacity:,} bytes{condition}: any plan takes at least {least:,}."
        " Raise the capacity, or shrink the buffers at the peak",
        proven=not trace.has_gaps,
    )
