"""The results of one node: by a rule if there is one, and else by inference.

ONNX's inference runs on one node at a time, and is shown the contents of the small tensors that
are known by then. That resolves shapes which the model computes, as a whole-graph pass cannot.
"""

from collections.abc import Mapping, Sequence

import onnx

from armalloc.planning._formats.onnx import folding, microsoft, protos, rules, sequences
from armalloc.planning._formats.onnx.values import (
    Tensor,
    Unknown,
    Value,
    options_of,
    tensor_of,
)

# Version 11 of these added negative axes, which ONNX Runtime takes in the earlier ones too. There
# inference overlooks them, and also a Squeeze's axes that are out of order.
_READ_AS_VERSION_11 = frozenset(("Concat", "Flatten", "Squeeze", "Unsqueeze"))


def results_of(
    node: onnx.NodeProto, inputs: Mapping[str, Value], opsets: Mapping[str, int], folder: str
) -> Sequence[Value | None]:
    """A value for each output, or None where it is open. Raises if the node cannot run."""
    kind = protos.operator(node)
    if kind == "Identity":
        return [inputs[node.input[0]]]
    if kind in sequences.RULES:
        return [sequences.RULES[kind](node, *map(inputs.get, node.input))]
    if kind == "Constant" and (stored := protos.attribute(node, "value")):
        return [folding.weight(stored, folder)]
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    if len(tensors) < len(inputs):
        return [None] * len(node.output)
    folding.load_attributes(node, folder)
    if kind in _READ_AS_VERSION_11 and 4 <= opsets.get("", 0) < 11:
        opsets = {**opsets, "": 11}
    has_schema = protos.schema(node, opsets) is not None
    rule = (rules.STANDARD if has_schema else microsoft.RULES).get(kind)
    ruled = rule and rule(rules.Call(node, [*map(tensors.get, node.input)], opsets.get("", 0)))
    results: Sequence[Value | None]
    if ruled:
        results = (ruled if isinstance(ruled, list) else [ruled])[: len(node.output)]
    else:
        results = _infer(node, tensors, opsets) if has_schema else [None] * len(node.output)
    for result in results:
        for option in options_of(result) if result and not isinstance(result, Unknown) else ():
            if isinstance(option, Tensor) and min(option.shape, default=0) < 0:
                raise ValueError("a dimension of the result is negative")
    return folding.fold(node, inputs, results, opsets)


def _infer(
    node: onnx.NodeProto, tensors: Mapping[str, Tensor], opsets: Mapping[str, int]
) -> list[Tensor | None]:
    """Ask ONNX about a model made of this node alone."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    for domain, version in opsets.items():
        model.opset_import.add(domain=domain, version=version)
    model.graph.node.append(node)
    if node.domain == "ai.onnx":
        model.graph.node[0].domain = ""
    for name, tensor in tensors.items():
        model.graph.input.add(name=name, type=tensor.proto())
        if tensor.contents is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.contents, name))
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    kinds = {value.name: value.type for value in inferred.graph.value_info}
    if any(dim.dim_value < 0 for kind in kinds.values() for dim in kind.tensor_type.shape.dim):
        raise ValueError("a dimension of the result is negative")
    outputs = [tensor_of(kinds[name], {}) if name in kinds else None for name in node.output]
    reshaped = outputs[0] if protos.operator(node) == "Reshape" else None
    if reshaped and reshaped.count != tensors[node.input[0]].count:  # ONNX lets this pass
        raise ValueError(f"the elements do not fill the shape {list(reshaped.shape)}")
    return outputs
