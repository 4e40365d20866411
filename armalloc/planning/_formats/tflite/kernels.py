"""What TFLite Micro's reference kernels do with memory.

A function here raises `LookupError`, `ValueError` or `ArithmeticError` for an operator that lacks
an operand or an option, which the interpreter could not run either.
"""

import math

from armalloc.planning._formats.tflite.model import Operator, Tensor

# Each element of the output is written after the same element of the input has been read.
IN_PLACE = frozenset(
    """
    ABS ADD CAST CEIL COS DIV ELU EXP FLOOR FLOOR_DIV FLOOR_MOD HARD_SWISH LEAKY_RELU LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG PRELU QUANTIZE RELU RELU6
    ROUND RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
    """.split()  # noqa: SIM905
)
VIEWS = frozenset(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"))
# The first input is a resource's handle, whose type may also be a plain INT32.
ON_RESOURCES = frozenset(("ASSIGN_VARIABLE", "READ_VARIABLE"))
# The options that name the subgraphs that an operator runs, in the interpreter's order.
BODIES = {
    "CALL_ONCE": ("InitSubgraphIndex",),
    "IF": ("ThenSubgraphIndex", "ElseSubgraphIndex"),
    "WHILE": ("CondSubgraphIndex", "BodySubgraphIndex"),
}
OTHER_CALLERS = frozenset(
    """
    CALL REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_REDUCE STABLEHLO_REDUCE_WINDOW
    STABLEHLO_SCATTER STABLEHLO_SORT STABLEHLO_WHILE
    """.split()  # noqa: SIM905
)

_INT = 4
_POINTER = 8  # of a 64-bit host, which is the most that a device needs
_ACCUMULATOR = {"INT8": 4, "INT16": 8}


def is_users_own(operator: Operator) -> bool:
    """Whether it is a custom operator that does not come with the interpreter."""
    known = ("Signal", "CIRCULAR_BUFFER", "TFLite_Detection_PostProcess", "TFLM_DECODE")
    return operator.is_custom and not operator.name.startswith(known)


def scratch_sizes(operator: Operator) -> list[int]:
    """The bytes of each buffer that the kernel asks for."""
    inputs, outputs = operator.inputs, operator.outputs
    match operator.name, operator.is_custom:
        case "ADD_N", False:
            return [_POINTER * len(inputs)]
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


def complete_reshape(operator: Operator) -> None:
    """A reshape's result may have -1 for one extent, or [0] as the old form of a scalar."""
    source, result = operator.inputs[0], operator.outputs[0]
    if result.shape == (0,) and len(operator.inputs) == 1:
        result.shape = ()
    elif result.shape.count(-1) == 1:
        stretch = source.elements // -result.elements
        result.shape = tuple(stretch if extent == -1 else extent for extent in result.shape)


def computed_elements(operator: Operator) -> int | None:
    """How many elements the kernel writes, if it works that out and ignores the declared shape."""
    inputs, options = operator.inputs, operator.options
    match operator.name:
        case "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH" | "RESHAPE":
            return inputs[0].elements
        case "EMBEDDING_LOOKUP":
            return inputs[0].shape[0] * math.prod(inputs[1].shape[1:])
        case "GATHER":
            table, indices = inputs[0].shape, inputs[1].shape
            axis = range(len(table))[options.get("Axis", 0)]
            picked = indices[options.get("BatchDims", 0) :]
            return math.prod(table[:axis] + picked + table[axis + 1 :])
        case "GATHER_ND":
            *picked_nd, depth = inputs[1].shape
            return math.prod(picked_nd) * math.prod(inputs[0].shape[depth:])
        case "BATCH_MATMUL":
            return _product_elements(inputs[0], inputs[1], options)
        case "L2_POOL_2D":
            batch, height, width, channels = inputs[0].shape
            if options["Padding"]:  # VALID
                height -= options["FilterHeight"] - 1
                width -= options["FilterWidth"] - 1
            rows, columns = -(-height // options["StrideH"]), -(-width // options["StrideW"])
            return batch * rows * columns * channels
    return None


def _product_elements(left: Tensor, right: Tensor, options: dict[str, int]) -> int:
    rank = max(len(left.shape), len(right.shape))
    first, second = ((1,) * (rank - len(each.shape)) + each.shape for each in (left, right))
    batches = math.prod(b if a == 1 else a for a, b in zip(first[:-2], second[:-2], strict=True))
    rows = left.shape[-1 if options.get("AdjX") else -2]
    return batches * rows * right.shape[-2 if options.get("AdjY") else -1]
