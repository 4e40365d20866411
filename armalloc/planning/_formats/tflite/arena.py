"""A model's graph, planned as TFLite Micro will lay out its arena.

The interpreter takes the offsets that it is given. Then it places the *late* buffers, which have
none: scratch, and the tensors that are left to it. It takes them largest first, and puts each in
the lowest gap that it fits. A plan here is the outcome of that, so its size is the arena's head.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from armalloc.errors import PlanError
from armalloc.planning._graphs.buffers import Buffers
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._graphs.step import Step
from armalloc.planning._plans import Plan
from armalloc.planning._trace import Column, Trace

ALIGNMENT = 16  # of every offset and every size


@dataclass(frozen=True)
class Origin:
    """The file that a graph came from, and where in it each value and step is."""

    data: bytes
    tensor_count: int
    tensors: dict[str, int]
    late: frozenset[str]  # the values that get no offset in the file; none of them aliases
    operators: tuple[tuple[int, int] | None, ...]  # each step's subgraph and position, if any


class ModelGraph(Graph):
    origin: Origin

    def __init__(
        self,
        sizes: Mapping[str, int],
        steps: Iterable[Step],
        inputs: Iterable[str],
        outputs: Iterable[str],
        readonly: Iterable[str],
        external: Iterable[str],
        origin: Origin,
    ) -> None:
        super().__init__(
            sizes, steps, inputs, outputs, ALIGNMENT, readonly=readonly, external=external
        )
        vars(self).update(origin=origin)

    def __reduce__(self) -> tuple[Any, ...]:
        ends = self.inputs, self.outputs, self.readonly, self.external
        return ModelGraph, (dict(self.sizes), self.steps, *ends, self.origin)

    def tensor_offsets(self, plan: GraphPlan) -> list[int]:
        """For each tensor of each subgraph, its offset or -1."""
        offsets = [-1] * self.origin.tensor_count
        for name, offset in plan.offsets.items():
            if name not in self.origin.late:
                offsets[self.origin.tensors[name]] = offset
        return offsets

    def operator_orders(self, plan: GraphPlan) -> dict[int, list[int]]:
        """For each subgraph that runs, the old positions of its operators in their new order."""
        orders: dict[int, list[int]] = {}
        for subgraph, position in filter(None, (self.origin.operators[at] for at in plan.order)):
            orders.setdefault(subgraph, []).append(position)
        return orders

    def _numbers(self, buffers: Buffers) -> Column:
        """How the interpreter lists the rows: the tensors, and then each subgraph's scratch."""
        origin, count = self.origin, len(buffers.trace)
        numbers = origin.tensor_count + np.arange(count)
        steps = zip(self.steps, origin.operators, buffers.scratch_rows, strict=True)
        for step, operator, scratch in steps:
            if operator and operator[0]:
                # In a body that is called again, scratch is among the values that a step writes.
                written = (buffers.rows[name] for name in step.writes if name in origin.late)
                numbers[[*scratch, *written]] += operator[0] * count
        for name, row in buffers.rows.items():
            numbers[row] = origin.tensors.get(name, numbers[row])
        return numbers

    def _place(self, buffers: Buffers, planner: Callable[[Trace], Plan]) -> Plan:
        trace = buffers.trace
        is_late = np.ones(len(trace), bool)
        for name, row in buffers.rows.items():
            is_late[row] = name in self.origin.late
        turns = np.lexsort((-self._numbers(buffers), -trace.size))

        with_holes = _with_holes(trace, is_late)
        is_same_problem = len(with_holes) == len(trace)
        try:
            planned = planner(with_holes)
        except PlanError as error:
            raise PlanError(str(error), error.proven and is_same_problem) from None
        offsets = np.full(len(trace), -1)
        offsets[~is_late] = planned.offsets[: np.count_nonzero(~is_late)]
        plan = Plan(trace, _fit(trace, offsets, turns), False)
        if plan.size > trace.lower_bound:
            unaided = Plan(trace, _fit(trace, np.full(len(trace), -1), turns), False)
            plan = min(plan, unaided, key=lambda each: each.size)
        least = planned.size if planned.optimal and is_same_problem else trace.lower_bound
        return Plan(trace, plan.offsets, plan.size <= least)


def _with_holes(trace: Trace, is_late: Any) -> Trace:
    """The early rows, and then one hole for all the late ones of each lifetime.

    However the interpreter arranges a step's scratch, it fits in one hole as large as its sum.
    """
    lifetimes = np.stack((trace.lower, trace.upper))
    holes, hole_of = np.unique(lifetimes[:, is_late], axis=1, return_inverse=True)
    sizes = np.zeros(holes.shape[1], np.int64)
    np.add.at(sizes, hole_of.ravel(), trace.size[is_late])
    lower, upper = np.concatenate((lifetimes[:, ~is_late], holes), axis=1)
    return Trace(lower, upper, np.concatenate((trace.size[~is_late], sizes)), ALIGNMENT)


def _fit(trace: Trace, offsets: Column, turns: Column) -> Column:
    """Put each row whose offset is -1 in its lowest gap, in the order of `turns`."""
    lower, upper, size = trace.lower, trace.upper, trace.size
    is_placed = offsets >= 0
    for row in turns[~is_placed[turns]].tolist():
        met = np.flatnonzero(is_placed & (lower < upper[row]) & (upper > lower[row]))
        met = met[offsets[met].argsort()]
        floors = np.concatenate(([0], offsets[met] + size[met]))
        np.maximum.accumulate(floors, out=floors)
        fits = np.append(offsets[met] - floors[:-1] >= size[row], True)
        offsets[row], is_placed[row] = floors[fits.argmax()], True
    return offsets
