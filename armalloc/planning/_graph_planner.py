"""Plans of graphs: a few schedules of the steps are planned, and the smallest is kept."""

import time
from collections.abc import Callable, Iterable, Sequence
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
class _Schedule:
    """An order and its aliases, with the best plan so far."""

    order: Sequence[int]
    is_reordered: bool
    aliasing: Aliasing
    buffers: Buffers
    plan: Plan
    is_usable: bool  # false while the graph's runtime does as well without this plan

    def preference(self) -> tuple[bool, int, bool, bool]:
        """Among equals, the written order is the least surprise, and aliases spare copies."""
        return not self.is_usable, self.plan.size, self.is_reordered, not self.aliasing.inplace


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
    # No search may be needed, so an empty plan validates the options, without calling `progress`.
    checked_only = None if callable(progress) else progress
    planner(Trace([], [], []), capacity=capacity, time_limit=time_limit, progress=checked_only)
    if capacity is not None and time_limit is None:
        time_limit = DEFAULT_TIME_LIMIT
    schedules, floor = _quick_plans(graph, bool(inplace), bool(reorder))

    def best() -> _Schedule:
        return min(schedules, key=_Schedule.preference)

    def report(now: Progress | Plan) -> None:
        if progress is not None:
            least = min(now, best().plan, key=lambda each: each.size)
            progress(Progress(least.size, least.lower_bound, time.monotonic() - started))

    def goal() -> int:
        return best().plan.size - 1 if capacity is None else capacity

    report(best().plan)
    ruled_out = 0  # the schedules that a search proved too large
    if time_limit is not None:
        for schedule in sorted(schedules, key=_Schedule.preference):
            hopeful = [each for each in schedules if _may_fit(each.plan, goal())]
            if best().plan.size <= goal() or not _may_fit(schedule.plan, goal()):
                continue
            rivals = sum(each.preference() >= schedule.preference() for each in hopeful)
            seconds = max(started + time_limit - time.monotonic(), 0) / rivals
            search = partial(planner, capacity=capacity, time_limit=seconds, progress=report)
            try:
                found, is_usable = _place(graph, schedule.order, schedule.buffers, search)
                if is_usable and (found.size <= schedule.plan.size or not schedule.is_usable):
                    schedule.plan, schedule.is_usable = found, True
            except PlanError as error:
                ruled_out += error.proven
    chosen = best()
    # With a single schedule, a proof about its trace is a proof about the graph.
    is_only_schedule = floor is None
    floor = chosen.plan.lower_bound if floor is None else floor
    if capacity is not None and chosen.plan.size > capacity:
        proven = capacity < floor or (is_only_schedule and (chosen.plan.optimal or ruled_out > 0))
        raise _no_fit(capacity, chosen.plan.size, max(floor, capacity + 1) if proven else None)

    sizes = {"as written": schedules[0].plan.size}
    if inplace:
        sizes["inplace"] = _least_size(
            schedule for schedule in schedules if not schedule.is_reordered
        )
    if reorder:
        sizes["reorder"] = chosen.plan.size
    optimal = chosen.plan.size <= floor or (is_only_schedule and chosen.plan.optimal)
    placed = replace(chosen.plan, optimal=optimal)
    result = GraphPlan(graph, chosen.order, placed, chosen.buffers, sizes)
    check_plan(graph, result.order, result.offsets, result.scratch_offsets, bool(inplace))
    return result


def _place(
    graph: Graph,
    order: Sequence[int],
    buffers: Buffers,
    search: Callable[[Trace], Plan] | None = None,
) -> tuple[Plan, bool]:
    return graph._place(order, buffers, search) or ((search or plan)(buffers.trace), True)


def _least_size(schedules: Iterable[_Schedule]) -> int:
    return min(schedule.plan.size for schedule in schedules if schedule.is_usable)


def _may_fit(placed: Plan, capacity: int) -> bool:
    """Whether a search could shrink this plan to `capacity`."""
    return not placed.optimal and placed.lower_bound <= capacity


def _quick_plans(graph: Graph, inplace: bool, reorder: bool) -> tuple[list[_Schedule], int | None]:
    """The schedules to try, the written one first, and a lower bound for every schedule.

    The bound is None if the options allow only the written schedule.

    With both options, the schedules of each alone are tried too, since a lower peak does not
    always give a smaller plan.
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
    schedules: list[_Schedule] = []

    def add(order: Sequence[int], aliasing: Aliasing) -> None:
        buffers = assign_buffers(graph, order, **aliasing._asdict())
        is_reordered = order is not written
        schedules.append(
            _Schedule(order, is_reordered, aliasing, buffers, *_place(graph, order, buffers))
        )

    for aliasing in aliasings:
        add(written, aliasing)
    floor = 0 if is_mixed else schedules[-1].plan.lower_bound
    has_one_order = True
    for aliasing in reversed(aliasings) if reorder else ():
        demands = demands_of(graph, aliasing)
        has_one_order = all(at - 1 in step.after for at, step in enumerate(demands.steps) if at)
        if has_one_order:
            break
        order, peak, least = best_order(demands)
        if aliasing is aliasings[-1] and not is_mixed:
            floor = least
        if order != list(written) and peak < _least_size(schedules):
            add(tuple(order), aliasing)
        if _least_size(schedules) <= floor:
            break
    return schedules, None if has_one_order and len(aliasings) == 1 else floor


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
