"""Fit a user's function to the one way in which the runtime calls a layer."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._tiles.calls import refuses_read_only
from armalloc.errors import MemoryImportError
from armalloc.memory._foreign import require_unmasked

NUMPY_ON_DEVICE_ADVICE = (
    "; on GpuAcc a layer gets the queue first, and pyopencl Arrays. "
    'For a NumPy function, use add_layer(..., backend="CpuAcc")'
)


class WithNumbers:
    """Puts numbers back among the `count` operands of a layer or a launch, by their positions."""

    def __init__(
        self, function: Callable[..., Any], count: int, numbers: Mapping[int, Any]
    ) -> None:
        self.function, self.count, self.numbers = function, count, sorted(numbers.items())

    def __call__(self, *operands: Any) -> Any:
        arguments, first = list(operands), len(operands) - self.count  # a queue may come before
        for position, number in self.numbers:
            arguments.insert(first + position, number)
        return self.function(*arguments)


class Returning:
    """Calls a function without its `count` outputs, and copies its results to them."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self.function, self.count = function, count
        self._takes_views = True

    def __call__(self, *operands: Any) -> None:
        inputs, outputs = operands[: -self.count], operands[-self.count :]
        on_host = isinstance(outputs[0], np.ndarray)
        returned = self._on_host(inputs) if on_host else self._on_device(inputs)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != self.count:
            raise ValueError(f"it returned {len(results)} results, for {self.count} outputs")
        if on_host and self.count > 1:
            # A result may be a view of an input, which the first output may lie on.
            results[1:] = [
                np.array(x) if np.may_share_memory(x, outputs[0]) else x for x in results[1:]
            ]
        for result, output in zip(results, outputs, strict=True):
            (_copy_on_host if on_host else _copy_on_device)(result, output)

    def _on_host(self, inputs: Sequence[Any]) -> Any:
        """Many compiled functions refuse a read-only array, though they only read it."""
        if self._takes_views:
            try:
                return self.function(*inputs)
            except (ValueError, TypeError, BufferError) as error:
                if not refuses_read_only(error):
                    raise
                self._takes_views = False
        return self.function(*map(_writable, inputs))

    def _on_device(self, inputs: Sequence[Any]) -> Any:
        try:
            return self.function(*inputs)
        except (TypeError, AttributeError) as error:
            raise type(error)(f"{error}{NUMPY_ON_DEVICE_ADVICE}") from error


def _writable(given: Any) -> Any:
    return given.copy() if isinstance(given, np.ndarray) and not given.flags.writeable else given


def _copy_on_host(result: Any, output: NDArray[Any]) -> None:
    if not isinstance(result, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"it returned a {type(result).__name__}, not a NumPy array")
    try:
        require_unmasked(result)
    except MemoryImportError as error:
        raise ValueError(f"its result cannot be copied: {error}") from None
    array = np.asarray(result)
    _require_fit(array, output)
    if array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, output.dtype):
        least, most = array.min(), array.max()
        bounds = np.iinfo(output.dtype if output.dtype.kind in "iu" else array.dtype)
        if least < bounds.min or most > bounds.max:
            raise OverflowError(
                f"it returned numbers from {least} to {most}, and its output is {output.dtype}; "
                "give outputs= a wider type"
            )
    np.copyto(output, array, casting="unsafe")


def _copy_on_device(result: Any, output: Any) -> None:
    if not isinstance(result, sys.modules["pyopencl.array"].Array):
        raise TypeError(f"it returned a {type(result).__name__}, not a pyopencl Array")
    _require_fit(result, output)
    if result.dtype != output.dtype or not result.flags.c_contiguous:
        raise TypeError(f"it must return a contiguous Array of {output.dtype}, as its output is")
    if result.size and result.base_data is not output.base_data:
        sys.modules["pyopencl"].enqueue_copy(
            output.queue,
            output.base_data,
            result.base_data,
            byte_count=result.nbytes,
            src_offset=result.offset,
            dst_offset=output.offset,
            wait_for=result.events,
        )


def _require_fit(result: Any, output: Any) -> None:
    integers = result.dtype.kind in "iu" and output.dtype.kind in "iu"
    converts = integers or np.can_cast(result.dtype, output.dtype, "same_kind")
    if result.shape != output.shape or not converts:
        raise ValueError(
            f"it returned {result.dtype} of shape {result.shape}, and its output is {output.dtype} "
            f"of shape {output.shape}; say what it returns, with outputs=TensorInfo(shape, dtype)"
        )
