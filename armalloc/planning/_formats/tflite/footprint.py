"""The whole arena that a model needs, with a plan and without."""

from collections.abc import Callable
from dataclasses import dataclass

from armalloc.errors import PlanError
from armalloc.planning._formats.tflite.arena import Firmware, ModelGraph
from armalloc.planning._formats.tflite.overhead import unknown_parts
from armalloc.planning._graphs.plan import GraphPlan


@dataclass(frozen=True)
class Footprint:
    """Bytes for each kernel set that was planned for, the graph's own first."""

    heads: dict[str, int]
    arenas: dict[str, int]
    unknown: list[str]  # the parts of the model that `arenas` leave out
    has_offsets: bool

    @property
    def head(self) -> int:
        return next(iter(self.heads.values()))

    @property
    def arena(self) -> int:
        """Enough for each of the kernel sets."""
        return max(self.arenas.values())


def footprint_of(graph: ModelGraph, plan: GraphPlan | None = None) -> Footprint:
    """That of the file which `plan` saves, or else of the model without a plan."""
    planned = graph.planned_heads(plan) if plan else None
    order = plan.order if plan and planned else ()
    heads = {name: (planned or graph.unplanned_heads)[Firmware(name)] for name in graph.kernel_sets}
    arenas = {name: graph.overhead(name, order).arena(heads[name]) for name in heads}
    return Footprint(heads, arenas, unknown_parts(graph.model), planned is not None)


@dataclass(frozen=True)
class Deployment:
    """A model with a plan."""

    plan: GraphPlan
    footprint: Footprint
    is_least: bool = False  # whether it is proven that no plan of this model fits the capacity


def deploy(
    graph: ModelGraph, planner: Callable[..., GraphPlan], capacity: int | None
) -> Deployment:
    """The first plan whose whole arena is within `capacity`, or else the smallest that was found.

    `planner` is `plan_graph` with the caller's options.
    """
    plan = planner(graph) if capacity is None else planner(graph, time_limit=None)
    footprint = footprint_of(graph, plan)
    if capacity is None or footprint.arena <= capacity:
        return Deployment(plan, footprint)

    def search(arena: int, **options: float) -> GraphPlan:
        return planner(graph, capacity=max(plan.size - (arena - capacity), 0), **options)

    try:
        smaller = search(footprint.arena)
    except PlanError as error:
        # A search is over the head with the graph's own kernels, so only those give a proof.
        own, is_proven = footprint.arenas[graph.origin.kernels], error.proven
        if own < footprint.arena:
            try:
                search(own, time_limit=0)
                is_proven = False
            except PlanError as own_error:
                is_proven = own_error.proven
        return Deployment(plan, footprint, is_proven)
    searched = footprint_of(graph, smaller)
    if searched.arena < footprint.arena:
        return Deployment(smaller, searched)
    return Deployment(plan, footprint)
