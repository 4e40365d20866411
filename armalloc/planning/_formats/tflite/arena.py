"""A model's graph, planned as TFLite Micro will lay out the head of its arena.

The interpreter takes the offsets that it is given. Then it places the *online* buffers, which have
none: scratch, and the tensors that are left to it. It takes them largest first, and puts each in
the lowest gap that it fits. A plan here is the outcome of that, so its size is the arena's head.

The online buffers depend on the firmware: on its kernels, and on whether it decodes compressed
weights into the arena. A plan is written only if it costs no such firmware a byte.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from armalloc.errors import PlanError
from armalloc.planning._extras import require
from armalloc.planning._formats.tflite.checks import check_operators, expecting_operands
from armalloc.planning._formats.tflite.kernels import ALIGNMENT, REFERENCE
from armalloc.planning._formats.tflite.model import Model
from armalloc.planning._formats.tflite.overhead import Overhead, overhead_of
from armalloc.planning._graphs.buffers import Buffers, assign_buffers
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.plan import GraphPlan
from armalloc.planning._graphs.step import Step
from armalloc.planning._planner import plan as quick_plan
from armalloc.planning._plans import Plan
from armalloc.planning._trace import Column, Trace

Scratch = tuple[int, int, int, int]  # its subgraph, its first and last steps, and its bytes


@dataclass(frozen=True)
class Origin:
    """The file that a graph came from, and where in it each value and step is.

    It is pickled, so fields keep their names, and those added since release 0.2 have defaults.
    """

    data: bytes
    tensor_count: int
    tensors: dict[str, int]
    late: frozenset[str]  # the online values; none of them aliases
    operators: tuple[tuple[int, int] | None, ...]  # each step's subgraph and position, if any
    kernels: str = REFERENCE  # whose scratch the steps have
    other_kernels: tuple[tuple[str, tuple[Scratch, ...]], ...] = ()  # that the plan must suit
    decoded: frozenset[str] = frozenset()  # the results of decoding weights
    decoding_steps: frozenset[int] = frozenset()  # which also run the operator before their own


class Firmware(NamedTuple):
    kernels: str
    decodes_elsewhere: bool = False


class _Requests(NamedTuple):
    """The buffers that one firmware's interpreter must place, in the order that it takes them."""

    rows: Column  # of the planned trace; -1 for the scratch of other kernels
    lower: Column
    upper: Column
    size: Column

    def fit(self, offsets: Column) -> Column:
        """Where each lies, given an offset or -1 for each row of the trace."""
        lower, upper, size = self.lower, self.upper, self.size
        placed = np.append(offsets, -1)[self.rows]
        for at in np.flatnonzero(placed < 0).tolist():
            met = np.flatnonzero((placed >= 0) & (lower < upper[at]) & (upper > lower[at]))
            met = met[placed[met].argsort()]
            floors = np.concatenate(([0], placed[met] + size[met]))
            np.maximum.accumulate(floors, out=floors)
            fits = np.append(placed[met] - floors[:-1] >= size[at], True)
            placed[at] = floors[fits.argmax()]
        return placed

    def head(self, offsets: Column) -> int:
        return int((self.fit(offsets) + self.size).max(initial=0))

    def holes(self, is_online: Any) -> dict[tuple[int, int], int]:
        """For each lifetime, the sum of the online buffers: they fit in it in any order."""
        online = np.append(is_online, True)[self.rows]
        holes: dict[tuple[int, int], int] = {}
        for lower, upper, size in np.stack(self[1:])[:, online].T.tolist():
            holes[lower, upper] = holes.get((lower, upper), 0) + size
        return holes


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

    @property
    def kernel_sets(self) -> list[str]:
        return [self.origin.kernels, *(name for name, _ in self.origin.other_kernels)]

    @cached_property
    def model(self) -> Model:
        require("tflite", "tflite", "working on a TensorFlow Lite model")
        from armalloc.planning._formats.tflite.reader import parse

        model = parse(self.origin.data)
        check_operators(model)
        return model

    def overhead(self, kernels: str, order: Sequence[int] = ()) -> Overhead:
        """The rest of the arena, with the steps in this order or else as written."""
        with expecting_operands("an operator"):
            return overhead_of(self.model, kernels, self.operator_orders(order))

    @cached_property
    def unplanned_heads(self) -> dict[Firmware, int]:
        """The head that the interpreter's own planner needs."""
        buffers = assign_buffers(self)
        requests = self._requests(range(len(self.steps)), buffers)
        return _heads(requests, np.full(len(buffers.trace), -1))

    def planned_heads(self, plan: GraphPlan) -> dict[Firmware, int] | None:
        """The head with this plan, or None if the model is as well off without it."""
        offsets = np.where(self._is_online(plan._buffers), -1, plan.buffer_plan.offsets)
        heads = _heads(self._requests(plan.order, plan._buffers), offsets)
        return heads if improves(heads, self.unplanned_heads) else None

    def tensor_offsets(self, plan: GraphPlan) -> list[int]:
        """For each tensor of each subgraph, its offset or -1."""
        offsets = [-1] * self.origin.tensor_count
        for name, offset in plan.offsets.items():
            if name not in self.origin.late:
                offsets[self.origin.tensors[name]] = offset
        return offsets

    def operator_orders(self, order: Sequence[int]) -> dict[int, list[int]]:
        """For each subgraph that runs, the old positions of its operators in their new order."""
        orders: dict[int, list[int]] = {}
        for index in order:
            if operator := self.origin.operators[index]:
                subgraph, position = operator
                first = position - (index in self.origin.decoding_steps)
                orders.setdefault(subgraph, []).extend(range(first, position + 1))
        return orders

    def _is_online(self, buffers: Buffers) -> Any:
        is_online = np.ones(len(buffers.trace), bool)
        for name, row in buffers.rows.items():
            is_online[row] = name in self.origin.late
        return is_online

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

    def _requests(self, order: Sequence[int], buffers: Buffers) -> dict[Firmware, _Requests]:
        origin, trace, numbers = self.origin, buffers.trace, self._numbers(buffers)
        own = np.stack((np.arange(len(trace)), trace.lower, trace.upper, trace.size, numbers))
        tables, times = {origin.kernels: own}, np.argsort(order).tolist()
        for kernels, scratch in origin.other_kernels:
            asked = sorted(scratch, key=lambda each: (each[0], times[each[1]]))
            rows = [
                (-1, times[first], times[last] + 1, size, number)
                for number, (_, first, last, size) in enumerate(asked, origin.tensor_count)
            ]
            columns = np.array(rows, np.int64).reshape(-1, 5).T
            tables[kernels] = np.hstack((own[:, numbers < origin.tensor_count], columns))
        decoded = [buffers.rows[name] for name in origin.decoded]
        requests = {}
        for kernels, table in tables.items():
            table = table[:, np.lexsort((-table[4], -table[3]))]
            requests[Firmware(kernels)] = _Requests(*table[:4])
            if decoded:
                kept = ~np.isin(table[0], decoded)
                requests[Firmware(kernels, True)] = _Requests(*table[:4, kept])
        return requests

    def _loads_in_no_more(self, order: Sequence[int], heads: Mapping[Firmware, int]) -> bool:
        """Whether loading in this order fits in an arena that is needed anyway.

        A kernel that is prepared later has its temporaries on top of more of the tail. That can
        cost more than the order saves in the head.
        """
        least = assign_buffers(self, inplace=True, views=True).trace.lower_bound
        for firmware, head in heads.items():
            needed = max(head, min(least, self.unplanned_heads[firmware]))
            loading = self.overhead(firmware.kernels, order).loading
            if loading > self.overhead(firmware.kernels).arena(needed):
                return False
        return True

    def _place(
        self, order: Sequence[int], buffers: Buffers, search: Callable[[Trace], Plan] | None
    ) -> tuple[Plan, bool]:
        trace, is_online = buffers.trace, self._is_online(buffers)
        requests = self._requests(order, buffers)
        own = requests[Firmware(self.origin.kernels)]

        def laid_out(offsets: Column) -> Column:
            return own.fit(offsets)[own.rows.argsort()]

        def offline(offsets: Column) -> Column:
            chosen = np.full(len(trace), -1)
            chosen[~is_online] = offsets[: np.count_nonzero(~is_online)]
            return chosen

        own_holes = own.holes(is_online)
        is_same_problem = len(own_holes) == np.count_nonzero(is_online)
        try:
            planned = (search or quick_plan)(_with_holes(trace, is_online, own_holes))
        except PlanError as error:
            raise PlanError(str(error), error.proven and is_same_problem) from None
        unaided = laid_out(np.full(len(trace), -1))
        choices = [offline(planned.offsets)]
        if not search:
            # Holes for every firmware's buffers, or none, which leaves them all on top.
            largest = dict(own_holes)
            for each in requests.values():
                for lifetime, size in each.holes(is_online).items():
                    largest[lifetime] = max(size, largest.get(lifetime, 0))
            for holes in (largest, {}):
                if holes != own_holes:
                    choices.append(
                        offline(quick_plan(_with_holes(trace, is_online, holes)).offsets)
                    )
            choices.append(np.where(is_online, -1, unaided))

        outcomes = [(_heads(requests, offsets), offsets) for offsets in choices]
        gains = [each for each in outcomes if improves(each[0], self.unplanned_heads)]
        if is_reordered := list(order) != sorted(order):
            gains = [each for each in gains if self._loads_in_no_more(order, each[0])]
        is_as_written = len(trace) == len(self.trace) and not is_reordered
        if gains:
            offsets = laid_out(min(gains, key=lambda each: sum(each[0].values()))[1])
        else:
            offsets = unaided
        least = planned.size if planned.optimal and is_same_problem else trace.lower_bound
        size = int((offsets + trace.size).max(initial=0))
        return Plan(trace, offsets, size <= least), bool(gains) or is_as_written


def improves(new: Mapping[Any, int], old: Mapping[Any, int]) -> bool:
    """Whether some size is smaller, and none is larger."""
    return new != old and all(new[key] <= old[key] for key in old)


def _heads(requests: Mapping[Firmware, _Requests], offsets: Column) -> dict[Firmware, int]:
    return {firmware: each.head(offsets) for firmware, each in requests.items()}


def _with_holes(trace: Trace, is_online: Any, holes: Mapping[tuple[int, int], int]) -> Trace:
    """The rows that get offsets, and then the holes."""
    rows = np.stack((trace.lower, trace.upper, trace.size))[:, ~is_online]
    added = np.array([(*span, size) for span, size in sorted(holes.items())], np.int64)
    lower, upper, size = np.hstack((rows, added.reshape(-1, 3).T))
    return Trace(lower, upper, size, ALIGNMENT)
