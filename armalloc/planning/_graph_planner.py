"""Plans of graphs."""

from collections.abc import Callable

from armalloc._checks import checked_instance
from armalloc.planning._graphs.buffers import assign_buffers
from armalloc.planning._graphs.check import check_plan
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._planner import plan
from armalloc.planning._plans import Progress


def plan_graph(
    graph: Graph,
    *,
    inplace: bool = False,
    capacity: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
) -> GraphPlan:
    """Give each value of a graph an offset. `inplace` turns on in-place steps and views."""
    checked_instance(graph, Graph, "graph")
    choices = [assign_buffers(graph, inplace=True, views=True)] if inplace else []
    choices.append(assign_buffers(graph))
    buffers = min(choices, key=lambda choice: plan(choice.trace).size)
    placed = plan(
        buffers.trace,
        capacity=capacity,
        time_limit=time_limit,
        threads=threads,
        seed=seed,
        progress=progress,
    )
    result = GraphPlan(graph, range(len(graph.steps)), placed, buffers)
    check_plan(graph, result.order, result.offsets, result.scratch_offsets, inplace)
    return result
