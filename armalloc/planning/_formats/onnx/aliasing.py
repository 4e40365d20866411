"""Which operators may give a view of their input, and which may write over one."""

from collections.abc import Mapping

import onnx

from armalloc.planning._formats.onnx.protos import operator
from armalloc.planning._formats.onnx.values import Tensor, Value


def _names(standard: str, microsoft: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"com.microsoft.{name}" for name in microsoft.split())])


VIEWS = _names("Flatten Identity Reshape Squeeze Unsqueeze")

# Each element of the result needs only the same element of each input, after broadcasting.
# No Gelu is here: its kernel may build the gate in the result, and then read the input again.
ELEMENTWISE = _names(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Greater
    GreaterOrEqual HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul
    Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""",
    "QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid",
)

# These take their statistics before they write, and then work element by element.
NORMALIZING = _names("BatchNormalization LogSoftmax Softmax", "QLinearSoftmax")

# Kernels fold these two inputs at a time, so the result is written before a third is read.
_VARIADIC = _names("Max Mean Min Sum")
# Before this operator set they start by copying the first input to the result.
_FOLDS_PAIRS_SINCE = 8


def overwritable(
    node: onnx.NodeProto, values: Mapping[str, Value], opsets: Mapping[str, int]
) -> list[str]:
    """The inputs that the node's one result may lie on, if their bytes are as many."""
    kind = operator(node)
    result = values.get(node.output[0]) if node.output else None
    if not isinstance(result, Tensor):
        return []
    if kind == "LogSoftmax" and result.element == onnx.TensorProto.DOUBLE:
        return []  # this kernel writes the exponentials to the result, then reads the input again
    if kind in NORMALIZING:
        names = node.input[:1]
    elif kind in _VARIADIC:
        names = node.input[: 2 if opsets.get("", 0) >= _FOLDS_PAIRS_SINCE else 1]
    elif kind in ELEMENTWISE:
        names = node.input[:]
    else:
        return []
    # Equal bytes are not enough: four floats broadcast to sixteen booleans are read four times.
    return [
        name
        for name in dict.fromkeys(names)
        if name not in node.input[len(names) :]
        and isinstance(source := values.get(name), Tensor)
        and source.count == result.count
    ]
