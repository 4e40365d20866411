"""Makes sense of what a layer returns or raises."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from armalloc.memory._storage import address_of
from armalloc.runtime._network import Layer
from armalloc.runtime._wrappers import NUMPY_ON_DEVICE_ADVICE, WithNumbers


class Mistake(Exception):
    """What a layer did wrong. The text follows the layer's name."""


def require_ran(result: object) -> None:
    """A wrapper can hide a generator or coroutine function from `add_layer`."""
    if inspect.iscoroutine(result):
        result.close()  # or it warns that it was never awaited
    elif not inspect.isgenerator(result) and not inspect.isasyncgen(result):
        return
    raise TypeError(f"it returned {result!r}, whose body never ran; pass a plain function")


def as_outputs(result: object, outputs: list[Any]) -> list[Any] | None:
    """The arrays in `result`, if there is one that could be copied to each of the outputs."""
    items = list(result) if isinstance(result, (tuple, list)) else [result]
    if not outputs or len(items) != len(outputs) or all(map(_is_same_view, items, outputs)):
        return None
    return items if all(map(_fits, items, outputs)) else None


def _fits(item: Any, output: Any) -> bool:
    if isinstance(output, np.ndarray):
        is_array = isinstance(item, (np.ndarray, np.generic)) and not np.ma.is_masked(item)
        return is_array and item.shape == output.shape and item.dtype.kind == output.dtype.kind
    return (
        isinstance(item, sys.modules["pyopencl.array"].Array)
        and (item.shape, item.dtype, item.context) == (output.shape, output.dtype, output.context)
        and item.flags.c_contiguous
    )


def _is_same_view(item: Any, output: Any) -> bool:
    if isinstance(output, np.ndarray):
        is_array = isinstance(item, np.ndarray)
        return is_array and (address_of(item), item.strides) == (address_of(output), output.strides)
    return getattr(item, "base_data", 0) is output.base_data


def advice_for(layer: Layer, on_device: bool, error: Exception) -> str:
    """What to add to a layer's error, if it seems to be written to be called in another way."""
    is_ufunc = isinstance(layer.function, np.ufunc) or layer.is_elementwise
    if not (on_device or is_ufunc) and _needs_no_outputs(layer):
        return "; it was passed its outputs too. If it returns its result, give returns=True"
    if not (isinstance(error, TypeError) or is_ufunc) or not callable(layer.function):
        return ""
    count = len(layer.inputs) + len(layer.outputs) + len(layer.scratch)
    without_queue, with_queue = (_takes(layer.function, n) for n in (count, count + 1))
    if on_device and (is_ufunc or (without_queue and not with_queue)):
        return NUMPY_ON_DEVICE_ADVICE
    if not on_device and with_queue and not without_queue:
        return (
            f"; it was called with its inputs, outputs and scratch, {count} in all. "
            'If it takes a queue first, load it on "GpuAcc"'
        )
    return ""


def _needs_no_outputs(layer: Layer) -> bool:
    """Whether its function can be called with the inputs alone, and names no `out` after them."""
    function, count = layer.function, len(layer.inputs)
    if isinstance(function, WithNumbers):
        count += len(function.numbers)
        function = function.function
    if layer.scratch or not layer.outputs or not _takes(function, count):
        return False
    parameters = list(inspect.signature(function).parameters.values())
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return False
    return count >= len(parameters) or not parameters[count].name.startswith("out")


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):  # the second if it has no signature
        return False
    return True
