"""What TFLite Micro keeps in its arena beside the head, on a 32-bit device.

`AllocateTensors` is followed here step by step. It fills the *tail* of the arena, downwards, with
its tables and each kernel's data, and until the plan is made it uses the head for temporaries.
The sizes are those of its structures in the version below, built with GCC for a Cortex-M.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from armalloc._checks import round_up
from armalloc.planning._formats.tflite.kernels import ALIGNMENT, DECODE, MVE, REFERENCE
from armalloc.planning._formats.tflite.model import COMPRESSION_METADATA, Model, Operator, Tensor
from armalloc.planning._formats.tflite.scratch import is_pointwise_dense, scratch_sizes

VERSION = "90b983c"

_WORD = 4
_ALLOCATORS = 124  # the arena's, the model's, the options' and the greedy planner
_SUBGRAPH = 8  # SubgraphAllocations
_NODE = 32  # NodeAndRegistration
_TENSOR = 32  # TfLiteTensor, which only inputs and outputs keep
_QUANTIZATION = 12  # TfLiteAffineQuantization
EVAL_TENSOR = 12  # TfLiteEvalTensor, which every tensor has
_RESOURCES, _RESOURCE = 12, 20  # MicroResourceVariables, and each of its entries
_CIRCULAR_BUFFER = 24
_DECODER, _PRUNED = 40, 2  # the largest DecodeState, and the mark of one that copies zero points

# Only while the model loads:
_REQUEST, _SPARE_REQUESTS = 12, 12  # ScratchBufferRequest, and how many more it has room for
LIFETIME = 24  # AllocationInfo, for each tensor and scratch buffer
PLANNED_BUFFER = 40  # the greedy planner's records of one buffer

# For each operator that has a kernel: the bytes of its parsed options, and of the kernel's data.
_STRUCTURES = {
    name: sizes
    for sizes, names in {
        (0, 0): """ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CEIL COS
            DYNAMIC_UPDATE_SLICE EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER_ND LOG
            LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM MINIMUM NEG READ_VARIABLE REVERSE_V2 ROUND
            SIN SLICE SQRT SQUARE TRANSPOSE ZEROS_LIKE SignalFftAutoScale
            SignalFilterBankSquareRoot TFLM_DECODE""",
        (0, 16): """EMBEDDING_LOOKUP LOGISTIC RELU6 SELECT_V2 SPACE_TO_BATCH_ND TANH CIRCULAR_BUFFER
            SignalEnergy SignalFilterBankLog SignalPCAN SignalWindow""",
        (0, 32): """ABS DEQUANTIZE EQUAL GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL
            LOG_SOFTMAX NOT_EQUAL PRELU QUANTIZE RELU RSQRT SignalDelay SignalFramer SignalIrfft
            SignalOverlapAdd SignalRfft""",
        (0, 48): "ADD_N SignalFilterBank SignalFilterBankSpectralSubtraction SignalStacker",
        (0, 64): "PAD PADV2",
        (0, 112): "SQUARED_DIFFERENCE TFLite_Detection_PostProcess",
        (0, 256): "ELU",
        (4, 0): """ARG_MAX ARG_MIN CAST DEPTH_TO_SPACE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SHAPE
            SPACE_TO_DEPTH SPLIT SPLIT_V""",
        (4, 16): "BATCH_MATMUL CALL_ONCE L2_NORMALIZATION",
        (4, 32): "DIV LEAKY_RELU MIRROR_PAD",
        (4, 48): "CUMSUM MEAN MUL REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM",
        (4, 64): "ADD SOFTMAX SUB",
        (8, 0): "GATHER PACK UNPACK",
        (8, 16): "IF VAR_HANDLE WHILE",
        (8, 32): "CONCATENATION",
        (8, 48): "FULLY_CONNECTED SVDF",
        (16, 80): "TRANSPOSE_CONV",
        (16, 688): "UNIDIRECTIONAL_SEQUENCE_LSTM",
        (24, 96): "STRIDED_SLICE",
        (28, 64): "CONV_2D DEPTHWISE_CONV_2D",
        (36, 0): "RESHAPE SQUEEZE",
        (40, 0): "L2_POOL_2D",
        (40, 32): "AVERAGE_POOL_2D MAX_POOL_2D",
    }.items()
    for name in names.split()
}
_CMSIS_NN_DATA = {
    "AVERAGE_POOL_2D": 48,
    "BATCH_MATMUL": 48,
    "FULLY_CONNECTED": 80,
    "MAX_POOL_2D": 48,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 912,
}
_CONVOLUTIONS = frozenset(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"))
# The types of input and weights that convolutions and fully connected layers take. Converters also
# write others: float with int8 weights ("dynamic range"), and uint8.
_LAYER_TYPES = {("FLOAT32", "FLOAT32"), ("INT8", "INT8"), ("INT8", "INT4"), ("INT16", "INT8")}
_COPY_THEIR_SHAPE = frozenset(
    """
    BATCH_MATMUL DEPTH_TO_SPACE EMBEDDING_LOOKUP GATHER GATHER_ND L2_POOL_2D SPACE_TO_DEPTH
    """.split()  # noqa: SIM905
)


class Overhead(NamedTuple):
    tail: int  # once the model has loaded
    loading: int  # the most that the whole arena holds before that

    def arena(self, head: int) -> int:
        return round_up(max(head + self.tail, self.loading), ALIGNMENT)


def unknown_parts(model: Model) -> list[str]:
    """What the model uses whose memory cannot be known here."""
    operators = (each for subgraph in model.subgraphs for each in subgraph.operators)
    names = set(filter(None, map(_missing_kernel, operators)))
    return sorted(names) + ["compressed weights"] * (COMPRESSION_METADATA in model.metadata)


def overhead_of(model: Model, kernels: str, orders: Mapping[int, Sequence[int]]) -> Overhead:
    """`orders` has the positions of the operators, as they will run, for any of the subgraphs."""
    tensors = [each for subgraph in model.subgraphs for each in subgraph.tensors]
    operators = [
        subgraph.operators[position]
        for number, subgraph in enumerate(model.subgraphs)
        for position in orders.get(number, range(len(subgraph.operators)))
    ]
    known = list(filter(_has_kernel, operators))
    handles = {t: each for each in known if each.name == "VAR_HANDLE" for t in each.outputs}
    names = {tensor: (each.container, each.variable) for tensor, each in handles.items()}
    unassigned = set(names.values())

    tail = _ALLOCATORS + _SUBGRAPH * len(model.subgraphs) + EVAL_TENSOR * len(tensors)
    tail += _NODE * len(operators) + sum(_STRUCTURES[each.name][0] for each in known)
    if unassigned:  # their table may come from this arena too
        tail += _aligned([_RESOURCES, _RESOURCE * len(unassigned)])
    tail = round_up(tail, ALIGNMENT) + sum(_data_bytes(each, kernels) for each in known)

    loading = requests = 0
    for operator in known:
        tail += _aligned(_buffers(operator, kernels))
        if operator.name == "ASSIGN_VARIABLE" and names.get(operator.inputs[0]) in unassigned:
            unassigned.remove(names[operator.inputs[0]])
            tail += _aligned([operator.inputs[1].nbytes])
        requests += len(scratch_sizes(operator, kernels))
        temporaries = _REQUEST * (requests + _SPARE_REQUESTS) + _temporary_bytes(operator)
        loading = max(loading, tail + temporaries)

    tail += _aligned([_WORD * requests, *(each.nbytes for each in tensors if each.is_variable)])
    planned = requests + sum(
        not (each.has_data or each.is_variable or each in handles) and each.nbytes > 0
        for each in tensors
    )
    tables = _REQUEST * (requests + _SPARE_REQUESTS) + _WORD * len(model.subgraphs)
    tables += LIFETIME * (len(tensors) + requests)
    loading = max(loading, tail + _aligned([tables, PLANNED_BUFFER * planned]))

    for ends in (model.subgraphs[0].inputs, model.subgraphs[0].outputs):
        tail = round_up(tail + _WORD * len(ends), ALIGNMENT) + sum(map(_tensor_bytes, ends))
    return Overhead(tail, loading)


def operator_bytes(operator: Operator, kernels: str) -> int:
    """What one more such operator adds to the tail, without its tensors."""
    own = _STRUCTURES[operator.name][0] + _data_bytes(operator, kernels)
    handles = _WORD * len(scratch_sizes(operator, kernels))
    return _NODE + own + _aligned(_buffers(operator, kernels)) + handles


def _missing_kernel(operator: Operator) -> str | None:
    if not _has_kernel(operator):
        return operator.name or "a newer operator"
    name, types = operator.name, {at: each.type for at, each in operator.inputs.items()}
    if name in _CONVOLUTIONS or name == "FULLY_CONNECTED":
        source, weights = types.get(2 if name == "TRANSPOSE_CONV" else 0), types.get(1)
        if (source, weights) not in _LAYER_TYPES:
            return f"{name} of {source} with {weights} weights"
    if name == "DEQUANTIZE" and types.get(0) == "FLOAT16":
        return "DEQUANTIZE of FLOAT16"
    return None


def _has_kernel(operator: Operator) -> bool:
    """Builtins' names are all capitals, and so are just two of the interpreter's custom ones."""
    is_builtin = operator.name.isupper() and operator.name not in ("CIRCULAR_BUFFER", DECODE)
    return operator.name in _STRUCTURES and operator.is_custom != is_builtin


def _aligned(sizes: Iterable[int]) -> int:
    return sum(round_up(size, ALIGNMENT) for size in sizes)


def _data_bytes(operator: Operator, kernels: str) -> int:
    size = _STRUCTURES[operator.name][1]
    return size if kernels == REFERENCE else _CMSIS_NN_DATA.get(operator.name, size)


def _tensor_bytes(tensor: Tensor) -> int:
    """A TfLiteTensor, with a copy of its zero points."""
    return _TENSOR + (_QUANTIZATION + _WORD * (1 + tensor.scales) if tensor.scales else 0)


def _temporary_bytes(operator: Operator) -> int:
    """A kernel unpacks its operands as it prepares, some of them twice, and nothing is reused."""
    once = sum(map(_tensor_bytes, (*operator.inputs.values(), *operator.outputs)))
    if operator.name in ("FULLY_CONNECTED", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM", DECODE):
        return once
    bias = operator.inputs.get(3 if operator.name == "TRANSPOSE_CONV" else 2)
    return 2 * once - (_tensor_bytes(bias) if bias and operator.name in _CONVOLUTIONS else 0)


def _buffers(operator: Operator, kernels: str) -> Iterator[int]:
    """The bytes of each lasting buffer whose size depends on the operands or the options."""
    inputs, name = operator.inputs, operator.name
    if name in _COPY_THEIR_SHAPE or operator.has_open_shape:
        yield _WORD * (1 + len(operator.outputs[0].shape))
    match name:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV":
            if kernels == REFERENCE or name == "TRANSPOSE_CONV" or inputs[0].type != "FLOAT32":
                channels = inputs[1].shape[3 if name == "DEPTHWISE_CONV_2D" else 0]
                yield from [_WORD * channels] * 2  # multipliers and shifts
        case "FULLY_CONNECTED":
            if inputs[1].scales > 1:
                yield from [_WORD * inputs[1].scales] * 2
            if (
                kernels == MVE
                and inputs[0].type == inputs[1].type == "INT8"
                and not is_pointwise_dense(operator)
                and not scratch_sizes(operator, kernels)
            ):
                yield _WORD * operator.outputs[0].shape[-1]  # the sums of the weights
        case "SVDF" if kernels == MVE and inputs[0].type == "INT8":
            yield _WORD * inputs[1].shape[0]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if kernels != REFERENCE and inputs[19].type == "INT16":
            yield from [_WORD * inputs[0].item_bytes * inputs[1].shape[0]] * 8
        case "SOFTMAX" if inputs[0].type == "INT16":
            yield from [2 * 513] * 2  # two lookup tables
        case "BATCH_MATMUL":
            yield 28 * (inputs[0].type != "FLOAT32")  # its quantization
            for at, adjoint in enumerate(("AdjX", "AdjY")):
                if operator.options.get(adjoint, 0) != at:  # it keeps this operand transposed
                    yield from (EVAL_TENSOR, _WORD * (1 + len(inputs[at].shape)), inputs[at].nbytes)
        case "TFLM_DECODE":
            yield _WORD * len(operator.outputs)
            for at, result in enumerate(operator.outputs):
                yield _DECODER
                yield result.scales * (inputs[2 * at + 1].data[:1] == bytes([_PRUNED]))
        case _ if operator.is_custom:
            yield from _signal_buffers(operator)


def _signal_buffers(operator: Operator) -> Iterator[int]:
    options = operator.options

    def circular(capacity: int) -> int:
        return _CIRCULAR_BUFFER + 4 * capacity

    def for_each_row(axes: int, pointers: int, size: int) -> Iterator[int]:
        rows = math.prod(operator.inputs[0].shape[:-axes])
        yield from [_WORD * rows] * pointers
        yield rows * round_up(size, ALIGNMENT)

    match operator.name:
        case "SignalDelay":
            capacity = operator.inputs[0].shape[-1] + options["delay_length"]
            yield from for_each_row(1, 2, circular(capacity))
        case "SignalFramer":
            capacity = round_up(options["frame_size"], options["frame_step"])
            yield from for_each_row(1, 2, circular(capacity))
        case "SignalOverlapAdd":
            yield from for_each_row(
                2, 1, operator.inputs[0].shape[-1] * operator.inputs[0].item_bytes
            )
        case "SignalStacker":
            frames = options["stacker_left_context"] + options["stacker_right_context"] + 1
            yield circular(options["num_channels"] * frames)
        case "SignalFilterBank":
            yield 8 * (options["num_channels"] + 1)
        case "SignalFilterBankSpectralSubtraction":
            yield _WORD * options["num_channels"]
        case "SignalRfft" | "SignalIrfft":
            # KISS FFT's state, and 1.25 complex twiddle factors and temporaries for each point.
            yield 284 + 5 * options["fft_length"] * operator.inputs[0].item_bytes // 2
