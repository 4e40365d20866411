"""The standard operators for which ONNX's inference is not what ONNX Runtime writes.

A rule gives a node's result, or a list of its results, or None to leave the node to inference.
It raises if the node cannot run. Where ONNX Runtime departs from the specification, it gives
`either` result, so that the plan holds for both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from armalloc.planning._formats.onnx import protos
from armalloc.planning._formats.onnx.folding import known
from armalloc.planning._formats.onnx.values import Tensor, Value, contents_of, either

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """A node with its input tensors, None for each that is left out. ``call[k]`` is a given one."""

    node: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    opset: int

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ValueError(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def numbers(self, position: int) -> list[Any] | None:
        """The contents of an input as a flat list, if they are known."""
        contents = contents_of(self.optional(position))
        return None if contents is None else list(contents.ravel().tolist())

    def attribute(self, name: str, default: Any = None) -> Any:
        return protos.attribute(self.node, name, default)

    def result(self, *shape: int) -> Tensor:
        """A tensor of the first input's type."""
        return Tensor(self[0].element, shape)


Rule = Callable[[Call], Value | list[Value] | None]


def same(call: Call) -> Tensor:
    return call.result(*call[0].shape)


def broadcast(*shapes: Shape) -> Shape:
    return tuple(np.broadcast_shapes(*shapes))


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with `extents` in place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _windows(call: Call, image: Shape, kernel: Sequence[int]) -> list[tuple[int, ...]]:
    """For each spatial axis: its extent, the kernel's, the dilated kernel's, stride and pads."""
    rank = len(image)
    dilations = call.attribute("dilations") or [1] * rank
    strides = call.attribute("strides") or [1] * rank
    explicit = call.attribute("auto_pad", b"") in (b"", b"NOTSET")
    pads = (explicit and call.attribute("pads")) or [0] * 2 * rank
    if min(*kernel, *dilations, *strides) < 1:
        raise ValueError("kernels, dilations and strides must be positive")
    spans = [(width - 1) * step + 1 for width, step in zip(kernel, dilations, strict=True)]
    return list(zip(image, kernel, spans, strides, pads[:rank], pads[rank:], strict=True))


def _pads_itself(call: Call) -> bool:
    return call.attribute("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER")


def slid(call: Call, image: Shape, kernel: Sequence[int], dilated_pads: bool = True) -> Shape:
    """How many places a convolution's or a pool's window takes, along each spatial axis."""
    places = []
    for extent, width, span, stride, head, tail in _windows(call, image, kernel):
        if _pads_itself(call):
            padding = (extent - 1) // stride * stride + (span if dilated_pads else width) - extent
            head, tail = padding // 2, padding - padding // 2
        room = extent + head + tail - span
        if call.attribute("ceil_mode"):
            last = -(-room // stride)
            last -= last * stride >= extent + head  # no window starts in the padding
        else:
            last = room // stride if room >= 0 else -(-room // stride)  # as C divides
        places.append(last + 1)
    return tuple(places)


def pool(call: Call) -> list[Value]:
    batch, channels, *image = call[0].shape
    kernel = call.attribute("kernel_shape")
    # ONNX Runtime works out SAME padding as if the kernel were not dilated.
    shapes = [(batch, channels, *slid(call, tuple(image), kernel, each)) for each in (True, False)]
    shapes[1:] = [shape for shape in shapes[1:] if min(shape) >= 0]
    elements = (call[0].element, onnx.TensorProto.INT64)  # MaxPool may give indices too
    return [either(Tensor(element, shape) for shape in shapes) for element in elements]


def _conv_transpose(call: Call) -> Tensor:
    image, weights = call[0].shape[2:], call[1].shape
    leading = (call[0].shape[0], weights[1] * call.attribute("group", 1))
    extras = call.attribute("output_padding") or [0] * len(image)
    extents = []
    for window, extra in zip(_windows(call, image, weights[2:]), extras, strict=True):
        extent, _, span, stride, head, tail = window
        full = (extent - 1) * stride + span + extra
        extents.append(min(full, extent * stride) if _pads_itself(call) else full - head - tail)
    if given := call.attribute("output_shape"):  # which may list the leading axes, and leave a -1
        pairs = zip(given[-len(image) :], extents, strict=True)
        extents = [extent if wanted == -1 else wanted for wanted, extent in pairs]
    return call.result(*leading, *extents)


def _max_unpool(call: Call) -> Tensor | None:
    shape = call.numbers(2)
    return None if shape is None else call.result(*shape)


def _resize(call: Call) -> Value | None:
    """Runtimes scale in single precision, where 100 * 0.7 is 70 and not just below it."""
    shape = call[0].shape
    axes = call.attribute("axes") or range(len(shape))
    if scales := call.attribute("scales") or call.numbers(2 if call.opset > 10 else 1):
        for axis, scale in zip(axes, scales, strict=True):
            shape = with_extent(shape, axis, int(np.float32(shape[axis]) * np.float32(scale)))
        return call.result(*shape)
    policy = call.attribute("keep_aspect_ratio_policy")
    pick = {b"not_larger": min, b"not_smaller": max}.get(policy)
    if not pick or not (sizes := call.numbers(3)):
        return None

    def fitted(wanted: dict[int, int]) -> Tensor:
        ratios = [np.float32(size) / np.float32(shape[axis]) for axis, size in wanted.items()]
        result = list(shape)
        for axis in wanted:
            result[axis] = int(float(pick(ratios) * np.float32(shape[axis])) + 0.5)
        return call.result(*result)

    # Under a policy, ONNX Runtime overlooks the axes that are counted from the end.
    wanted = dict(zip(axes, sizes, strict=True))
    return either([fitted(wanted), fitted({axis: wanted[axis] for axis in axes if axis >= 0})])


def _range(call: Call) -> Tensor | None:
    """Runtimes count in double precision, whatever the type."""
    start, limit, delta = map(call.numbers, range(3))
    if not (start and limit and delta):
        return None
    return call.result(max(math.ceil((limit[0] - start[0]) / delta[0]), 0))


def _slice(call: Call) -> Tensor | None:
    if call.opset < 10:
        lists = [call.attribute(name) for name in ("starts", "ends", "axes", "steps")]
    elif any(each and each.contents is None for each in call.inputs[1:]):
        return None
    else:
        lists = [call.numbers(position) for position in range(1, 5)]
    starts, ends, axes, steps = lists
    shape = call[0].shape
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:  # unlike Python, going backwards starts at the first element at the latest
            start = max(start, -shape[axis])
            if end in (2**31 - 1, 2**63 - 1):  # which ONNX Runtime reads as "all the way"
                end = None
        shape = with_extent(shape, axis, len(range(shape[axis])[start:end:step]))
    return call.result(*shape)


def _einsum(call: Call) -> Tensor:
    """An axis of 1 is broadcast against another of the same letter."""
    equation = call.attribute("equation").decode().replace(" ", "").replace("...", ".")
    terms, arrow, output = equation.partition("->")
    extents: dict[str, Shape] = {".": ()}
    for position, term in zip(range(len(call.inputs)), terms.split(","), strict=True):
        rest = call[position].shape
        dots = len(rest) - len(term) + 1
        for letter in term:
            width = dots if letter == "." else 1
            extents[letter] = broadcast(extents.get(letter, ()), rest[:width])
            rest = rest[width:]
        if dots < 0 or ("." not in term and dots != 1):
            raise ValueError(f"{term!r} does not fit the rank of its input")
    if not arrow:
        output = "." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    return call.result(*(extent for letter in output for extent in extents[letter]))


def _stft(call: Call) -> Tensor | None:
    """PyTorch exports a signal of rank 2."""
    step = call.numbers(1)
    width = call.numbers(3) if call.optional(3) else call[2].shape
    if not (step and width):
        return None
    batch, length = call[0].shape[:2]
    bins = width[0] // 2 + 1 if call.attribute("onesided", 1) else width[0]
    return call.result(batch, (length - width[0]) // step[0] + 1, bins, 2)


def joined(parts: Sequence[Tensor], axis: int) -> Shape:
    """The shape of a concatenation. An empty part need not match the others."""
    shape = next((part.shape for part in parts if part.count), parts[0].shape)
    axis = range(len(shape))[axis]
    return with_extent(shape, axis, sum(part.shape[axis] for part in parts))


def _concat(call: Call) -> Tensor | None:
    parts = list(filter(None, call.inputs))
    if all(part.count for part in parts):
        return None
    return call.result(*joined(parts, call.attribute("axis")))


def _compress(call: Call) -> Tensor | None:
    if (condition := call.numbers(1)) is None:
        return None
    axis = call.attribute("axis")
    shape, axis = ((call[0].count,), 0) if axis is None else (call[0].shape, axis)
    return call.result(*with_extent(shape, axis, sum(condition[: shape[axis]])))


def _dropout(call: Call) -> list[Value]:
    """Inference rejects a ratio or a mode that has an axis."""
    mask = call[0].element if call.opset < 10 else onnx.TensorProto.BOOL
    return [same(call), Tensor(mask, call[0].shape)]


def _reshape_empty(call: Call) -> Tensor | None:
    """Beside a true 0, ONNX Runtime works out a -1 from the extents that are not 0."""
    wanted = call.numbers(1) or []
    if call[0].count or not (call.attribute("allowzero") and 0 in wanted and -1 in wanted):
        return None
    rest = math.prod(filter(None, call[0].shape)) // -math.prod(filter(None, wanted))
    return call.result(*(rest if extent == -1 else extent for extent in wanted))


def _non_zero(call: Call) -> Value | None:
    """ONNX Runtime takes a scalar for a list of one."""
    if (contents := call[0].contents) is None:
        return None
    return known(np.nonzero(np.atleast_1d(contents)))


def _pad(call: Call) -> Tensor | None:
    """Inference reads no axes of 32 bits."""
    pads, axes = call.numbers(1), call.numbers(3)
    if not (pads and axes):
        return None
    shape = call[0].shape
    for axis, head, tail in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape = with_extent(shape, axis, head + shape[axis] + tail)
    return call.result(*shape)


def _squeeze(call: Call) -> Tensor | None:
    """ONNX Runtime takes an empty list of axes for none given."""
    if call.numbers(1) != [] and call.attribute("axes") != []:
        return None
    return call.result(*(extent for extent in call[0].shape if extent != 1))


def _top_none(call: Call) -> list[Value] | None:
    if call.numbers(1) != [0]:
        return None
    shape = with_extent(call[0].shape, call.attribute("axis", -1), 0)
    return [call.result(*shape), Tensor(onnx.TensorProto.INT64, shape)]


def _first_attention(call: Call) -> list[Value] | None:
    """Inference finds the caches only if there are past ones."""
    if call.optional(4) or len(call.node.output) == 1:
        return None

    def split(x: Tensor, attribute: str) -> Tensor:
        if len(x.shape) == 4:
            return Tensor(x.element, x.shape)
        (batch, length, hidden), heads = x.shape, call.attribute(attribute)
        return Tensor(x.element, (batch, heads, length, hidden // heads))

    batch, heads, length, _ = split(call[0], "q_num_heads").shape
    keys, values = (split(call[position], "kv_num_heads") for position in (1, 2))
    width = values.shape[3] * (1 if len(call[0].shape) == 4 else heads)
    scores = call.result(batch, heads, length, keys.shape[2])
    return [call.result(*call[0].shape[:-1], width), keys, values, scores]


# Inference may give these a wrong size, which a model then declares too.
MISJUDGED: dict[str, Rule] = {
    "AveragePool": pool,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "LpPool": pool,
    "MaxPool": pool,
    "MaxUnpool": _max_unpool,
    "PRelu": lambda call: (
        call.result(*broadcast(call[0].shape, call[1].shape)) if call.opset >= 7 else None
    ),
    "Range": _range,
    "Resize": _resize,
    "STFT": _stft,
    "Slice": _slice,
    "Upsample": _resize,
}

STANDARD: dict[str, Rule] = MISJUDGED | {
    "Attention": _first_attention,
    "BatchNormalization": lambda call: (
        [same(call), *[call.result(*call[3].shape)] * 4] if len(call.node.output) > 3 else None
    ),
    "Compress": _compress,
    "Concat": _concat,
    "Dropout": _dropout,
    "GroupNormalization": same,
    "MeanVarianceNormalization": same,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Reshape": _reshape_empty,
    "Squeeze": _squeeze,
    "TopK": _top_none,
    "Transpose": lambda call: None if call[0].shape else same(call),
}
