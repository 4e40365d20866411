"""What TFLite Micro's kernels do with their operands.

A function here raises `LookupError`, `ValueError` or `ArithmeticError` for an operator that lacks
an operand or an option, which the interpreter could not run either.
"""

import math
from typing import NamedTuple

from armalloc.planning._formats.tflite.model import Operator, Tensor

ALIGNMENT = 16  # of every offset and every size
REFERENCE, DSP, MVE = KERNEL_SETS = "reference", "cmsis-nn-dsp", "cmsis-nn-mve"

DECODE = "TFLM_DECODE"
POOLS = frozenset(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"))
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

SAME, VALID = 0, 1


class Window(NamedTuple):
    """How a convolution or a pool slides along one axis of its input."""

    size: int
    dilation: int
    stride: int
    before: int  # the padding at either end
    after: int
    results: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1


def window_of(operator: Operator, axis: int) -> Window:
    """`axis` is 1 for the height and 2 for the width."""
    options, length = operator.options, operator.inputs[0].shape[axis]
    letter, word = ("H", "Height") if axis == 1 else ("W", "Width")
    stride, dilation = options[f"Stride{letter}"], options.get(f"Dilation{letter}Factor", 1)
    size = options[f"Filter{word}"] if operator.name in POOLS else operator.inputs[1].shape[axis]
    extent = (size - 1) * dilation + 1
    count = -(-(length if options["Padding"] == SAME else length - extent + 1) // stride)
    padding = max((count - 1) * stride + extent - length, 0)
    return Window(size, dilation, stride, padding // 2, padding - padding // 2, count)


def is_users_own(operator: Operator) -> bool:
    """Whether it is a custom operator that does not come with the interpreter."""
    known = ("Signal", "CIRCULAR_BUFFER", "TFLite_Detection_PostProcess", DECODE)
    return operator.is_custom and not operator.name.startswith(known)


def complete_reshape(operator: Operator) -> None:
    """A reshape's result may have -1 for one extent, or [0] as the old form of a scalar."""
    source, result = operator.inputs[0], operator.outputs[0]
    if result.shape == (0,) and len(operator.inputs) == 1:
        result.shape = ()
    elif result.shape.count(-1) == 1:
        rest = source.elements // -result.elements
        result.shape = tuple(rest if extent == -1 else extent for extent in result.shape)
        operator.has_open_shape = True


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
            batch, _, _, channels = inputs[0].shape
            return (
                batch * window_of(operator, 1).results * window_of(operator, 2).results * channels
            )
    return None


def _product_elements(left: Tensor, right: Tensor, options: dict[str, int]) -> int:
    rank = max(len(left.shape), len(right.shape))
    first, second = ((1,) * (rank - len(each.shape)) + each.shape for each in (left, right))
    batches = math.prod(b if a == 1 else a for a, b in zip(first[:-2], second[:-2], strict=True))
    rows = left.shape[-1 if options.get("AdjX") else -2]
    return batches * rows * right.shape[-2 if options.get("AdjY") else -1]
