"""The contents of small tensors, from which exporters compute shapes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.reference import ReferenceEvaluator

from armalloc.planning._formats.onnx.aliasing import VIEWS
from armalloc.planning._formats.onnx.protos import MAX_VALUE_ELEMENTS, attribute, operator
from armalloc.planning._formats.onnx.values import Tensor, Value, contents_of

# Operators whose results every runtime agrees on, and whose cost follows their sizes.
_EXACT = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape CumSum Div Equal Expand
    Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual
    Max Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Round ScatterElements ScatterND Sign Slice Split Sqrt Squeeze Sub Sum Tile
    Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)
_MAX_EXTERNAL_ELEMENTS = 64


def known(integers: ArrayLike) -> Tensor:
    contents = np.array(integers, np.int64)
    return Tensor(onnx.TensorProto.INT64, contents.shape, contents)


def weight(proto: onnx.TensorProto, folder: str) -> Tensor:
    """A stored tensor. Of external data only short lists, as shapes and scales are, are read."""
    tensor = Tensor(proto.data_type, tuple(proto.dims))
    external = proto.data_location == onnx.TensorProto.EXTERNAL
    if tensor.count <= (_MAX_EXTERNAL_ELEMENTS if external else MAX_VALUE_ELEMENTS):
        with suppress(Exception):  # absent or damaged, which matters only if a shape needs it
            return _filled(tensor, onnx.numpy_helper.to_array(proto, folder))
    return tensor


def load_attributes(node: onnx.NodeProto, folder: str) -> None:
    """Bring short external tensors into the node, where inference and evaluation look."""
    for each in node.attribute:
        if each.t.data_location == onnx.TensorProto.EXTERNAL:
            contents = weight(each.t, folder).contents
            if contents is not None:
                each.t.CopyFrom(onnx.numpy_helper.from_array(contents))


def fold(
    node: onnx.NodeProto,
    inputs: Mapping[str, Value],
    outputs: Sequence[Value | None],
    opsets: Mapping[str, int],
) -> Sequence[Value | None]:
    """`outputs`, with their contents where those follow from what is known of `inputs`."""
    kind = operator(node)
    first = inputs.get(node.input[0]) if node.input else None
    if kind == "Shape" and isinstance(first, Tensor):
        return [known(first.shape[attribute(node, "start") : attribute(node, "end")])]
    if kind == "Size" and isinstance(first, Tensor):
        return [known(first.count)]
    feeds = {name: contents_of(value) for name, value in inputs.items()}
    if kind == "CastLike" and contents_of(first) is not None:
        like = inputs[node.input[1]]
        if isinstance(like, Tensor) and like.contents is None:  # only its type matters
            feeds[node.input[1]] = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(like.element))
    if kind not in _EXACT or any(contents is None for contents in feeds.values()):
        return outputs
    small = [o for o in outputs if isinstance(o, Tensor) and o.count <= MAX_VALUE_ELEMENTS]
    if len(small) < len(outputs):
        return outputs
    if kind in VIEWS and (contents := contents_of(first)) is not None:
        return [_filled(small[0], contents.reshape(small[0].shape))]
    # Given a bare node, the evaluator would assume the newest operator set.
    graph = onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output])
    try:
        with np.errstate(divide="raise", invalid="raise"):
            results = list(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))
        return [_filled(each, got) for each, got in zip(small, results, strict=True)]
    except Exception:  # as with a weight, it matters only if a shape needs the result
        return outputs


def _filled(tensor: Tensor, contents: object) -> Tensor:
    array = np.asarray(contents)
    if array.shape != tensor.shape or array.dtype.kind not in "biuf":
        return tensor
    if onnx.helper.np_dtype_to_tensor_dtype(array.dtype) != tensor.element:
        return tensor
    return Tensor(tensor.element, tensor.shape, array)
