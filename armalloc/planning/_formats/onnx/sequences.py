"""The operators on sequences. ONNX's inference keeps neither a length nor unequal shapes."""

from collections.abc import Callable

import onnx

from armalloc.planning._formats.onnx.folding import known
from armalloc.planning._formats.onnx.protos import MAX_VALUE_ELEMENTS, attribute
from armalloc.planning._formats.onnx.values import Tensor, TensorList, Value, contents_of

# Each rule takes the node and its inputs, and gives None where the data decides the result.


def _construct(node: onnx.NodeProto, *items: Tensor) -> Value:
    return TensorList(items)


def _length(node: onnx.NodeProto, sequence: TensorList) -> Value:
    return known(len(sequence.items))


def _at(node: onnx.NodeProto, sequence: TensorList, position: Tensor) -> Value | None:
    if position.contents is not None:
        return sequence.items[int(position.contents.item())]
    first = sequence.items[0]
    return Tensor(first.element, first.shape) if len(set(sequence.items)) == 1 else None


def _insert(
    node: onnx.NodeProto, sequence: TensorList, item: Tensor, position: Tensor | None = None
) -> Value | None:
    at = contents_of(position or known(len(sequence.items)))
    if at is None:
        return None
    return TensorList((*sequence.items[: at.item()], item, *sequence.items[at.item() :]))


def _erase(
    node: onnx.NodeProto, sequence: TensorList, position: Tensor | None = None
) -> Value | None:
    at = contents_of(position or known(-1))
    if at is None:
        return None
    items = list(sequence.items)
    del items[at.item()]
    return TensorList(tuple(items))


def _split(node: onnx.NodeProto, whole: Tensor, split: Tensor | None = None) -> Value | None:
    axis = range(len(whole.shape))[attribute(node, "axis", 0)]
    before, extent, after = whole.shape[:axis], whole.shape[axis], whole.shape[axis + 1 :]
    lengths = contents_of(split or known(1))
    if lengths is None:
        return None
    if lengths.ndim:
        parts = lengths.tolist()
    else:
        full, rest = divmod(extent, lengths.item())
        if full > MAX_VALUE_ELEMENTS:
            raise ValueError(f"a sequence may hold at most {MAX_VALUE_ELEMENTS:,} tensors")
        parts = [lengths.item()] * full + [rest] * bool(rest)
    if sum(parts) != extent or min(parts, default=0) < 0:
        raise ValueError(f"the lengths do not add up to {extent}")
    # The standard ignores keepdims beside a split. ONNX Runtime heeds it for a scalar 1, which is
    # how PyTorch exports `unbind`.
    keep = bool(attribute(node, "keepdims", 1) or lengths.ndim or lengths.item() != 1)
    return TensorList(tuple(Tensor(whole.element, before + (n,) * keep + after) for n in parts))


def _concatenate(node: onnx.NodeProto, sequence: TensorList) -> Value:
    first, stacking = sequence.items[0], attribute(node, "new_axis", 0)
    axis = range(len(first.shape) + stacking)[attribute(node, "axis")]
    shapes = [item.shape[:axis] + (1,) * stacking + item.shape[axis:] for item in sequence.items]
    rest = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(rest) > 1:
        raise ValueError("the tensors' shapes differ")
    before, after = rest.pop()
    return Tensor(first.element, (*before, sum(shape[axis] for shape in shapes), *after))


RULES: dict[str, Callable[..., Value | None]] = {
    "ConcatFromSequence": _concatenate,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _construct,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _split,
}
