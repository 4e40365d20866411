"""From a file's bytes to a `Model`.

The flatbuffers library checks nothing, and tables may share their parts, so that a small file can
unfold into a huge model. Every count is therefore charged to a limit before it is walked, and
parts that planning does not need are touched too, to show that the file holds them whole.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tflite
from flatbuffers import flexbuffers

from armalloc.errors import TraceError
from armalloc.planning._formats.tflite.kernels import POOLS
from armalloc.planning._formats.tflite.model import PLAN_METADATA, Model, Operator, Subgraph, Tensor

LIMITS = {
    "subgraphs": 4096,
    "tensors": 65_536,
    "operators": 65_536,
    "other tables": 131_072,
    "operands": 1_000_000,
    "bytes of names and options": 32 << 20,
}
MAX_RANK = 32

_MOST_ROOT_FIELDS = 64  # the schema has ten so far, and those that it gains must be kept too
_LONGEST_CUSTOM_CODE = 256  # it is repeated in the name of each step
_REMEDY = "copy or convert it again"
_STRIDES = "Padding", "StrideH", "StrideW"
_CONVOLUTION = *_STRIDES, "DilationHFactor", "DilationWFactor", "FusedActivationFunction"
_OPTIONS = {
    "IF": ("IfOptions", "ThenSubgraphIndex", "ElseSubgraphIndex"),
    "WHILE": ("WhileOptions", "CondSubgraphIndex", "BodySubgraphIndex"),
    "CALL_ONCE": ("CallOnceOptions", "InitSubgraphIndex"),
    "VAR_HANDLE": ("VarHandleOptions",),
    "GATHER": ("GatherOptions", "Axis", "BatchDims"),
    "BATCH_MATMUL": ("BatchMatMulOptions", "AdjX", "AdjY"),
    "CONCATENATION": ("ConcatenationOptions", "Axis"),
    "CONV_2D": ("Conv2DOptions", *_CONVOLUTION, "QuantizedBiasType"),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", *_CONVOLUTION, "DepthMultiplier"),
    "TRANSPOSE_CONV": ("TransposeConvOptions", *_STRIDES),
} | dict.fromkeys(POOLS, ("Pool2DOptions", *_STRIDES, "FilterHeight", "FilterWidth"))
_CUSTOM_OPTIONS = {
    "SignalDelay": ("delay_length",),
    "SignalFilterBank": ("num_channels",),
    "SignalFilterBankSpectralSubtraction": ("num_channels",),
    "SignalFramer": ("frame_size", "frame_step"),
    "SignalIrfft": ("fft_length",),
    "SignalRfft": ("fft_length",),
    "SignalStacker": ("num_channels", "stacker_left_context", "stacker_right_context"),
    "TFLite_Detection_PostProcess": ("max_detections", "num_classes"),
}
_EXTERNAL_BUFFER = 10  # a field of Tensor that is newer than the library's schema


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


_BUILTINS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)


def parse(data: bytes) -> Model:
    if data[4:8] != b"TFL3":
        raise TraceError("it is not a TensorFlow Lite model: it lacks the mark TFL3")
    try:
        return _Reader(data).model()
    except TraceError:
        raise
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError):
        raise _damaged("a part of it lies outside the file, or makes no sense") from None


def field_place(wrapper: Any, number: int) -> int | None:
    """Where a table's field lies in the file, if it is there. The schema numbers them from 0."""
    offset = wrapper._tab.Offset(4 + 2 * number)
    return wrapper._tab.Pos + offset if offset else None


def root_offsets(root: Any) -> dict[int, int]:
    """Where each field of the root table points. All but the first, the version, are offsets."""
    places = {number: field_place(root, number) for number in range(1, _MOST_ROOT_FIELDS)}
    return {number: root._tab.Indirect(place) for number, place in places.items() if place}


def _damaged(fault: str) -> TraceError:
    return TraceError(f"the model is truncated or damaged: {fault}; {_REMEDY}")


class _StrictBytes(bytes):
    """The library reads a string as a slice, which plain bytes would cut short in silence."""

    def __getitem__(self, span: Any) -> Any:
        if span.stop >= len(self):  # a null byte follows the string
            raise IndexError(span)
        return super().__getitem__(span)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._counts: Counter[str] = Counter()
        self._has_appended_weights = False
        self._unreadable: str | None = None
        self._root = self._whole(tflite.Model.GetRootAs(_StrictBytes(data)))
        self._buffers = [self._buffer(each) for each in self._tables(self._root, "Buffers")]
        self._codes = [self._code(each) for each in self._tables(self._root, "OperatorCodes")]

    def model(self) -> Model:
        root = self._root
        if root.Version() != 3:
            raise TraceError(f"its schema has version {root.Version()}, not 3; convert it again")
        subgraphs = [self._subgraph(each) for each in self._tables(root, "Subgraphs", "subgraphs")]
        if not subgraphs:
            raise _damaged("it has no subgraph")
        metadata, plan_lengths = [], []
        for entry in self._tables(root, "Metadata"):
            content = self._pick(self._buffers, entry.Buffer(), "buffer")
            metadata.append(self._text(entry.Name()))
            if metadata[-1] == PLAN_METADATA:
                plan_lengths.append(int.from_bytes(content[8:12], "little"))
        for place in root_offsets(root).values():
            self._require_within(place + 4)
        self._text(root.Description())
        root.MetadataBufferAsNumpy()
        for signature in self._tables(root, "SignatureDefs"):
            self._text(signature.SignatureKey())
            for port in (*self._tables(signature, "Inputs"), *self._tables(signature, "Outputs")):
                self._text(port.Name())
        appended, unreadable = self._has_appended_weights, self._unreadable
        return Model(self._data, subgraphs, metadata, plan_lengths, appended, unreadable)

    def _buffer(self, buffer: Any) -> memoryview:
        """Its data: within the flatbuffer or, by an offset above 1, after it."""
        if (start := buffer.Offset()) > 1:
            self._require_within(start + buffer.Size())
            self._has_appended_weights = True
            return memoryview(self._data)[start : start + buffer.Size()]
        content = buffer.DataAsNumpy()
        return memoryview(b"" if isinstance(content, int) else content)

    def _code(self, code: Any) -> tuple[str, bool]:
        # The library's BuiltinCode reads the old, one-byte field alone unless the new one is large.
        place = field_place(code, 3)
        new = struct.unpack_from("<i", self._data, place)[0] if place else 0
        name = _BUILTINS.get(max(new, code.DeprecatedBuiltinCode()), "")
        custom = self._text(code.CustomCode())[:_LONGEST_CUSTOM_CODE].decode(errors="replace")
        return (custom, True) if name == "CUSTOM" else (name, False)

    def _subgraph(self, subgraph: Any) -> Subgraph:
        self._text(subgraph.Name())
        first = self._counts["tensors"]
        tables = self._tables(subgraph, "Tensors", "tensors")
        tensors = [self._tensor(each, index) for index, each in enumerate(tables, first)]
        return Subgraph(
            tensors,
            self._operands(subgraph, "Inputs", tensors),
            self._operands(subgraph, "Outputs", tensors),
            [
                self._operator(op, tensors)
                for op in self._tables(subgraph, "Operators", "operators")
            ],
        )

    def _tensor(self, tensor: Any, index: int) -> Tensor:
        if tensor.ShapeLength() > MAX_RANK:
            raise _damaged(f"tensor {index} has more axes than the limit of {MAX_RANK}")
        tensor.ShapeSignatureAsNumpy()
        scales = 0
        if (quantization := tensor.Quantization()) is not None:
            for field in ("Min", "Max", "Scale", "ZeroPoint"):
                getattr(self._whole(quantization), f"{field}AsNumpy")()
            scales = quantization.ScaleLength() if quantization.ZeroPointLength() else 0
        name = self._text(tensor.Name()).decode(errors="replace") or f"tensor {index}"
        place = field_place(tensor, _EXTERNAL_BUFFER)
        if place and struct.unpack_from("<I", self._data, place)[0]:
            raise TraceError(
                f"the weights {name!r} are in another file, which TFLite Micro does not read;"
                " convert the model with its weights inside"
            )
        if tensor.Sparsity() is not None:
            self._unreadable = f"the sparse weights {name!r}; convert it without sparsity"
        buffer = tensor.Buffer()
        return Tensor(
            index,
            name,
            _TYPES.get(tensor.Type(), f"type {tensor.Type()}"),
            tuple(self._integers(tensor, "Shape")),
            self._pick(self._buffers or [memoryview(b"")], buffer, "buffer"),
            bool(tensor.IsVariable()),
            scales,
        )

    def _operator(self, operator: Any, tensors: list[Tensor]) -> Operator:
        name, is_custom = self._pick(self._codes, operator.OpcodeIndex(), "operator code")
        inputs = {
            position: self._pick(tensors, index, "tensor")
            for position, index in enumerate(self._indices(operator, "Inputs"))
            if index != -1
        }
        outputs = self._operands(operator, "Outputs", tensors)
        operator.IntermediatesAsNumpy()
        custom = operator.CustomOptionsAsNumpy()
        if (start := operator.LargeCustomOptionsOffset()) > 1:
            self._require_within(start + operator.LargeCustomOptionsSize())
            self._unreadable = (
                f"the options of {name!r}, which lie after the flatbuffer;"
                " convert it without buffer offsets"
            )
        if (table := operator.BuiltinOptions()) is not None:
            self._require_table(table)
        options: dict[str, int] = {}
        variable = container = b""
        if is_custom and name in _CUSTOM_OPTIONS:
            values = flexbuffers.GetRoot(self._text(bytes(custom))).AsMap
            options = {key: values[key].AsInt for key in _CUSTOM_OPTIONS[name]}
        elif not is_custom and name in _OPTIONS and table is not None:
            kind, *fields = _OPTIONS[name]
            if operator.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, kind):
                raise _damaged(f"{name} has the options of another operator")
            typed = getattr(tflite, kind)()
            typed.Init(table.Bytes, table.Pos)
            options = {field: int(getattr(typed, field)()) for field in fields}
            if name == "VAR_HANDLE":
                variable, container = self._text(typed.SharedName()), self._text(typed.Container())
        return Operator(name, is_custom, inputs, outputs, options, variable, container)

    def _tables(self, table: Any, field: str, limit: str = "other tables") -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._charge(limit, count)
        return (self._whole(getattr(table, field)(index)) for index in range(count))

    def _operands(self, table: Any, field: str, tensors: list[Tensor]) -> list[Tensor]:
        return [self._pick(tensors, index, "tensor") for index in self._indices(table, field)]

    def _indices(self, table: Any, field: str) -> list[int]:
        self._charge("operands", getattr(table, f"{field}Length")())
        return self._integers(table, field)

    @staticmethod
    def _integers(table: Any, field: str) -> list[int]:
        vector = getattr(table, f"{field}AsNumpy")()
        return [] if isinstance(vector, int) else vector.tolist()  # 0 stands for an absent one

    def _text(self, text: bytes | None) -> bytes:
        self._charge("bytes of names and options", len(text or b""))
        return text or b""

    @staticmethod
    def _pick(items: list[Any], index: int, kind: str) -> Any:
        if not 0 <= index < len(items):
            raise _damaged(f"it refers to {kind} {index}, but has {len(items)}")
        return items[index]

    def _charge(self, limit: str, count: int) -> None:
        self._require_within(count)
        self._counts[limit] += count
        if self._counts[limit] > LIMITS[limit]:
            raise TraceError(
                f"the model has more {limit} than the limit of {LIMITS[limit]:,}, or is damaged"
            )

    def _whole(self, wrapper: Any) -> Any:
        self._require_table(wrapper._tab)
        return wrapper

    def _require_table(self, table: Any) -> None:
        """A table starts with the way back to its vtable, which gives the sizes of both."""
        vtable = table.Pos - struct.unpack_from("<i", self._data, table.Pos)[0]
        if vtable < 0:
            raise IndexError(vtable)
        vtable_size, table_size = struct.unpack_from("<HH", self._data, vtable)
        self._require_within(max(vtable + vtable_size, table.Pos + table_size))

    def _require_within(self, end: int) -> None:
        if end > len(self._data):
            raise _damaged(f"it reaches to byte {end:,} of {len(self._data):,}")
