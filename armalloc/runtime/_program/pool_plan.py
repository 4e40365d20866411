"""Which values share the pool's buffers, and how long each buffer lives. The planner decides."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from armalloc._planned.group import MemoryGroup
from armalloc._planned.tensor import Tensor
from armalloc.planning import Graph, Step, Trace
from armalloc.planning._graphs.buffers import Buffers, assign_buffers
from armalloc.planning._graphs.check import check_plan
from armalloc.runtime._network import Layer
from armalloc.runtime._values import Value, ValueView


class PoolPlan(NamedTuple):
    trace: Trace  # one row for each buffer
    owners: list[Value]  # by row: the first value in it
    row_of: dict[Value, int]  # of each result and scratch in the pool

    def record(self, group: MemoryGroup) -> list[Tensor]:
        """Give `group` a tensor for each row, for its manager to place."""
        tensors, now = [], 0
        ending: dict[int, list[Tensor]] = defaultdict(list)
        lives = zip(
            self.trace.ids, self.trace.lower.tolist(), self.trace.upper.tolist(), strict=True
        )
        rows = zip(self.owners, self.trace.alignment.tolist(), lives, strict=True)
        for owner, alignment, (name, lower, upper) in rows:
            for time in range(now, lower + 1):
                for tensor in ending.pop(time, ()):
                    group.end(tensor)
            now = lower
            tensors.append(group.tensor(owner.shape, owner.dtype, alignment, name))
            ending[upper].append(tensors[-1])
        for tensor in itertools.chain(*ending.values()):
            group.end(tensor)
        return tensors


class _Names(dict[Value, str]):
    """A graph's values need names that differ, and a network's need not."""

    def __init__(self) -> None:
        self.values_by_name: dict[str, Value] = {}

    def __missing__(self, value: Value) -> str:
        name = value.name
        while self.values_by_name.setdefault(name, value) is not value:
            name = f"{name}#{len(self)}"
        self[value] = name
        return name

    def of(self, values: Iterable[Value]) -> list[str]:
        return [self[value] for value in values]


def plan_pool(layers: list[Layer], external: Collection[Value], aliasing: bool) -> PoolPlan:
    """The pool holds all results and scratch but the `external` ones."""
    names, steps = _Names(), []
    # First, so that it is never the pool's values that give way to another's name.
    names.of(v for layer in layers for v in layer.outputs + layer.scratch if v not in external)
    for layer in layers:
        reads = layer.tensor_inputs
        for view in reads:
            if isinstance(view, ValueView) and view not in names:
                ends = [names[view._root]], [names[view]]
                steps.append(Step(view.name, *ends, view=True, view_offset=view._offset))
        inplace = names.of(reads[:1]) if aliasing and may_overwrite_first(layer) else False
        writes = names.of(layer.outputs + layer.scratch)
        steps.append(Step(layer.name, names.of(reads), writes, inplace=inplace))
    graph = Graph(
        {name: value.info.nbytes for value, name in names.items()},
        steps,
        alignment={name: value.dtype.alignment for value, name in names.items()},
        external=[name for value, name in names.items() if value in external],
    )
    buffers = assign_buffers(graph, inplace=True, views=True)
    if any(step.inplace for step in steps):
        _check_aliases(graph, buffers)
    row_of = {
        names.values_by_name[name]: buffers.rows[place.owner]
        for name, place in buffers.places.items()
        if place.owner in buffers.rows
    }
    return PoolPlan(buffers.trace, [names.values_by_name[name] for name in buffers.rows], row_of)


def may_overwrite_first(layer: Layer) -> bool:
    """Its promise covers its first tensor input alone, not the same bytes passed once more."""
    if not layer.inplace:
        return False
    first, *others = layer.tensor_inputs
    if isinstance(first, ValueView) and first.offset_follows_shape:
        return False  # it may fill its buffer at the largest shapes, and start inside it at others
    return all(other._root is not first._root for other in others)


def _check_aliases(graph: Graph, buffers: Buffers) -> None:
    """With each buffer at an address of its own, only a wrong alias can fail the check."""
    step, starts = graph.common_alignment, [0]
    for size in buffers.trace.size.tolist():
        starts.append(starts[-1] + (size // step + 1) * step)
    offsets = {
        name: starts[buffers.rows[owner]] + offset
        for name, (owner, offset) in buffers.places.items()
        if owner in buffers.rows
    }
    check_plan(graph, range(len(graph.steps)), offsets, [()] * len(graph.steps), aliasing=True)
