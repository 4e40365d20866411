"""The scratch buffers that each set of TFLite Micro's kernels asks for.

CMSIS-NN is taken as TFLite Micro builds it by default: with GCC, and optimised for speed. A
function here raises `LookupError`, `ValueError` or `ArithmeticError` for an operator that lacks an
operand or an option, which the interpreter could not run either.
"""

from armalloc._checks import round_up
from armalloc.planning._formats.tflite.kernels import MVE, REFERENCE, window_of
from armalloc.planning._formats.tflite.model import Operator

_INT = 4
_ACCUMULATOR = {"INT8": 4, "INT16": 8}
_MVE_CHANNEL_BLOCK = 124  # the channels that a depthwise convolution takes at once
_REVERSED_ABOVE = 16  # input channels, above which a transposed convolution runs as a plain one
ASSERTED_REQUESTS = 4


def scratch_sizes(operator: Operator, kernels: str) -> list[int]:
    """The bytes of each buffer that the kernel asks for, in the order in which it asks."""
    if kernels != REFERENCE and not operator.is_custom:
        sizes = _cmsis_nn(operator, kernels == MVE)
        if sizes is not None:
            return sizes
    return _reference(operator)


def is_pointwise_dense(operator: Operator) -> bool:
    """Whether CMSIS-NN runs this fully connected layer as a 1x1 convolution."""
    return len(operator.outputs[0].shape) > 2 and operator.inputs[1].shape[-1] % 4 == 0


def asserts_earlier_requests(operator: Operator, kernels: str) -> bool:
    """Whether the kernel aborts unless `ASSERTED_REQUESTS` buffers were asked for before its own.

    cmsis_nn/fully_connected.cc checks that its buffer's index is at least 4, in any build without
    NDEBUG. Strips cannot lower that index, since the first strip makes every earlier request.
    """
    return (
        kernels != REFERENCE
        and (operator.name, operator.is_custom) == ("FULLY_CONNECTED", False)
        and is_pointwise_dense(operator)
        and bool(scratch_sizes(operator, kernels))
    )


def _reference(operator: Operator) -> list[int]:
    inputs, outputs = operator.inputs, operator.outputs
    match operator.name, operator.is_custom:
        case "ADD_N", False:
            return [8 * len(inputs)]  # pointers; these kernels also run on 64-bit hosts
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED", False:
            return [inputs[1].elements] if inputs[1].type == "INT4" else []
        case "MEAN" | "SUM" | "REDUCE_ALL" | "REDUCE_MAX" | "REDUCE_MIN", False:
            sums = operator.name in ("MEAN", "SUM") and inputs[0].type in _ACCUMULATOR
            counts = [outputs[0].elements] * sums + [len(inputs[0].shape), inputs[1].elements]
            return [_INT * count for count in counts]
        case "MIRROR_PAD", False:
            return [_INT * len(inputs[0].shape)] * 2
        case "SVDF", False:
            filtered = _INT * inputs[0].shape[0] * inputs[1].shape[0]
            return [filtered] + [_INT * outputs[0].elements] * (inputs[0].type == "INT8")
        case "TRANSPOSE_CONV", False if inputs[2].type in _ACCUMULATOR:
            width = _ACCUMULATOR[inputs[2].type]
            widens_bias = 3 in inputs and inputs[2].type == inputs[3].type == "INT16"
            return [width * outputs[0].elements] + (
                [width * inputs[3].elements] if widens_bias else []
            )
        case "UNIDIRECTIONAL_SEQUENCE_LSTM", False:
            return [inputs[19].nbytes] * 4  # of the cell state
        case "SignalRfft", True:
            return [operator.options["fft_length"] * inputs[0].item_bytes]
        case "TFLite_Detection_PostProcess", True:
            boxes, scores = inputs[0].shape[1], inputs[1].shape[1] * inputs[1].shape[2]
            found, classes = operator.options["max_detections"], operator.options["num_classes"]
            per_box = 4, 1, 1, 1, found, found, found, max(classes, found), min(boxes, found)
            return [boxes, _INT * scores, *(_INT * boxes * count for count in per_box)]
    return []


def _cmsis_nn(operator: Operator, mve: bool) -> list[int] | None:
    """None where it asks for what the reference kernel does."""
    inputs, outputs = operator.inputs, operator.outputs
    size = 0
    match operator.name:
        case "ADD_N":
            size = _INT * len(inputs)
        case "CONV_2D" if inputs[0].type == "INT8":
            size = _convolution(operator, inputs[1].shape[3], mve)
        case "CONV_2D" if inputs[0].type == "INT16":
            size = 8 * round_up(_patch(operator, 0), 8) if mve else 4 * _patch(operator, 0)
        case "DEPTHWISE_CONV_2D" if inputs[0].type == "INT8":
            size = _depthwise(operator, mve)
        case "DEPTHWISE_CONV_2D":
            pass
        case "FULLY_CONNECTED" if inputs[0].type == inputs[1].type == "INT8":
            depth = outputs[0].shape[-1]
            if is_pointwise_dense(operator):
                size = 2 * _INT * depth * (inputs[1].scales <= 1)
            elif mve and not all(each.has_data for at, each in inputs.items() if at):
                size = _INT * depth  # the sums of weights, which it would otherwise keep
        case "FULLY_CONNECTED":
            pass
        case "AVERAGE_POOL_2D" if inputs[0].type in _ACCUMULATOR and not mve:
            size = _INT * inputs[0].shape[3]
        case "BATCH_MATMUL" if inputs[0].type == "INT8" and mve:
            size = _INT * (outputs[0].shape[-1] if 2 <= len(outputs[0].shape) <= 4 else 1)
        case "TRANSPOSE_CONV" if inputs[2].type == "INT8":
            return _transposed_convolution(operator, mve)
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if inputs[19].type == "INT16":
            return [inputs[19].nbytes] * 3
        case _:
            return None
    return [size] if size > 0 else []


def _patch(operator: Operator, source: int) -> int:
    """The input elements under the filter."""
    _, height, width, _ = operator.inputs[1].shape
    return height * width * operator.inputs[source].shape[3]


def _columns(patch: int, mve: bool) -> int:
    """The im2col buffer of an int8 convolution."""
    return 4 * round_up(patch, 16 if mve else 4)


def _convolution(operator: Operator, filter_depth: int, mve: bool) -> int:
    _, height, width, depth = operator.inputs[0].shape
    down, across = window_of(operator, 1), window_of(operator, 2)
    is_dense = depth == filter_depth and across.dilation == 1
    if is_dense and down.size == across.size == down.dilation == 1:
        return 0
    if mve and is_dense and height == down.size == 1 and across.stride * depth % 4 == 0:
        # The 1xN kernel copies only the two padded ends of the row.
        count, stride, left = operator.outputs[0].shape[2], across.stride, across.before
        total = (count - 1) * stride + across.size - width
        odd = total % 2 * (1 if total >= 0 else -1)  # as C's remainder
        at_left = -(-left // stride)
        at_right = max(1, -(-(left + odd) // stride)) if left + odd else 0
        if at_left + at_right <= count:
            return depth * max(across.size + left, across.size - 1 + (at_right if odd else left))
    return _columns(_patch(operator, 0), mve)


def _depthwise(operator: Operator, mve: bool) -> int:
    (batch, _, _, depth), weights = operator.inputs[0].shape, operator.inputs[1]
    down, across = window_of(operator, 1), window_of(operator, 2)
    is_int8 = weights.type == "INT8"
    if mve and is_int8 and depth == 1 and weights.shape[3] > 1:
        return _convolution(operator, 1, mve) + weights.elements  # it transposes the filter
    if (depth, batch, down.dilation, across.dilation) != (weights.shape[3], 1, 1, 1):
        return 0
    if mve:
        return 4 * _MVE_CHANNEL_BLOCK * down.size * across.size
    return 0 if is_int8 and down.size == across.size == 3 else 2 * weights.elements


def _transposed_convolution(operator: Operator, mve: bool) -> list[int]:
    (_, _, width, depth), weights = operator.inputs[2].shape, operator.inputs[1]
    down, across = operator.options["StrideH"], operator.options["StrideW"]
    if max(down, across) <= 2 and depth > _REVERSED_ABOVE:
        return [_columns(_patch(operator, 2), mve), weights.elements]
    channels, filter_height, filter_width, _ = weights.shape
    row = ((width - 1) * across + max(filter_width, down)) * channels
    return [_INT * row * max(filter_height, down), 0]
