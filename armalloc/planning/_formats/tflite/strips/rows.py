"""Which operators can run on strips, and which rows of its input each strip needs.

Tensors are NHWC. Rows come as arrays, with one element for each strip.

`map_tiles` rounds a halo up to whole strides, the same on both sides. Here each spare row costs
arena, so a strip reads exactly the rows under its windows, and knows its padding at either end.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from armalloc.planning._formats.tflite.kernels import IN_PLACE, VALID, Window, window_of
from armalloc.planning._formats.tflite.model import Operator, Tensor
from armalloc.planning._trace import Column

_TYPES = frozenset(("FLOAT32", "INT8", "INT16"))  # that SLICE, PAD and CONCATENATION all take
_CONVOLUTIONS = frozenset(("CONV_2D", "DEPTHWISE_CONV_2D"))
_ELEMENTWISE = IN_PLACE | {"DEQUANTIZE"}


class Rows(NamedTuple):
    start: Column
    stop: Column

    @property
    def height(self) -> Column:
        return self.stop - self.start

    def joined(self, other: "Rows") -> "Rows":
        return Rows(np.minimum(self.start, other.start), np.maximum(self.stop, other.stop))

    def differs(self, other: "Rows") -> Column:
        differs: Column = (self.start != other.start) | (self.stop != other.stop)
        return differs


@dataclass(frozen=True)
class Layer:
    """An operator that can run on strips."""

    operator: Operator
    sources: list[Tensor]  # the inputs that are cut; all have one height
    window: Window  # down the height. A PAD's has one row
    is_padded: bool  # whether it is a convolution or a pool with SAME padding

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]


class Part(NamedTuple):
    """What one layer does for each strip."""

    layer: Layer
    read: Rows
    written: Rows  # at least those that later layers need
    above: Column  # the rows of padding to add to what is read
    below: Column
    needs_pad: bool  # whether a new PAD adds them, and the convolution becomes VALID


def row_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.shape[1]


def paddings_of(operator: Operator) -> Column:
    """A PAD's amounts before and after, for each axis."""
    return np.frombuffer(operator.inputs[1].data, "<i4").reshape(4, 2).astype(np.int64)


def multiplies(operator: Operator) -> int:
    """Those of a convolution or a fully connected layer; 0 for any other operator."""
    inputs, outputs = operator.inputs, operator.outputs
    match operator.name, operator.is_custom:
        case "CONV_2D" | "FULLY_CONNECTED", False:
            return outputs[0].elements * math.prod(inputs[1].shape[1:])
        case "DEPTHWISE_CONV_2D", False:
            return outputs[0].elements * math.prod(inputs[1].shape[:3])
        case "TRANSPOSE_CONV", False:
            return inputs[2].elements * math.prod(inputs[1].shape[:3])
    return 0


def layer_of(operator: Operator) -> Layer | None:
    """None if the operator needs whole tensors, or its shapes are not what its options imply."""
    if operator.is_custom or len(operator.outputs) != 1 or 0 not in operator.inputs:
        return None
    name, inputs, result = operator.name, list(operator.inputs.values()), operator.outputs[0]
    if not _is_image(result):
        return None
    height = result.shape[1]
    window, is_padded, sources = Window(1, 1, 1, 0, 0, height), False, inputs[:1]
    if name in _ELEMENTWISE or (
        name == "CONCATENATION" and operator.options.get("Axis", 0) % 4 > 1
    ):
        # An operand that is broadcast down the height is given whole to each strip.
        sources = [each for each in inputs if math.prod(each.shape[-3:-2]) != 1]
    elif not _is_image(inputs[0]) or not all(each.has_data for each in inputs[1:]):
        return None
    elif name in ("PAD", "PADV2") and inputs[1].type == "INT32" and len(inputs[1].data) == 32:
        above, below = paddings_of(operator)[1].tolist()
        window, height = Window(1, 1, 1, above, below, height), height - above - below
    elif name in _CONVOLUTIONS or name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        window, across = window_of(operator, 1), window_of(operator, 2)
        height, is_padded = inputs[0].shape[1], operator.options["Padding"] != VALID
        if (window.results, across.results) != result.shape[1:3] or min(window[:3]) < 1:
            return None
    elif name != "FULLY_CONNECTED" or inputs[0].shape[:3] != result.shape[:3]:
        return None
    if not sources or not all(_is_image(each) and each.shape[1] == height for each in sources):
        return None
    return Layer(operator, list(dict.fromkeys(sources)), window, is_padded)


def _is_image(tensor: Tensor) -> bool:
    return (
        len(tensor.shape) == 4
        and min(tensor.shape) > 0
        and tensor.type in _TYPES
        and not (tensor.has_data or tensor.is_variable)
        and (tensor.scales == 1 or (tensor.scales == 0 and tensor.type == "FLOAT32"))
    )


def even_strips(height: int, counts: Iterable[int]) -> Rows:
    """The strips of each count, one count after another."""
    edges = [np.arange(count + 1) * height // count for count in counts]
    return Rows(np.concatenate([e[:-1] for e in edges]), np.concatenate([e[1:] for e in edges]))


def parts_of(layers: Sequence[Layer], strips: Rows, padded_stride: float) -> Iterator[Part]:
    """The layers' parts, from the last layer back to the first, or to one that nothing here needs.

    A convolution with SAME padding gets a PAD before it, if its stride is at most `padded_stride`.
    """
    needed = {layers[-1].result: strips}
    for layer in reversed(layers):
        if layer.result not in needed:
            return
        part = _part(layer, needed[layer.result], padded_stride)
        for source in layer.sources:
            needed[source] = part.read.joined(needed.get(source, part.read))
        yield part


def _part(layer: Layer, needed: Rows, padded_stride: float) -> Part:
    window, height = layer.window, layer.sources[0].shape[1]
    stride = window.stride
    first = needed.start * stride - window.before
    last = (needed.stop - 1) * stride - window.before + window.extent
    start, stop = np.maximum(first, 0), np.minimum(last, height)
    needs_pad = (
        layer.is_padded
        and layer.operator.name in _CONVOLUTIONS
        and window.before + window.after > 0
        and stride <= padded_stride
    )
    if needs_pad or not layer.is_padded:
        return Part(layer, Rows(start, stop), needed, start - first, last - stop, needs_pad)
    # SAME pads a strip as it pads the whole, if both ends move by multiples of the stride. Results
    # whose windows then reach the padding at a cut are wrong, but none of those is needed.
    start, stop = start // stride * stride, height - (height - stop) // stride * stride
    written = Rows(start // stride, -(-stop // stride))
    return Part(layer, Rows(start, stop), written, 0 * start, 0 * start, False)
