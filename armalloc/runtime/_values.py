"""What passes between a network's layers: values, views of them, and parameters."""

import math
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError
from armalloc.runtime._arithmetic import Arithmetic
from armalloc.runtime._lengths import Length, ShapeOf, as_length, evaluate, values_in

if TYPE_CHECKING:
    from armalloc.runtime._network import Network

_LONGEST_NAME = 200  # of a view; a chain of views would otherwise take quadratic memory


@dataclass(frozen=True, eq=False)
class Value(Arithmetic):
    """An input, a constant, a state or a layer's result, to be passed to later layers.

    Arithmetic, comparisons, ufuncs, `np.where`, `np.clip` and `astype` each add a layer on the
    host, and give its result, with NumPy's types and broadcasting:

        d = (a - b) / (a + b + 1e-6)
        net.add_output("y", np.where(d > 0, np.sqrt(abs(d)), 0))

    Any other function needs `net.add_layer(fn, [value], returns=True)`. A value has no contents
    until the network runs, so `bool(value)` raises; compare two values themselves with `is`.

    `value[2:8]`, `value[3]` and `value.reshape(-1)` are views of the same bytes. Where shapes
    change from run to run, `info` and `shape` are the largest, but a view that is made from
    `shape`, such as `value[value.shape[0] // 2 :]`, follows each run.

    `name` is what errors and reports call it.
    """

    name: str
    info: TensorInfo

    __iter__ = None  # or indexing would make it look like a list of values
    _offset = 0  # in bytes from the start of its root, at the largest shapes
    _varies = False  # whether its shape may change from run to run

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_owner"}

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. Where shapes change, each is the largest that it may be."""
        if not self._varies:
            return self.info.shape
        return tuple(Length(n, None, self, axis) for axis, n in enumerate(self.info.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the elements."""
        return self.info.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.info.shape)

    def __getitem__(self, rows: slice | SupportsIndex) -> "Value":
        """A view of a part of the first axis."""
        try:
            if not isinstance(rows, slice):
                index = as_length(rows)
                return _view(self, index, f"[{index}]")
            start, stop, step = (
                None if end is None else as_length(end)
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
            lengths = tuple(map(as_length, given))
        except TypeError:
            raise TraceError(f"a shape of {self.name!r} must be integers, not {given!r}") from None
        return _view(self, lengths, f".reshape({', '.join(map(str, lengths))})")

    def _belong_to(self, network: "Network") -> None:
        """The reference is weak, so that a loaded network keeps no description alive."""
        if (owner := vars(self).get("_owner")) is None or owner() is None:
            vars(self)["_owner"] = weakref.ref(network)

    def _network(self) -> "Network":
        owner = vars(self._root).get("_owner")
        network: Network | None = owner and owner()
        if network is None:
            raise TraceError(f"the network of {self.name!r} is gone; keep it while you add to it")
        return network

    def _let_vary(self) -> None:
        vars(self)["_varies"] = True

    @property
    def _root(self) -> "Value":
        """The value whose bytes this is a view of, or itself."""
        return self

    @property
    def _unreshaped(self) -> "Value":
        """The value before any reshapes at its end. It is `_root` unless a part was selected."""
        return self


Selection = int | slice | tuple[int, ...]  # an index, a slice, or a new shape


@dataclass(frozen=True, eq=False, repr=False)
class ValueView(Value):
    source: Value
    selection: Selection
    _offset: int = field(kw_only=True)
    # These sum up the chain of sources, which may be thousands of views long.
    _ends: tuple[Value, Value] = field(init=False)  # `_root` and `_unreshaped`
    _uses_lengths: bool = field(init=False)
    offset_follows_shape: bool = field(init=False)  # if it varies, its first byte may move

    def __post_init__(self) -> None:
        source, selection = self.source, self.selection
        start = selection.start or 0 if isinstance(selection, slice) else selection
        moves = isinstance(start, int) and (
            isinstance(start, Length) or start < 0 or (start > 0 and len(source.info.shape) > 1)
        )
        chain = [source] if isinstance(source, ValueView) else []
        vars(self).update(
            _ends=(source._root, source._unreshaped if isinstance(selection, tuple) else self),
            _uses_lengths=bool(self.followed) or any(view._uses_lengths for view in chain),
            offset_follows_shape=moves or any(view.offset_follows_shape for view in chain),
        )

    def __getstate__(self) -> dict[str, Any]:
        stored = ("name", "info", "source", "selection", "_offset")
        return {name: vars(self)[name] for name in stored}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    @property
    def _root(self) -> Value:
        return self._ends[0]

    @property
    def _unreshaped(self) -> Value:
        return self._ends[1]

    @property
    def _varies(self) -> bool:  # type: ignore[override]
        return self._uses_lengths or self._root._varies

    @property
    def followed(self) -> list[Value]:
        """The values whose shapes its own selection is made from."""
        selection: Any = self.selection
        if isinstance(selection, slice):
            selection = selection.start, selection.stop
        numbers = selection if isinstance(selection, tuple) else [selection]
        return [value for number in numbers for value in values_in(number)]

    def selection_for(self, shape_of: ShapeOf) -> Selection:
        """Its selection in one run."""
        selection = self.selection
        if isinstance(selection, slice):
            return slice(evaluate(selection.start, shape_of), evaluate(selection.stop, shape_of))
        if isinstance(selection, tuple):
            return tuple(evaluate(length, shape_of) for length in selection)
        return int(evaluate(selection, shape_of))


@dataclass(frozen=True, eq=False)
class Parameter:
    """Any object that each run is given under `name`, and that layers get as it is."""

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
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{suffix}"
    info, offset = select(name, source.info, selection)
    return ValueView(name, info, source, selection, _offset=source._offset + int(offset))
