"""The functions of the layers that arithmetic on values adds."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo

# np.where has no `out`, so it is called on so many elements at a time. That is a whole tile, since
# each call hands over the GIL.
WHERE_BLOCK = 1 << 20


class Elementwise:
    """Calls `function(*operands, out=outputs, **options)`, for a layer with `count` inputs.

    An operand's place is an index into the layer's inputs or, if negative, into `numbers`. So
    Python's numbers stay weakly typed, and an input that is used twice can be passed once.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        count: int,
        places: Sequence[int],
        numbers: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.function, self.count, self.options = function, count, dict(options)
        self.places, self.numbers = tuple(places), tuple(numbers)
        # The slice gives the outputs, and makes the result a tuple however few operands there are.
        self._pick = itemgetter(*places, slice(count, -len(numbers) or None))

    def __call__(self, *arrays: Any) -> None:
        *operands, outputs = self._pick(arrays + self.numbers)
        self.function(*operands, out=outputs, **self.options)


class ArithmeticCall(Elementwise):
    """The function of a layer that arithmetic added. The compiler may reorder its inputs."""

    def swapped(self, position: int) -> "ArithmeticCall":
        """The same, for a layer whose first input has changed places with that at `position`."""
        places = [{0: position, position: 0}.get(place, place) for place in self.places]
        return ArithmeticCall(self.function, self.count, places, self.numbers, self.options)


def broadcast(dtypes: Sequence[np.dtype[Any]], *infos: TensorInfo) -> list[TensorInfo]:
    shape = np.broadcast_shapes(*{info.shape for info in infos})
    return [TensorInfo(shape, dtype) for dtype in dtypes]


def astype(array: NDArray[Any], out: tuple[NDArray[Any]]) -> None:
    np.copyto(out[0], array, casting="unsafe")


def where(*operands: Any, out: tuple[NDArray[Any]]) -> None:
    (result,) = out
    if result.size <= WHERE_BLOCK:
        result[...] = np.where(*operands)
        return
    rows = WHERE_BLOCK // result[0].size
    spread = [np.broadcast_to(x, result.shape) if np.ndim(x) else x for x in operands]
    for start in range(0, len(result), rows or 1):
        part = slice(start, start + rows) if rows else start
        where(*(x[part] if np.ndim(x) else x for x in spread), out=(result[part],))
