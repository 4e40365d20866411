"""Which values share the pool's buffers, and how long each buffer lives. The planner decides."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from armalloc.planning import Graph, Step, Trace
from armalloc.planning._graphs.buffers import Buffers, assign_buffers
from armalloc.planning._graphs.check import check_plan
from armalloc.runtime._network import Layer
from armalloc.runtime._values import Value, ValueView


class PoolBuffers(NamedTuple):
    trace: Trace  # one row for each buffer
    owners: list[Value]  # by row: the first value in it
    row_of: dict[Value, int]  # of each result and scratch in the pool
    times: list[int]  # of each layer, in the trace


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


def pool_buffers(layers: list[Layer], external: Collection[Value], aliasing: bool) -> PoolBuffers:
    """The pool holds all results and scratch but the `external` ones."""
    names, steps, times = _Names(), list[Step](), []
    # The pool's values are named first, so that they keep their own names in a clash.
    names.of(v for layer in layers for v in layer.outputs + layer.scratch if v not in external)
    for layer in layers:
        reads = layer.tensor_inputs
        for view in reads:
            if isinstance(view, ValueView) and view not in names:
                ends = [names[view._root]], [names[view]]
                steps.append(Step(view.name, *ends, view=True, view_offset=view._offset))
        is_inplace = aliasing and layer.inplace and inplace_obstacle(layer) is None
        inplace = names.of(reads[:1]) if is_inplace else False
        writes = names.of(layer.outputs + layer.scratch)
        times.append(len(steps))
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
    owners = [names.values_by_name[name] for name in buffers.rows]
    return PoolBuffers(buffers.trace, owners, row_of, times)


def inplace_obstacle(layer: Layer) -> str | None:
    """What in the layer itself keeps its first output off its first input, if anything."""
    first, *others = layer.tensor_inputs
    if any(other._root is first._root for other in others):
        return "its input is passed to it twice"
    if isinstance(first, ValueView) and first._varies and first.offset_follows_shape:
        return "its input is a view that moves with the shape"
    if first.info.nbytes != first._root.info.nbytes:
        return "its input is only a part of a buffer"
    if first.info.nbytes != layer.outputs[0].info.nbytes:
        return "its input and its output differ in size"
    return None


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
