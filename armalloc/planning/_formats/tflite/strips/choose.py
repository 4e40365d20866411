"""Choosing among the most promising sets of stages, by the arenas that their models really need."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from armalloc.errors import TraceError
from armalloc.planning._formats.tflite.arena import ModelGraph, improves
from armalloc.planning._formats.tflite.checks import expecting_operands
from armalloc.planning._formats.tflite.footprint import Deployment, deploy, footprint_of
from armalloc.planning._formats.tflite.model import COMPRESSION_METADATA, ORDER_METADATA, Model
from armalloc.planning._formats.tflite.reader import parse
from armalloc.planning._formats.tflite.strips.rewrite import with_strips
from armalloc.planning._formats.tflite.strips.rows import multiplies
from armalloc.planning._formats.tflite.strips.search import Estimate, Stage, estimates
from armalloc.planning._formats.tflite.walk import graph_of
from armalloc.planning._graphs.plan import GraphPlan

MAX_OPERATORS = 1000
_TRIALS = 4  # of each kind: the smallest estimates, evenly spread ones, and ones near a capacity
_CLOSE = 1.01  # an arena this close to the smallest is better if it takes fewer multiplies


@dataclass(frozen=True)
class Tiling:
    """How a tiled model differs from its source."""

    stages: tuple[Stage, ...]
    multiplies: int  # the source's
    extra_multiplies: int
    new_operators: list[str]


class _Trial(NamedTuple):
    multiplies: int
    stages: tuple[Stage, ...]
    graph: ModelGraph
    deployment: Deployment

    @property
    def arena(self) -> int:
        return self.deployment.footprint.arena


def deploy_in_strips(
    graph: ModelGraph, planner: Callable[..., GraphPlan], capacity: int | None, inplace: bool
) -> tuple[Deployment, Tiling | None]:
    """As `deploy`, but in strips if that lowers the arena, and the capacity is not met without."""
    model = graph.model
    _require_rewritable(model, graph)
    quick = partial(planner, time_limit=None)
    unplanned, whole = footprint_of(graph), deploy(graph, quick, None)
    if capacity is not None and whole.footprint.arena <= capacity:
        return whole, None
    with expecting_operands("an operator"):
        front = estimates(model, graph, inplace)
    tail = unplanned.arena - max(unplanned.heads.values())
    if not whole.plan.savings.get("reorder"):
        quick = partial(quick, reorder=False)  # the search for an order is slow among many strips

    trials = []
    for estimate in _shortlist(front, None if capacity is None else capacity - tail):
        tiled = parse(with_strips(model, estimate.stages))
        tiled_graph, _ = graph_of(tiled, graph.kernel_sets)
        deployment = deploy(tiled_graph, quick, None)
        arenas = deployment.footprint.arenas
        if improves(arenas, unplanned.arenas) and max(arenas.values()) < whole.footprint.arena:
            trials.append(_Trial(estimate.multiplies, estimate.stages, tiled_graph, deployment))
            if capacity is not None and trials[-1].arena <= capacity:
                break
    if not trials:
        return replace(deploy(graph, planner, capacity), is_least=False), None

    least = min(each.arena for each in trials)
    enough = least * _CLOSE if capacity is None else max(capacity, least)
    best = min((each for each in trials if each.arena <= enough), key=lambda each: each[:2])
    searched = deploy(best.graph, planner, capacity)
    found = searched.footprint
    is_kept = found.arena <= best.arena and improves(found.arenas, unplanned.arenas)
    chosen = replace(searched, is_least=False) if is_kept else best.deployment
    return chosen, _difference(model, best.graph.model, best.stages)


def _require_rewritable(model: Model, graph: ModelGraph) -> None:
    if len(model.subgraphs[0].operators) > MAX_OPERATORS:
        raise TraceError(f"a model to be tiled may have at most {MAX_OPERATORS:,} operators")
    if graph.origin.decoded or COMPRESSION_METADATA in model.metadata:
        raise TraceError("a model with compressed weights cannot be tiled; tile it first")
    if ORDER_METADATA in model.metadata:
        raise TraceError(
            f"the model cannot be tiled: its {ORDER_METADATA.decode()} fix its operators' positions"
        )


def _shortlist(front: list[Estimate], room: int | None) -> list[Estimate]:
    """The estimates to try, by rising multiplies."""
    chosen = {*front[-_TRIALS:], *front[:: len(front) // _TRIALS + 1]}
    if room is not None:
        chosen.update([each for each in front if each.added_bytes <= room][:_TRIALS])
        chosen.update([each for each in front if each.added_bytes > room][-2:])
    return [each for each in front if each in chosen]


def _difference(source: Model, tiled: Model, stages: tuple[Stage, ...]) -> Tiling:
    before, after = (
        [operator for subgraph in each.subgraphs for operator in subgraph.operators]
        for each in (source, tiled)
    )
    total = sum(map(multiplies, before))
    new = {each.name for each in after} - {each.name for each in before if not each.is_custom}
    new -= {each.name for each in after if each.is_custom}
    return Tiling(stages, total, sum(map(multiplies, after)) - total, sorted(new))
