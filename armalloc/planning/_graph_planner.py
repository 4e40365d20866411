"""Plans of graphs: a few ways to run the steps are planned, and the smallest is kept."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from armalloc._checks import checked_instance
from armalloc.errors import PlanError
from armalloc.planning._graphs.buffers import Aliasing, Buffers, assign_buffers
from armalloc.planning._graphs.check import check_plan
from armalloc.planning._graphs.demand import demands_of
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.order import best_order
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._planner import DEFAULT_TIME_LIMIT, plan
from armalloc.planning._plans import Plan, Progress
from armalloc.planning._trace import Trace

_NO_ALIASES = Aliasing(inplace=False, views=False, partial_views=False)


@dataclass
class _Way:
    """An order and its aliases, with the best plan so far."""

    order: Sequence[int]
    is_reordered: bool
    aliasing: Aliasing
    buffers: Buffers
    plan: Plan

    def preference(self) -> tuple[int, bool, bool]:
        """Among equals, the written order is the least surprise, and aliases spare copies."""
        return self.plan.size, self.is_reordered, not self.aliasing.inplace


def plan_graph(
    graph: Graph,
    inplace: bool = False,
    reorder: bool = False,
    *,
    capacity: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
) -> GraphPlan:
    """Give each value of a graph an offset, so that none is overwritten while it is needed.

    `inplace` turns on in-place steps and views, and `reorder` lets the steps run in another order.
    Neither makes the plan larger. The other options are those of `plan`.
    """
    checked_instance(graph, Graph, "graph")
    started = time.monotonic()
    planner = partial(plan, threads=threads, seed=seed)
    # No search may be needed, so an empty plan checks the options, and reports to nobody.
    unheard = None if callable(progress) else progress
    planner(Trace([], [], []), capacity=capacity, time_limit=time_limit, progress=unheard)
    if capacity is not None and time_limit is None:
        time_limit = DEFAULT_TIME_LIMIT
    ways, floor = _quick_plans(graph, bool(inplace), bool(reorder))

    def best() -> _Way:
        return min(ways, key=_Way.preference)

    def report(now: Progress | Plan) -> None:
        if progress is not None:
            least = min(now, best().plan, key=lambda each: each.size)
            progress(Progress(least.size, least.lower_bound, time.monotonic() - started))

    def goal() -> int:
        return best().plan.size - 1 if capacity is None else capacity

    report(best().plan)
    ruled_out = 0  # of the ways: by a search that proved that it cannot fit
    if time_limit is not None:
        for way in sorted(ways, key=_Way.preference):
            hopeful = [each for each in ways if _may_fit(each.plan, goal())]
            if best().plan.size <= goal() or not _may_fit(way.plan, goal()):
                continue
            rivals = sum(each.preference() >= way.preference() for each in hopeful)
            seconds = max(started + time_limit - time.monotonic(), 0) / rivals
            search = partial(planner, capacity=capacity, time_limit=seconds, progress=report)
            try:
                found = graph._place(way.buffers, search)
                way.plan = min(found, way.plan, key=lambda each: each.size)
            except PlanError as error:
                ruled_out += error.proven
    chosen = best()
    # With a single way to run the graph, a proof about its trace is a proof about the graph.
    is_only_way = floor is None
    floor = chosen.plan.lower_bound if floor is None else floor
    if capacity is not None and chosen.plan.size > capacity:
        proven = capacity < floor or (is_only_way and (chosen.plan.optimal or ruled_out > 0))
        raise _no_fit(capacity, chosen.plan.size, max(floor, capacity + 1) if proven else None)

    sizes = {"as written": ways[0].plan.size}
    if inplace:
        sizes["inplace"] = min(way.plan.size for way in ways if not way.is_reordered)
    if reorder:
        sizes["reorder"] = chosen.plan.size
    optimal = chosen.plan.size <= floor or (is_only_way and chosen.plan.optimal)
    placed = replace(chosen.plan, optimal=optimal)
    result = GraphPlan(graph, chosen.order, placed, chosen.buffers, sizes)
    check_plan(graph, result.order, result.offsets, result.scratch_offsets, bool(inplace))
    return result


def _may_fit(placed: Plan, capacity: int) -> bool:
    """Whether a search could shrink this plan to `capacity`."""
    return not placed.optimal and placed.lower_bound <= capacity


def _quick_plans(graph: Graph, inplace: bool, reorder: bool) -> tuple[list[_Way], int | None]:
    """The ways to run the graph, the written one first, and the bytes that any way at all needs.

    Those are None if the options allow no other way than the written one.

    The ways of each option alone are among those of both, since a lower peak does not always give
    a smaller plan.
    """
    written = range(len(graph.steps))
    aliasings = [_NO_ALIASES]
    parts = [
        step.view and graph.sizes[step.writes[0]] < graph.sizes[step.reads[0]]
        for step in graph.steps
    ]
    if inplace and any(step.view or step.overwritable for step in graph.steps):
        aliasings.append(Aliasing(inplace=True, views=True, partial_views=True))
        if any(parts):
            aliasings.append(Aliasing(inplace=True, views=True, partial_views=False))
    # Taking every alias gives the lowest peak, unless a view ties a value to more bytes than its
    # own, or to read-only ones. Then the best mix is not known.
    is_mixed = len(aliasings) > 1 and (any(parts) or _has_readonly_view(graph))
    ways: list[_Way] = []

    def add(order: Sequence[int], aliasing: Aliasing) -> None:
        buffers = assign_buffers(graph, order, **aliasing._asdict())
        is_reordered = order is not written
        ways.append(_Way(order, is_reordered, aliasing, buffers, graph._place(buffers, plan)))

    for aliasing in aliasings:
        add(written, aliasing)
    floor = 0 if is_mixed else ways[-1].plan.lower_bound
    has_one_order = True
    for aliasing in reversed(aliasings) if reorder else ():
        demands = demands_of(graph, aliasing)
        has_one_order = all(at - 1 in step.after for at, step in enumerate(demands.steps) if at)
        if has_one_order:
            break
        order, peak, least = best_order(demands)
        if aliasing is aliasings[-1] and not is_mixed:
            floor = least
        if order != list(written) and peak < min(way.plan.size for way in ways):
            add(tuple(order), aliasing)
        if min(way.plan.size for way in ways) <= floor:
            break
    return ways, None if has_one_order and len(aliasings) == 1 else floor


def _has_readonly_view(graph: Graph) -> bool:
    views = (step for step in graph.steps if step.view)
    return any(graph.readonly & {step.reads[0], step.writes[0]} for step in views)


def _no_fit(capacity: int, smallest: int, least: int | None) -> PlanError:
    if least is not None:
        return PlanError(
            f"no plan fits in {capacity:,} bytes: any plan takes at least {least:,}."
            " Raise the capacity, or shrink the buffers at the peak",
            proven=True,
        )
    return PlanError(
        f"found no plan within {capacity:,} bytes, though one may exist; the smallest takes"
        f" {smallest:,}. Raise the time limit or the capacity"
    )
