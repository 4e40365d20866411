"""Calls the user's function on a part of its inputs, and says where the results belong."""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from armalloc._tiles.datasets import Dataset, dataset_of, require_plain
from armalloc._tiles.geometry import Index, Reach, Span, halo_of
from armalloc._tiles.seams import Alter, Array, difference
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
        self._takes_views: bool | None = None
        self.inputs = {
            place: self.dataset(argument, f"input {place + 1}")
            for place, argument in enumerate(arguments)
            if isinstance(shape := getattr(argument, "shape", None), tuple | list) and shape
        }
        if not self.inputs:
            raise TraceError("map_tiles needs an input with a shape, a dtype and slicing")
        self.nbytes = sum(each.nbytes for each in self.inputs.values())
        self.halo = halo_of(reaches)
        self.reaches = list(reaches)
        while self.reaches[-1] is None:
            self.reaches.pop()
        self.lengths = [self._length(axis) for axis in range(len(self.reaches))]

    def dataset(self, array: Any, what: str) -> Dataset:
        return dataset_of(array, what, self.lock, self.limited)

    def _length(self, axis: int) -> int:
        advice = "Bind an array that every tile needs whole with a lambda or functools.partial"
        for each in self.inputs.values():
            if len(each.shape) <= axis:
                if all(len(other.shape) <= axis for other in self.inputs.values()):
                    advice = "Give it at most one entry for each axis"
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

    def index_in(self, source: Dataset, index: Index) -> Index:
        """An axis of length 1 is broadcast, so every tile gets it."""
        if 1 not in source.shape:
            return index
        return tuple(
            WHOLE if n == 1 else each for each, n in zip(index, source.shape, strict=False)
        )

    def read(self, index: Index, pool: Pool | None, views: bool = False) -> dict[int, Array]:
        """A copy of a part of each input or, with `views`, a read-only view where it can be."""
        parts = {}
        for place, source in self.inputs.items():
            where = self.index_in(source, index)
            view = source.view(where) if views else None
            parts[place] = source.read(where, pool) if view is None else view
        return parts

    def whole(self, pool: Pool | None, views: bool) -> Any:
        """The result of one plain call. With `views`, inputs are copied only if they must be."""
        if views:
            with suppress(ValueError, TypeError, BufferError):  # raised again below, if it is real
                return self.on(self.read((WHOLE,), pool, views=True), pool)
        return self.on(self.read((WHOLE,), pool), pool)

    def first(self, index: Index, pool: Pool) -> Any:
        """As `tile`, but learn whether the function can do with read-only views."""
        if self._takes_views is None:
            self._takes_views = False
            parts = self.read(index, pool)
            for part in parts.values():
                part.flags.writeable = False
            with suppress(Exception):  # raised again below, unless the flag was its cause
                returned = self.on(parts, pool)
                # Compiled code can write to an array in spite of the flag.
                fresh = self.read(index, None).values()
                self._takes_views = not any(map(difference, parts.values(), fresh))
                return returned
            del parts
        return self.on(self.read(index, pool), pool)

    def tile(self, index: Index, pool: Pool) -> Any:
        """The function's result for a part of the inputs."""
        if self._takes_views:
            try:
                return self.on(self.read(index, pool, views=True), pool)
            except (ValueError, TypeError, BufferError) as error:
                # A function may write to its input only for some data, such as NaN.
                if not refuses_read_only(error):
                    raise
                self._takes_views = False
        return self.on(self.read(index, pool), pool)

    def on(self, parts: dict[int, Array], pool: Pool | None, alter: Alter = None) -> Any:
        """The function's result, once `alter` has changed `parts`. Temporaries come from `pool`."""
        if alter:
            for part in parts.values():
                alter(part)
        arguments = [parts.get(place, each) for place, each in enumerate(self.arguments)]
        try:
            with pool or nullcontext():
                return self.fn(*arguments)
        except Exception as error:
            shape = next(iter(parts.values())).shape
            if hasattr(error, "add_note"):  # from Python 3.11
                error.add_note(f"map_tiles gave {self.name} a tile of shape {shape}")
            raise

    def arrays_in(self, returned: Any, count: int | None = None) -> Sequence[Array]:
        """The arrays in what the function returned, which must be `count` if that is known."""
        results = returned if isinstance(returned, tuple | list) else (returned,)
        for result in results:
            if type(result) is not np.ndarray:
                require_plain(result, f"the result of {self.name}")
            if not isinstance(result, np.ndarray) or not result.ndim:
                advice = "Give reduce=, such as np.add, to combine a result for each tile"
                if result is None:
                    advice = "It must return its result: what it writes to its inputs is dropped"
                elif isinstance(result, dict) or any(isinstance(r, np.ndarray) for r in results):
                    advice = "Return only such arrays, alone or in a tuple"
                raise LayerError(
                    f"{self.name} returned a {type(result).__name__}, not a NumPy array with the "
                    f"axes of its input. {advice}"
                )
        if count not in (None, len(results)):
            raise LayerError(f"{self.name} returned {count} arrays, and then {len(results)}")
        return results

    def wrong_shape(self, window: Sequence[int], result: Array) -> str:
        given = (*window, *next(iter(self.inputs.values())).shape[len(window) :])
        advice = "Give reduce= to combine a result for each tile"
        if result.shape[1:] == given:
            advice = "Stack along the last axis, or return a tuple"
        elif result.ndim == len(given) and np.allclose(result.shape, given, rtol=0.25):
            advice = 'If it trims or extends the edges, make it keep them, as mode="same" does'
        return (
            f"{self.name} returned the shape {result.shape} for a tile of shape {given}. An axis "
            "that is cut must keep its place, and keep its length or change it by a whole factor, "
            f"which multiple= can name. {advice}"
        )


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


def refuses_read_only(error: Exception) -> bool:
    """Whether a function seems to have raised `error` because an input is read-only."""
    return bool(re.search("read.?only|writ[ea]", str(error), re.IGNORECASE))


def packed_like(kind: type, results: Sequence[Any]) -> Any:
    """`results` as the function returns them: alone, or in its kind of tuple or list."""
    if not issubclass(kind, tuple | list):
        return results[0]
    return getattr(kind, "_make", list if issubclass(kind, list) else tuple)(results)
