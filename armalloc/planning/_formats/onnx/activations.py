"""Which of a model's values need memory, and which steps write and read them."""

import os
from collections import ChainMap
from collections.abc import Mapping, Set

import onnx

from armalloc.errors import TraceError
from armalloc.planning._disk import read_limited
from armalloc.planning._formats.onnx import aliasing, protos
from armalloc.planning._formats.onnx.bodies import Pass
from armalloc.planning._formats.onnx.declarations import Declarations
from armalloc.planning._formats.onnx.isolation import allow_seconds, isolated
from armalloc.planning._formats.onnx.shapes import Shapes
from armalloc.planning._formats.onnx.values import contents_of, footprint
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.step import Step
from armalloc.planning._planner import plan

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
# A sound model takes a small part of each allowance, even on a slow board.
_SECONDS = 15
_BYTES_PER_SECOND = 10_000_000
_NODES_PER_SECOND = 100
_MEMORY = 4 << 30

_RANDOM = frozenset(
    (
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    )
)

onnx.defs.has("Add")  # registers the operators once, instead of in each child


def read_activations(path: str, dims: Mapping[str, int]) -> tuple[Graph, list[str]]:
    data = read_limited(path, MAX_FILE_BYTES, "save the model with its weights as external data")

    def work() -> tuple[Graph, list[str]]:
        model = protos.parse(data)
        allow_seconds(seconds + protos.count_nodes(model) / _NODES_PER_SECOND)
        model = protos.inlined(model)
        notes: list[str] = []
        declarations = Declarations(dims, notes)
        shapes = Shapes(model, declarations, os.path.dirname(os.path.abspath(path)), notes)
        whole = shapes.walk(model.graph, declarations.inputs(model), ChainMap())
        declarations.note_unused(model.graph)
        return _graph(whole, shapes.opsets), list(dict.fromkeys(notes))

    seconds = _SECONDS + len(data) / _BYTES_PER_SECOND
    return isolated(work, seconds, _MEMORY + 3 * len(data))


def _graph(
    done: Pass, opsets: Mapping[str, int], owner: str = "", captured: Set[str] = frozenset()
) -> Graph:
    """A step for each node that does not compute a constant.

    A body has an `owner`, the operator that runs it and holds its inputs throughout. `captured`
    are the activations of enclosing graphs, which have memory there. So do a branch's results,
    which it writes straight into those of its If.
    """
    outputs = dict.fromkeys(value.name for value in done.graph.output)
    reads = [protos.reads(node) for node in done.graph.node]
    used = set(outputs).union(*reads)
    sizes: dict[str, int] = {}
    alignments: dict[str, int] = {}

    def add(name: str) -> None:
        if not isinstance(name, str):  # protobuf hands bad text over as bytes
            raise TraceError("the name of a value is not UTF-8 text; export the model again")
        elsewhere = owner == "If" and name in outputs
        sizes[name], alignments[name] = (0, 1) if elsewhere else footprint(name, done.scope[name])

    for name in done.inputs:
        add(name)
    steps = []
    for node, names, passes in zip(done.graph.node, reads, done.inner, strict=True):
        live = {name for name in names if name in sizes or name in captured}
        if not live and not any(_is_random(each, done) for each in protos.nested_nodes([node])):
            continue
        writes = [
            name
            for position, name in enumerate(node.output)
            if name and (name in used or not _is_optional(protos.schema(node, opsets), position))
        ]
        for name in writes:
            add(name)
        scratch = 0
        for inner in passes:
            outer = live.intersection(protos.captures(inner.graph))
            body = _graph(inner, opsets, protos.operator(node), outer)
            scratch = max(scratch, plan(body.trace).size)
            for name in writes[:1]:  # a graph aligns its scratch as its strictest value
                alignments[name] = max(alignments[name], body.common_alignment)
        own = [name for name in names if name in sizes]
        targets = aliasing.overwritable(node, done.scope, opsets)
        steps.append(_step(node, own, writes, scratch, targets, sizes))
    kept = [name for name in outputs if name in sizes] + (done.inputs if owner else [])
    return Graph(sizes, steps, done.inputs, kept, alignments)


def _step(
    node: onnx.NodeProto,
    reads: list[str],
    writes: list[str],
    scratch: int,
    overwritable: list[str],
    sizes: Mapping[str, int],
) -> Step:
    inplace, view = [], False
    if len(writes) == 1 and writes[0] == node.output[0]:
        inplace = [name for name in overwritable if name in reads]
        if protos.operator(node) in aliasing.VIEWS:
            view = sizes.get(node.input[0]) == sizes[writes[0]]
    return Step(protos.name_of(node), reads, writes, scratch, inplace or False, view)


def _is_random(node: onnx.NodeProto, done: Pass) -> bool:
    if protos.operator(node) == "Dropout" and any(node.input[2:]):
        is_training = contents_of(done.scope.get(node.input[2]))
        return is_training is None or bool(is_training.any())
    return protos.operator(node) in _RANDOM


def _is_optional(schema: onnx.defs.OpSchema | None, position: int) -> bool:
    formal = schema.outputs[position : position + 1] if schema else []
    return any(each.option == onnx.defs.OpSchema.FormalParameterOption.Optional for each in formal)
