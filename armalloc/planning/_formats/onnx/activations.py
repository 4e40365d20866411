"""Which of a model's values need memory, and when."""

import os
import shlex
from collections.abc import Mapping

import onnx

from armalloc.errors import TraceError
from armalloc.planning._disk import read_limited
from armalloc.planning._formats.onnx import graphs
from armalloc.planning._formats.onnx.isolation import allow_seconds, isolated
from armalloc.planning._formats.onnx.shapes import Shapes
from armalloc.planning._formats.onnx.values import Tensor, Value, extents, footprint
from armalloc.planning._trace import Trace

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


def read_activations(path: str, dims: Mapping[str, int]) -> tuple[Trace, list[str]]:
    data = read_limited(path, MAX_FILE_BYTES, "save the model with its weights as external data")

    def work() -> tuple[Trace, list[str]]:
        model = graphs.parse(data)
        allow_seconds(seconds + graphs.count_nodes(model) / _NODES_PER_SECOND)
        model = graphs.inlined(model)
        inputs = _inputs(model.graph, dims)
        shapes = Shapes(model, dims, os.path.dirname(os.path.abspath(path)))
        values = shapes.walk(model.graph, inputs, {})
        return _trace(model, list(inputs), values), _unused(model.graph, dims)

    seconds = _SECONDS + len(data) / _BYTES_PER_SECOND
    return isolated(work, seconds, _MEMORY + 3 * len(data))


def _trace(model: onnx.ModelProto, inputs: list[str], values: Mapping[str, Value]) -> Trace:
    """Time advances by one for each node that does not compute a constant."""
    graph, opsets = model.graph, graphs.versions(model.opset_import)
    outputs = {value.name for value in graph.output}
    reads = [graphs.reads(node) for node in graph.node]
    used = outputs.union(*reads)
    lower, upper = dict.fromkeys(inputs, 0), dict.fromkeys(inputs, 1)
    now = 0
    for node, names in zip(graph.node, reads, strict=True):
        live = [name for name in names if name in lower]
        if not live and _RANDOM.isdisjoint(map(graphs.operator, graphs.nested_nodes([node]))):
            continue
        made = [
            name
            for position, name in enumerate(node.output)
            if name and (name in used or not _is_optional(graphs.schema(node, opsets), position))
        ]
        lower.update(dict.fromkeys(made, now))
        now += 1
        upper.update(dict.fromkeys(live + made, now))
    upper.update(dict.fromkeys(outputs, max(now, 1)))
    if not all(isinstance(name, str) for name in lower):  # protobuf hands bad text over as bytes
        raise TraceError("the name of a value is not UTF-8 text; export the model again")
    footprints = [footprint(name, values[name]) for name in lower]
    return Trace(
        list(lower.values()),
        [upper[name] for name in lower],
        [size for size, _ in footprints],
        [alignment for _, alignment in footprints],
        list(lower),
    )


def _is_optional(schema: onnx.defs.OpSchema | None, position: int) -> bool:
    formal = schema.outputs[position : position + 1] if schema else []
    return any(each.option == onnx.defs.OpSchema.FormalParameterOption.Optional for each in formal)


def _inputs(graph: onnx.GraphProto, dims: Mapping[str, int]) -> dict[str, Value]:
    """The inputs that are not weights. A dimension with no name is called ``input[axis]``."""
    weights = graphs.weight_names(graph)
    inputs: dict[str, Value] = {}
    missing: list[str] = []
    for value in graph.input:
        if value.name in weights:
            continue
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.WhichOneof("value") or dim.dim_value < 0 or dim.dim_param in ("?", "-1"):
                dim.dim_param = f"{value.name}[{axis}]"
        shape = extents(value.type, dims)
        if shape is None:
            raise TraceError(
                f"the size of the input {value.name!r} is unknown: it is not a tensor with a"
                " declared shape; export the model with tensors of known rank as its inputs"
            )
        missing += [extent for extent in shape if isinstance(extent, str)]
        given = tuple(extent for extent in shape if isinstance(extent, int))
        inputs[value.name] = Tensor(value.type.tensor_type.elem_type, given)
    if missing:
        example = dict.fromkeys(missing, 1)
        options = " ".join(f"--dim {shlex.quote(f'{name}=1')}" for name in example)
        raise TraceError(
            f"these symbolic dimensions need values: {', '.join(example)};"
            f" give them as in {options} or, in Python, dims={example}"
        )
    return inputs


def _unused(graph: onnx.GraphProto, dims: Mapping[str, int]) -> list[str]:
    bodies = (body for node in graphs.nested_nodes(graph.node) for body in graphs.subgraphs(node))
    names = {
        dim.dim_param
        for each in (graph, *bodies)
        for value in (*each.input, *each.value_info, *each.output)
        for dim in value.type.tensor_type.shape.dim
    }
    return [
        f"the model has no symbolic dimension {name!r}, so its value is ignored"
        for name in dims
        if name not in names
    ]
