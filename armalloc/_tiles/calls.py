"""Calls the user's function on a part of its inputs, and says where the results belong."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armalloc._tiles.geometry import Index, Reach, Span
from armalloc._tiles.seams import Array
from armalloc._tiles.storage import Storage, require_plain, storage_of
from armalloc.errors import LayerError, TraceError
from armalloc.numpy import Pool

WHOLE = slice(None)


class Call:
    """A function and its arguments. Arrays are cut; numbers and other objects go to every tile."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Sequence[Any],
        reaches: Sequence[Reach | None],
        limited: bool,
    ) -> None:
        if not callable(fn):
            raise TraceError(f"the first argument must be a function, not a {type(fn).__name__}")
        self.fn, self.arguments = fn, arguments
        self.name = str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))
        self.lock, self.limited = threading.Lock(), limited
        self.inputs = {
            place: self.storage(argument, f"input {place + 1}")
            for place, argument in enumerate(arguments)
            if isinstance(shape := getattr(argument, "shape", None), tuple) and shape
        }
        if not self.inputs:
            raise TraceError("map_tiles needs an input with a shape, a dtype and slicing")
        self.reaches = list(reaches)
        while self.reaches[-1] is None:
            self.reaches.pop()
        self.lengths = [self._length(axis) for axis in range(len(self.reaches))]

    def storage(self, array: Any, what: str) -> Storage:
        return storage_of(array, what, self.lock, self.limited)

    def _length(self, axis: int) -> int:
        advice = "Bind an array that every tile needs whole with a lambda or functools.partial"
        for each in self.inputs.values():
            if len(each.shape) <= axis:
                raise TraceError(
                    f"halo is for {len(self.reaches)} axes, but {each.what} has the shape "
                    f"{each.shape}. {advice}"
                )
        lengths = {each.shape[axis] for each in self.inputs.values()} - {1} or {1}
        if len(lengths) > 1 and self.reaches[axis]:
            shapes = " and ".join(str(each.shape) for each in self.inputs.values())
            raise TraceError(
                f"the inputs' shapes, {shapes}, differ along axis {axis}, which is cut. {advice}"
            )
        return max(lengths)

    def index_in(self, source: Storage, index: Index) -> Index:
        """An axis of length 1 is broadcast, so every tile gets it."""
        if 1 not in source.shape:
            return index
        return tuple(
            WHOLE if n == 1 else each for each, n in zip(index, source.shape, strict=False)
        )

    def read(self, index: Index, pool: Pool) -> dict[int, Array]:
        """Copies of a part of each input. The function may write to them, or demand that it can."""
        parts = {}
        for place, source in self.inputs.items():
            parts[place] = source.read(self.index_in(source, index), pool)
        return parts

    def on(self, parts: dict[int, Array], pool: Pool) -> Any:
        """The function's result. Its temporaries come from `pool`."""
        arguments = [parts.get(place, each) for place, each in enumerate(self.arguments)]
        try:
            with pool:
                return self.fn(*arguments)
        except Exception as error:
            shape = next(iter(parts.values())).shape
            if hasattr(error, "add_note"):  # from Python 3.11
                error.add_note(f"map_tiles gave {self.name} a tile of shape {shape}")
            raise

    def arrays_in(self, returned: Any) -> Sequence[Array]:
        """The arrays in what the function returned."""
        results = returned if isinstance(returned, tuple | list) else (returned,)
        for result in results:
            if type(result) is not np.ndarray:
                require_plain(result, f"the result of {self.name}")
            if not isinstance(result, np.ndarray) or not result.ndim:
                advice = "Give reduce=, such as np.add, to combine a result for each tile"
                if result is None:
                    advice = "It must return its result: what it writes to its inputs is dropped"
                raise LayerError(
                    f"{self.name} returned a {type(result).__name__}, not a NumPy array with the "
                    f"axes of its input. {advice}"
                )
        return results


@dataclass(frozen=True)
class Result:
    """One result of the whole call."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    reaches: Sequence[Reach | None]  # None for an axis that is not cut
    lengths: Sequence[int]  # of the inputs

    def at(self, axis: int, position: int) -> int:
        """Where a step of the inputs, or their end, lies in this result."""
        reach = self.reaches[axis]
        if position == self.lengths[axis]:
            return self.shape[axis]
        return reach.scaled(position) if reach else 0

    def layout(self, spans: Sequence[Span]) -> tuple[tuple[int, ...], Index, Index]:
        """The shape that a tile must give, the core within that, and its place in the whole."""
        shape, core, place = [], [], []
        for axis, span in enumerate(spans):
            first = self.at(axis, span.window_start)
            start, stop = self.at(axis, span.start), self.at(axis, span.stop)
            shape.append(self.at(axis, span.window_stop) - first)
            core.append(slice(start - first, stop - first))
            place.append(slice(start, stop))
        return (*shape, *self.shape[len(spans) :]), tuple(core), tuple(place)


def packed_like(kind: type, results: Sequence[Any]) -> Any:
    """`results` as the function returns them: alone, or in its kind of tuple or list."""
    if not issubclass(kind, tuple | list):
        return results[0]
    return getattr(kind, "_make", list if issubclass(kind, list) else tuple)(results)
