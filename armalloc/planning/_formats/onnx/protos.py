"""Parsing a model within limits, and walking its structure."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from armalloc.errors import TraceError

MAX_NODES = 250_000
MAX_NESTING = 24  # protobuf itself stops near 32 subgraphs
MAX_VALUE_ELEMENTS = 16_384  # of a tensor whose contents may take part in a shape

_FunctionKey = tuple[str, str, str]


def parse(data: bytes) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise TraceError(
            "it is not an ONNX model, or is cut short, or its subgraphs nest deeper than the"
            f" limit of {MAX_NESTING}; export or download it again"
        ) from None
    if not model.HasField("graph") or not model.opset_import:
        raise TraceError("it holds no ONNX graph with an operator set; export the model again")
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            if opset.domain == "ai.onnx":
                opset.domain = ""
    return model


def count_nodes(model: onnx.ModelProto) -> int:
    """The nodes in all graphs once local functions are inlined, found without inlining them."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    counted: dict[tuple[_FunctionKey, int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise TraceError(
                f"its subgraphs and functions nest deeper than the limit of {MAX_NESTING},"
                " or a function calls itself; flatten the model"
            )
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in functions and (key, depth) not in counted:
                counted[key, depth] = count(functions[key].node, depth + 1)
            total += counted.get((key, depth)) or 1
            total += sum(count(body.node, depth + 1) for body in subgraphs(node))
            if total > MAX_NODES:
                raise TraceError(f"it has more nodes than the limit of {MAX_NODES:,}; split it")
        return total

    return count(model.graph.node, 0)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the bodies of its local functions in place of their calls."""
    if not model.functions:
        return model
    for weight in model.graph.initializer:  # the inliner would copy each one four times
        if len(weight.raw_data) > 16 * MAX_VALUE_ELEMENTS:
            weight.ClearField("raw_data")
    _spell_out_defaults(model)
    _share_opsets(model)
    return onnx.inliner.inline_local_functions(model)


def _share_opsets(model: onnx.ModelProto) -> None:
    """The inliner skips a function of another version, even if its operators are the same."""
    for function in model.functions:
        own, shared = versions(function.opset_import), versions(model.opset_import)
        model.opset_import.extend(
            each for each in function.opset_import if each.domain not in shared
        )
        for opset in function.opset_import:
            opset.version = shared.get(opset.domain, opset.version)
        for node in nested_nodes(function.node):
            before, after = schema(node, own), schema(node, own | shared)
            if (before and before.since_version) != (after and after.since_version):
                raise TraceError(
                    f"the function {function.name!r} uses another version of {operator(node)} than"
                    " the model does; export both with one operator set"
                )


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """Give each call its function's default attributes, which some inliners drop."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in nested_nodes(nodes):
            given = {each.name for each in node.attribute}
            offered = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(each for each in offered if each.name not in given)


def versions(opsets: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {opset.domain: opset.version for opset in opsets}


def schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        return onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    except (KeyError, onnx.defs.SchemaError):
        return None


def operator(node: onnx.NodeProto) -> str:
    """The node's operator, prefixed with its domain unless it is a standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def describe(node: onnx.NodeProto) -> str:
    return f"the {operator(node)} node {name_of(node)!r}"


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for each in node.attribute:
        if each.name == name:
            return onnx.helper.get_attribute_value(each)
    return default


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for each in node.attribute:
        if each.HasField("g"):
            yield each.g
        yield from each.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from nested_nodes(body.node)


def weight_names(graph: onnx.GraphProto) -> set[str]:
    sparse = {weight.values.name for weight in graph.sparse_initializer}
    return sparse | {weight.name for weight in graph.initializer}


def captures(graph: onnx.GraphProto) -> list[str]:
    """The values of enclosing graphs that `graph` uses."""
    own = weight_names(graph) | {value.name for value in graph.input}
    outer = []
    for node in graph.node:
        outer += [name for name in reads(node) if name not in own]
        own.update(node.output)
    return outer + [value.name for value in graph.output if value.name not in own]


def reads(node: onnx.NodeProto) -> list[str]:
    """Every value that must be alive while `node` runs."""
    names = [*node.input, *(name for body in subgraphs(node) for name in captures(body))]
    return [name for name in dict.fromkeys(names) if name]
