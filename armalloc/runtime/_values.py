"""What passes between a network's layers: values, views of them, and parameters."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a constant, a state or a layer's result, to be passed to later layers.

    `value[2:8]`, `value[3]` and `value.reshape(-1)` are views of the same bytes. Where shapes
    change from run to run, `info` and `shape` are the largest.
    """

    name: str
    info: TensorInfo

    __iter__ = None  # or indexing would make it look like a list of values
    _offset = 0  # in bytes from the start of its root, at the largest shapes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype

    def __getitem__(self, rows: slice | SupportsIndex) -> "Value":
        """A view of a part of the first axis."""
        try:
            if not isinstance(rows, slice):
                index = operator.index(rows)
                return _view(self, index, f"[{index}]")
            start, stop, step = (
                None if end is None else operator.index(end)
                for end in (rows.start, rows.stop, rows.step)
            )
        except TypeError:
            step = 0
        if step not in (None, 1):
            raise TraceError(
                f"a view of {self.name!r} must be contiguous: index its first axis with an integer "
                f"or with start:stop, not with {rows!r}. Any other part takes a layer"
            )
        ends = ":".join("" if end is None else str(end) for end in (start, stop))
        return _view(self, slice(start, stop), f"[{ends}]")

    def reshape(self, *shape: Any) -> "Value":
        """A view with another shape. One length may be -1, and then follows a changing size."""
        given = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        try:
            lengths = tuple(map(operator.index, given))
        except TypeError:
            raise TraceError(f"a shape of {self.name!r} must be integers, not {given!r}") from None
        return _view(self, lengths, f".reshape({', '.join(map(str, lengths))})")

    @property
    def _root(self) -> "Value":
        """The value whose bytes this is a view of, or itself."""
        return self

    @property
    def _whole(self) -> "Value":
        """The value that this is a mere reshape of, or itself."""
        return self


Selection = int | slice | tuple[int, ...]  # an index, a slice, or a new shape


@dataclass(frozen=True, eq=False, repr=False)
class ValueView(Value):
    source: Value
    selection: Selection
    _offset: int = field(kw_only=True)

    @property
    def _root(self) -> Value:
        return self.source._root

    @property
    def _whole(self) -> Value:
        return self.source._whole if isinstance(self.selection, tuple) else self

    @property
    def offset_follows_shape(self) -> bool:
        """Whether a root of another shape could move its first byte."""
        if isinstance(self.source, ValueView) and self.source.offset_follows_shape:
            return True
        if isinstance(self.selection, tuple):
            return False
        start = self.selection if isinstance(self.selection, int) else self.selection.start or 0
        return start < 0 or (start > 0 and len(self.source.shape) > 1)


@dataclass(frozen=True, eq=False)
class Parameter:
    """Any object that each run is given, and that layers get as it is."""

    name: str


def select(name: str, source: TensorInfo, selection: Selection) -> tuple[TensorInfo, int]:
    """The info of the view `name`, and its offset in bytes within its source."""
    if isinstance(selection, tuple):
        size, known = math.prod(source.shape), math.prod(n for n in selection if n != -1)
        shape = [size // known if n == -1 and known else n for n in selection]
        if selection.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != size:
            raise TraceError(f"the view {name!r} does not fit the shape {source.shape}")
        return TensorInfo(shape, source.dtype), 0
    try:
        rows = range(source.shape[0])[selection]
    except IndexError:
        raise TraceError(f"the view {name!r} lies outside the shape {source.shape}") from None
    row = source.shape[1:]
    first, lengths = (rows, row) if isinstance(rows, int) else (rows.start, (len(rows), *row))
    return TensorInfo(lengths, source.dtype), first * math.prod(row) * source.dtype.itemsize


def _view(source: Value, selection: Selection, suffix: str) -> ValueView:
    name = source.name + suffix
    info, offset = select(name, source.info, selection)
    return ValueView(name, info, source, selection, _offset=source._offset + offset)
