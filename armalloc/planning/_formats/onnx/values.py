"""What is known of a value before the model runs."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from armalloc.errors import TraceError

# The types that ONNX packs several to a byte; older releases lack some of the names.
_PACKED_BITS = {
    "INT2": 2,
    "UINT2": 2,
    "INT4": 4,
    "UINT4": 4,
    "FLOAT4E2M1": 4,
    "FLOAT6E2M3": 6,
    "FLOAT6E3M2": 6,
}


@dataclass(frozen=True)
class Tensor:
    """Two tensors are equal if their types and shapes are, whatever their contents."""

    element: int
    shape: tuple[int, ...]
    contents: NDArray[Any] | None = field(default=None, compare=False)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def proto(self) -> onnx.TypeProto:
        return onnx.helper.make_tensor_type_proto(self.element, self.shape)


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class Either:
    """One of several values: the data decides which, or the runtime. Made by `either`."""

    options: tuple[Tensor | TensorList, ...]


@dataclass(frozen=True)
class Unknown:
    """A value of unknown size. ``why`` names the first cause, and the remedy."""

    why: str


@dataclass(frozen=True)
class Invalid(Unknown):
    """The result of a node that seems unable to run. Unless ``certain``, some runtime may."""

    certain: bool


Value = Tensor | TensorList | Either | Unknown


def contents_of(value: Value | None) -> NDArray[Any] | None:
    return value.contents if isinstance(value, Tensor) else None


def options_of(value: Tensor | TensorList | Either) -> tuple[Tensor | TensorList, ...]:
    return value.options if isinstance(value, Either) else (value,)


def either(values: Iterable[Value]) -> Value:
    """The value that may be any of `values`, of which there is at least one."""
    distinct: dict[Hashable, Tensor | TensorList] = {}
    for value in values:
        if isinstance(value, Unknown):
            return value
        for option in options_of(value):
            contents = map(contents_of, _tensors_in(option))
            key = (option, *(None if each is None else each.tobytes() for each in contents))
            distinct[key] = option
    first, *others = distinct.values()
    return Either((first, *others)) if others else first


def mapped(value: Value, change: Callable[[Any], Value]) -> Value:
    """`change` of each thing that `value` may be."""
    return value if isinstance(value, Unknown) else either(map(change, options_of(value)))


def without_contents(value: Value) -> Value:
    if isinstance(value, Either):
        return mapped(value, without_contents)
    if isinstance(value, TensorList):
        return TensorList(tuple(Tensor(item.element, item.shape) for item in value.items))
    return Tensor(value.element, value.shape) if isinstance(value, Tensor) else value


def _tensors_in(value: Tensor | TensorList) -> tuple[Tensor, ...]:
    return value.items if isinstance(value, TensorList) else (value,)


def extents(kind: onnx.TypeProto, dims: Mapping[str, int]) -> list[int | str] | None:
    """A tensor type's dimensions: each a number, a name that `dims` lacks, or "" if unnamed."""
    if not kind.tensor_type.elem_type or not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dims.get(dim.dim_param, dim.dim_param)
        for dim in kind.tensor_type.shape.dim
    ]


def tensor_of(kind: onnx.TypeProto, dims: Mapping[str, int]) -> Tensor | None:
    """The tensor that `kind` describes, if it leaves nothing open."""
    shape = extents(kind, dims)
    if shape is None or any(isinstance(extent, str) for extent in shape):
        return None
    return Tensor(kind.tensor_type.elem_type, tuple(map(int, shape)))


def footprint(name: str, value: Value) -> tuple[int, int]:
    """The most bytes that a value may take, and the alignment of its elements."""
    if isinstance(value, Unknown):
        raise TraceError(f"the size of {name!r} is unknown: {value.why}")
    if isinstance(value, Either):
        sizes, alignments = zip(*(footprint(name, each) for each in value.options), strict=True)
        return max(sizes), max(alignments)
    size, alignment = 0, 1
    for tensor in _tensors_in(value):
        bits = _element_bits(name, tensor.element)
        size += -(-tensor.count * bits // 8)
        alignment = max(alignment, bits // 8)
    return size, alignment


def _element_bits(name: str, element: int) -> int:
    if element == onnx.TensorProto.STRING:
        raise TraceError(
            f"the size of {name!r} is unknown: it holds strings, whose lengths depend on the data;"
            " cut the model to its numeric part with onnx.utils.extract_model"
        )
    if element not in onnx.helper.get_all_tensor_dtypes():
        raise TraceError(f"{name!r} has the unknown element type {element}; upgrade onnx")
    kind = onnx.TensorProto.DataType.Name(element)
    if kind == "BFLOAT16" or kind.startswith("FLOAT8"):  # older releases map these to float32
        return 16 if kind == "BFLOAT16" else 8
    itemsize = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element)).itemsize
    return _PACKED_BITS.get(kind, 8 * itemsize)
