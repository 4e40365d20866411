"""The operators that run a graph of their own: their results, and the passes over their bodies."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import onnx

from armalloc.errors import TraceError
from armalloc.planning._formats.onnx import protos
from armalloc.planning._formats.onnx.rules import with_extent
from armalloc.planning._formats.onnx.values import (
    Invalid,
    Tensor,
    TensorList,
    Unknown,
    Value,
    contents_of,
    either,
    mapped,
    without_contents,
)

if TYPE_CHECKING:
    from armalloc.planning._formats.onnx.shapes import Shapes

MAX_UNROLLED_NODES = 5_000  # in one model, over all loops that are followed trip by trip
_FIXED_POINT_ROUNDS = 3
_NO_ROWS = Tensor(onnx.TensorProto.BOOL, (0,))  # stands for an empty stack of unknown rows

Results = Sequence[Value | None]  # one for each output of a node; None where it is open


@dataclass(frozen=True)
class Pass:
    """One run through a graph. ``inner`` has, for each node, the passes over its bodies."""

    graph: onnx.GraphProto
    inputs: list[str]
    scope: ChainMap[str, Value]
    inner: list[list["Pass"]]

    @property
    def results(self) -> list[Value]:
        return [self.scope[value.name] for value in self.graph.output]

    def values(self) -> Iterator[Value]:
        """What is made in this pass, however deep."""
        yield from self.scope.maps[0].values()
        for inner in itertools.chain(*self.inner):
            yield from inner.values()


@dataclass(frozen=True)
class Site:
    """A node where it stands. A rule adds to ``passes`` those that may really happen."""

    node: onnx.NodeProto
    scope: ChainMap[str, Value]
    declared: Mapping[str, onnx.TypeProto]
    shapes: "Shapes"
    passes: list[Pass] = field(default_factory=list)

    def enter(self, arguments: Sequence[Value], attribute: str = "body") -> Pass:
        body = protos.attribute(self.node, attribute)
        names = [value.name for value in body.input]
        return self.shapes.walk(body, dict(zip(names, arguments, strict=True)), self.scope)


def possible(cases: Sequence[Iterable[Value | None]]) -> list[int]:
    """Which cases may happen, given the values that each makes: all, if none can.

    Inference rejects some inputs that runtimes accept, so only a certain fault rules a case out.
    """
    kept = [at for at, values in enumerate(cases) if not _certain_fault(values)]
    return kept or list(range(len(cases)))


def _certain_fault(values: Iterable[Value | None]) -> Invalid | None:
    return next((each for each in values if isinstance(each, Invalid) and each.certain), None)


def merged(outcomes: Sequence[Results]) -> Results:
    """The results of a node that has one of these outcomes."""
    return [
        either(filter(None, column)) if all(column) else None
        for column in zip(*outcomes, strict=True)
    ]


def enter_as_declared(site: Site) -> None:
    """For an operator that has no rule here, take each body's inputs as it declares them."""
    for body in protos.subgraphs(site.node):
        inputs = {
            value.name: site.shapes.declarations.take(value.type)
            or Unknown(
                f"it is an input of a body of {protos.describe(site.node)}; declare its shape"
            )
            for value in body.input
        }
        site.passes.append(site.shapes.walk(body, inputs, site.scope))


def _branch(site: Site) -> Results:
    condition = _truth(site.scope[site.node.input[0]])
    branches = {True: "then_branch", False: "else_branch"}
    passes = [site.enter([], branches[each]) for each in branches if condition in (each, None)]
    site.passes.extend(passes[at] for at in possible([each.values() for each in passes]))
    return merged([each.results for each in site.passes])


def _enter_trip(site: Site, carried: Iterable[Value], trip: int | None = None) -> Pass:
    """The trip's number and its condition are scalars, or have one axis if the body says so."""
    number_shape, condition_shape = (
        (1,) * bool(value.type.tensor_type.shape.dim)
        for value in protos.attribute(site.node, "body").input[:2]
    )
    contents = None if trip is None else np.full(number_shape, trip, np.int64)
    number = Tensor(onnx.TensorProto.INT64, number_shape, contents)
    running = Tensor(onnx.TensorProto.BOOL, condition_shape, np.full(condition_shape, True))
    return site.enter([number, running, *carried])


def _loop(site: Site) -> Results:
    results = _follow_loop(site)
    # The fault would rule out the branch that holds this loop, which runs if there is no trip.
    limits = [contents_of(site.scope[name]) for name in site.node.input[:2] if name]
    may_be_skipped = any(each is None or (each <= 0).any() for each in limits)
    values = (value for each in site.passes for value in each.values())
    if may_be_skipped and (fault := _certain_fault(values)):
        raise TraceError(f"in the body of {protos.describe(site.node)}, {fault.why}")
    return results


def _follow_loop(site: Site) -> Results:
    limit, condition = (site.scope.get(name) for name in site.node.input[:2])
    initial = [site.scope[name] for name in site.node.input[2:]]
    count = contents_of(limit)
    trips = None if count is None else max(int(count.item()), 0)

    # One pass stands for all trips, once the carried values leave it in shapes that it was given.
    carried = first = [without_contents(value) for value in initial]
    for _ in range(_FIXED_POINT_ROUNDS):
        typical = _enter_trip(site, carried)
        go_on, *results = typical.results
        pairs = zip(carried, results[: len(carried)], strict=True)
        widened = [without_contents(either(pair)) for pair in pairs]
        steady, carried = widened == carried, widened
        if steady:
            break
    exact = carried == first and not any(isinstance(v, Unknown) for v in typical.values())
    starts = _truth(condition) if condition else True
    # A loop that was given no condition should ignore its body's, but ONNX Runtime obeys it.
    runs_out = bool(starts and _truth(go_on))
    rows = results[len(carried) :]
    if not exact and (unrolled := _unroll(site, trips, condition, initial, rows, runs_out)):
        return unrolled

    finals: Results = carried
    if not steady or any(isinstance(value, Unknown) for value in carried):
        # What grows or shrinks is largest at one end, and the declared results give the last.
        names = site.node.output[: len(carried)]
        stated = [site.shapes.declarations.take(site.declared.get(name)) for name in names]
        finals = [value if isinstance(value, Unknown) else None for value in carried]
        if all(stated):
            ends = zip(first, filter(None, stated), strict=True)
            typical = _enter_trip(site, map(either, ends))
        trips = None
    site.passes.append(typical)
    if trips is None or not (runs_out or trips <= protos.MAX_VALUE_ELEMENTS):
        return [*finals, *(v if isinstance(v, Unknown) else None for v in rows)]
    lengths = [trips] if runs_out else range(min(trips, 1) if starts else 0, trips + 1)
    return [*finals, *(_stacked(row, lengths) for row in rows)]


def _unroll(
    site: Site,
    trips: int | None,
    condition: Value | None,
    carried: list[Value],
    rows: list[Value],
    runs_out: bool,
) -> Results | None:
    """Follow a loop trip by trip, unless it is too long. The data may end it at any trip.

    `rows` are a typical trip's, one for each stacked result: even an empty stack has their shape.
    """
    cost = max(len(list(protos.nested_nodes([site.node]))) - 1, 1)
    bounded = trips is not None and trips * cost <= site.shapes.nodes_to_unroll
    go_on = _truth(condition) if condition else True
    passes: list[Pass] = []
    endings: list[Results] = []
    for trip in itertools.count():
        if trip == trips or not go_on:
            stacks = (
                _NO_ROWS if isinstance(row, Unknown) and not trip else _stacked(row, [trip])
                for row in rows
            )
            endings.append([*carried, *stacks])
            if trip == trips or go_on is False:
                break
        if site.shapes.nodes_to_unroll < cost or (not bounded and (runs_out or go_on is None)):
            return None
        site.shapes.nodes_to_unroll -= cost
        passes.append(_enter_trip(site, carried, trip))
        again, *results = passes[-1].results
        go_on = _truth(again) if condition else _truth(again) or None  # as runtimes differ
        carried, rows = results[: len(carried)], results[len(carried) :]
    site.passes.extend(passes)
    return merged(endings)


def _scan(site: Site) -> Results:
    node = site.node
    batched = site.shapes.opsets[""] < 9  # then all has a batch axis, and lengths come first
    values = [site.scope[name] for name in node.input[batched:]]
    scanned = protos.attribute(node, "num_scan_inputs")
    states, axes = values[:-scanned], protos.attribute(node, "scan_input_axes") or [0] * scanned

    def without(axis: int, value: Value) -> Value:
        return mapped(value, lambda x: Tensor(x.element, with_extent(x.shape, axis)))

    inputs = [without(0, value) if batched else without_contents(value) for value in values]
    first = inputs[len(states)]
    inputs[len(states) :] = map(without, axes, inputs[len(states) :])
    site.passes.append(site.enter(inputs))
    rows = site.passes[0].results[len(states) :]

    def stacked_like(source: Value, axis: int, row: Value, place: int = 0) -> Value:
        return mapped(source, lambda x: _stacked(row, [x.shape[axis]], place))

    places = protos.attribute(node, "scan_output_axes") or [0] * len(rows)
    stacks = [stacked_like(first, axes[0], *each) for each in zip(rows, places, strict=True)]
    if batched:
        stacks = [stacked_like(values[-1], 0, stack) for stack in stacks]
    return [*map(without_contents, states), *stacks]


def _map_sequence(site: Site) -> Results:
    values = [site.scope[name] for name in site.node.input]
    if not isinstance(first := values[0], TensorList):
        return [first if isinstance(first, Unknown) else None] * len(site.node.output)
    site.passes.extend(
        site.enter([each.items[at] if isinstance(each, TensorList) else each for each in values])
        for at in range(len(first.items))
    )
    columns = [[each.results[at] for each in site.passes] for at in range(len(site.node.output))]
    tensors = [tuple(each for each in column if isinstance(each, Tensor)) for column in columns]
    return [TensorList(each) if len(each) == len(first.items) else None for each in tensors]


def _stacked(row: Value, lengths: Sequence[int], axis: int = 0) -> Value:
    def stack(x: Tensor) -> Value:
        at = range(len(x.shape) + 1)[axis]
        return either(Tensor(x.element, (*x.shape[:at], n, *x.shape[at:])) for n in lengths)

    return mapped(row, stack)


def _truth(value: Value) -> bool | None:
    contents = contents_of(value)
    return None if contents is None else bool(contents.item())


RULES: dict[str, Callable[[Site], Results]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _map_sequence,
}
