"""The contents of small tensors, from which exporters compute shapes."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.reference import ReferenceEvaluator

from armalloc.planning._formats.onnx.graphs import MAX_VALUE_ELEMENTS, attributes, operator
from armalloc.planning._formats.onnx.values import Tensor, Value, contents_of

# Operators whose results every runtime agrees on, and whose cost follows their sizes.
_EXACT = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape CumSum Div Equal Expand
    Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual
    Max Min Mod Mul Neg NonZero Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Round ScatterElements ScatterND Sign Slice Split Sqrt Squeeze Sub Sum Tile
    Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)
_MAX_EXTERNAL_ELEMENTS = 64


def known(integers: ArrayLike) -> Tensor:
    contents = np.array(integers, np.int64)
    return Tensor(onnx.TensorProto.INT64, contents.shape, contents)


def weight(proto: onnx.TensorProto, folder: str) -> Tensor:
    """An initializer. Of external data only short int64 lists, which are shapes, are read."""
    tensor = Tensor(proto.data_type, tuple(proto.dims))
    most = MAX_VALUE_ELEMENTS
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        most = _MAX_EXTERNAL_ELEMENTS if tensor.element == onnx.TensorProto.INT64 else -1
    if tensor.count <= most:
        with suppress(Exception):  # absent or damaged, which matters only if a shape needs it
            return _filled(tensor, onnx.numpy_helper.to_array(proto, folder))
    return tensor


def fold(
    node: onnx.NodeProto,
    inputs: Mapping[str, Value],
    outputs: list[Tensor | None],
    opsets: Mapping[str, int],
) -> list[Tensor | None]:
    """`outputs`, with their contents where those follow from what is known of `inputs`."""
    kind = operator(node)
    first = inputs.get(node.input[0]) if node.input else None
    if kind == "Shape" and isinstance(first, Tensor):
        bounds = {name: attribute.i for name, attribute in attributes(node).items()}
        return [known(first.shape[bounds.get("start") : bounds.get("end")])]
    if kind == "Size" and isinstance(first, Tensor):
        return [known(first.count)]
    feeds = {name: contents_of(value) for name, value in inputs.items()}
    if kind not in _EXACT or any(contents is None for contents in feeds.values()):
        return outputs
    if kind != "NonZero" and not all(each and each.count <= MAX_VALUE_ELEMENTS for each in outputs):
        return outputs
    # Given a bare node, the evaluator would assume the newest operator set.
    graph = onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output])
    try:
        with np.errstate(divide="raise", invalid="raise"):
            results = list(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))
        if kind == "NonZero":
            return [known(results[0])]
        return [each and _filled(each, got) for each, got in zip(outputs, results, strict=True)]
    except Exception:  # as with a weight, it matters only if a shape needs the result
        return outputs


def _filled(tensor: Tensor, contents: object) -> Tensor:
    array = np.asarray(contents)
    if array.shape != tensor.shape or array.dtype.kind not in "biuf":
        return tensor
    if onnx.helper.np_dtype_to_tensor_dtype(array.dtype) != tensor.element:
        return tensor
    return Tensor(tensor.element, tensor.shape, array)
