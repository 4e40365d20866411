"""The exact shape of every value in a graph.

ONNX's inference runs on one node at a time, and is shown the contents of the small tensors that
are known by then. That resolves shapes which the model computes, as a whole-graph pass cannot.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np
import onnx

from armalloc.errors import TraceError
from armalloc.planning._formats.onnx import folding, graphs, sequences
from armalloc.planning._formats.onnx.isolation import summary
from armalloc.planning._formats.onnx.values import (
    Tensor,
    TensorList,
    Unknown,
    Value,
    contents_of,
    extents,
    tensor_of,
    without_contents,
)

Scope = MutableMapping[str, Value]


class Shapes:
    """Infers the values of one model, whose external data is in `folder`."""

    def __init__(self, model: onnx.ModelProto, dims: Mapping[str, int], folder: str) -> None:
        self._opset_imports = model.opset_import
        self._opsets = graphs.versions(model.opset_import)
        self._dims = dims
        self._folder = folder
        # Editing a model often leaves its declared shapes behind. One wrong one discredits all.
        self._declarations_hold = True

    def walk(self, graph: onnx.GraphProto, inputs: Mapping[str, Value], outer: Scope) -> Scope:
        """Every value that `graph` can see once it has run."""
        own: dict[str, Value] = {w.name: folding.weight(w, self._folder) for w in graph.initializer}
        for sparse in graph.sparse_initializer:
            own[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims))
        own.update(inputs)
        scope = ChainMap(own, outer)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            for name, value in zip(node.output, self._run(node, scope), strict=True):
                if name in own:
                    raise TraceError(f"{name!r} is defined twice; give each value its own name")
                if name:
                    own[name] = self._settle(node, value, declared.get(name))
        for output in graph.output:
            if output.name not in scope:
                raise TraceError(f"no node makes the output {output.name!r}; export it again")
        return scope

    def _run(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value | None]:
        """A value for each output, or None where inference leaves it open."""
        try:
            inputs = {name: scope[name] for name in graphs.reads(node)}
        except KeyError as error:
            raise TraceError(
                f"{_describe(node)} reads {error}, which no earlier node makes;"
                " sort the nodes topologically"
            ) from None
        kind = graphs.operator(node)
        unknown = next((value for value in inputs.values() if isinstance(value, Unknown)), None)
        results: Sequence[Value | None]
        try:
            if kind == "If":
                results = self._branch(node, scope)
            elif unknown:
                results = [unknown] * len(node.output)
            elif kind == "Loop":
                results = self._loop(node, scope)
            elif kind == "Identity":
                results = [inputs[node.input[0]]]
            elif kind in sequences.RULES:
                results = [sequences.RULES[kind](node, *map(inputs.get, node.input))]
            else:
                results = folding.fold(node, inputs, self._infer(node, inputs), self._opsets)
            if len(results) != len(node.output):
                raise ValueError(f"it has {len(node.output)} outputs instead of {len(results)}")
        except (TraceError, MemoryError):
            raise
        except Exception as error:
            shapes = [list(each.shape) for each in inputs.values() if isinstance(each, Tensor)]
            why = (
                f"{_describe(node)} is invalid for inputs of shapes {shapes[:8]}"
                f" ({summary(error)}); check the model and the dimensions given"
            )
            return [_Invalid(why)] * len(node.output)
        return results

    def _settle(
        self, node: onnx.NodeProto, value: Value | None, declared: onnx.TypeProto | None
    ) -> Value:
        """Fall back on the shape that the model declares, where inference found none."""
        stated = declared and tensor_of(declared, self._dims)
        if isinstance(value, Tensor) and stated and stated.count != value.count:
            self._declarations_hold = False
        if isinstance(value, Tensor | TensorList | _Invalid):
            return value
        if stated and self._declarations_hold:
            return stated
        if value:
            return value
        if graphs.schema(node, self._opsets):
            why = f"{_describe(node)} has a shape that ONNX cannot infer before the model runs"
        else:
            why = f"ONNX has no shape inference for {_describe(node)}"
        names = [
            repr(extent)
            for extent in (declared and extents(declared, self._dims)) or ()
            if isinstance(extent, str) and extent
        ]
        if not self._declarations_hold:
            return Unknown(f"{why}, and the model's declared shapes are out of date; correct them")
        if names:
            return Unknown(f"{why}; give {', '.join(names)} a value, with dims or --dim")
        return Unknown(f"{why}; declare its largest shape in the graph's value_info")

    def _infer(self, node: onnx.NodeProto, inputs: Mapping[str, Value]) -> list[Tensor | None]:
        """Ask ONNX about a model made of this node alone."""
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        if len(tensors) < len(inputs) or not graphs.schema(node, self._opsets):
            return [None] * len(node.output)
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._opset_imports)
        model.graph.node.append(node)
        alone = model.graph.node[0]
        if alone.domain == "ai.onnx":
            alone.domain = ""
        for name, tensor in tensors.items():
            model.graph.input.add(name=name, type=tensor.proto())
        _show_contents(model.graph, node.input, tensors)
        for body in graphs.subgraphs(alone):
            _show_contents(body, graphs.captures(body), tensors)
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        kinds = {value.name: value.type for value in inferred.graph.value_info}
        if any(dim.dim_value < 0 for kind in kinds.values() for dim in kind.tensor_type.shape.dim):
            raise ValueError("a dimension of the result is negative")
        outputs = [tensor_of(kinds[name], {}) if name in kinds else None for name in node.output]
        reshaped = outputs[0] if graphs.operator(node) == "Reshape" else None
        if reshaped and reshaped.count != tensors[node.input[0]].count:  # ONNX lets this pass
            raise ValueError(f"the elements do not fill the shape {list(reshaped.shape)}")
        return outputs

    def _call(self, body: onnx.GraphProto, arguments: list[Value], scope: Scope) -> list[Value]:
        names = [value.name for value in body.input]
        inner = self.walk(body, dict(zip(names, arguments, strict=True)), scope)
        return [inner[value.name] for value in body.output]

    def _branch(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value | None]:
        bodies = graphs.attributes(node)
        condition = contents_of(scope[node.input[0]])
        if condition is not None:
            taken = "then_branch" if condition.item() else "else_branch"
            return self._call(bodies[taken].g, [], scope)
        then, other = (self._call(bodies[n].g, [], scope) for n in ("then_branch", "else_branch"))
        return [_common(*pair) for pair in zip(then, other, strict=True)]

    def _loop(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value | None]:
        """One pass over the body shows which shapes stay the same in all passes."""
        trips, condition = (scope.get(name) for name in node.input[:2])
        carried = [without_contents(scope[name]) for name in node.input[2:]]
        # The body runs only while its condition is true.
        running = Tensor(onnx.TensorProto.BOOL, (), np.array(True))
        arguments = [Tensor(onnx.TensorProto.INT64, ()), running, *carried]
        go_on, *results = self._call(graphs.attributes(node)["body"].g, arguments, scope)
        if results[: len(carried)] != carried:
            cause = next((each for each in results if isinstance(each, Unknown)), None)
            return [cause] * len(results)
        count = contents_of(trips)
        if condition and not (_is_true(condition) and _is_true(go_on)):
            count = None
        stacked = [
            Tensor(each.element, (max(count.item(), 0), *each.shape))
            if isinstance(each, Tensor) and count is not None
            else (each if isinstance(each, Unknown) else None)
            for each in results[len(carried) :]
        ]
        return [*carried, *stacked]


class _Invalid(Unknown):
    """The result of a node that cannot run, which no declared shape makes good."""


def _describe(node: onnx.NodeProto) -> str:
    name = node.name or next(iter(node.output), "")
    return f"the {graphs.operator(node)} node {name!r}"


def _is_true(value: Value) -> bool:
    contents = contents_of(value)
    return contents is not None and bool(contents.item())


def _common(one: Value, other: Value) -> Value | None:
    for value in (one, other):
        if isinstance(value, Unknown):
            return value
    return without_contents(one) if one == other else None


def _show_contents(
    graph: onnx.GraphProto, names: Sequence[str], tensors: Mapping[str, Tensor]
) -> None:
    for name in dict.fromkeys(names):
        if (contents := contents_of(tensors.get(name))) is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(contents, name))
