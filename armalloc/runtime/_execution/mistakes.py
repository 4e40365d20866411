"""Finds the mistakes of layers: the cheap ones always, and the rest with `load(debug=True)`."""

import gc
import inspect
import itertools
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.runtime._execution.engine import Bytes, Engine
from armalloc.runtime._network import Layer
from armalloc.runtime._values import Value

# A byte that a layer wrote equals one marker by chance, but hardly this many different ones.
_MOST_TRIES = 6
# A layer that tosses a coin follows this many by chance once in two billion runs.
_CALLS_TO_BE_SURE = 32


class Mistake(Exception):
    """What a layer did wrong. The text follows the layer's name."""


class ResultCheck:
    """Looks at what layers return, which is otherwise ignored."""

    def __init__(self) -> None:
        self._warned: set[Value] = set()  # each layer's first output

    def __call__(self, layer: Layer, result: object, written: list[Any]) -> None:
        _require_ran(result)
        items = result if isinstance(result, (tuple, list)) else [result]
        arrays = list(filter(_is_array, items))
        is_news = arrays and layer.outputs and layer.outputs[0] not in self._warned
        if is_news and not any(_share_memory(array, own) for array in arrays for own in written):
            self._warned.add(layer.outputs[0])
            warnings.warn(
                f"layer {layer.name!r} returned an array that is not its output. What a layer "
                "returns is ignored: it must write into its output, as with out[...] = result",
                RuntimeWarning,
                stacklevel=_depth_of_caller(),
            )


def describe_failure(layer: Layer, argument_count: int, error: Exception) -> str:
    """What a layer raised, with advice if it seems to be written for the other backend."""
    text = f"layer {layer.name!r} raised {type(error).__name__}: {error}"
    if not isinstance(error, TypeError):
        return text
    count = len(layer.inputs) + len(layer.outputs) + len(layer.scratch)
    without_queue, with_queue = (_takes(layer.function, n) for n in (count, count + 1))
    if argument_count > count:
        if isinstance(layer.function, np.ufunc) or (without_queue and not with_queue):
            text += (
                "; on GpuAcc a layer gets the queue first, and pyopencl Arrays. "
                'For a NumPy function, use add_layer(..., backend="CpuAcc")'
            )
    elif with_queue and not without_queue:
        text += (
            f"; it was called with its inputs, outputs and scratch, {count} in all. "
            'If it takes a queue first, load it on "GpuAcc"'
        )
    return text


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):  # the second if it has no signature
        return False
    return True


def _depth_of_caller() -> int:
    """The `stacklevel` of whoever called `run`, as seen from this function's caller."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return 1 + sum(
        1 for _ in itertools.takewhile(lambda name: name.startswith("armalloc."), modules)
    )


def _require_ran(result: object) -> None:
    """A wrapper can hide a generator or coroutine function from `add_layer`."""
    if inspect.iscoroutine(result):
        result.close()  # or it warns that it was never awaited
    elif not inspect.isgenerator(result) and not inspect.isasyncgen(result):
        return
    raise TypeError(f"it returned {result!r}, whose body never ran; pass a plain function")


def _is_array(result: object) -> bool:
    on_device = getattr(sys.modules.get("pyopencl.array"), "Array", np.ndarray)
    return isinstance(result, (np.ndarray, np.generic, on_device))


def _share_memory(array: Any, own: Any) -> bool:
    if not own.size:
        return not array.size
    if isinstance(own, np.ndarray):
        return isinstance(array, np.ndarray) and np.may_share_memory(array, own)
    return getattr(array, "base_data", None) is own.base_data


def with_checks(layer: Layer, engine: Engine) -> Callable[..., object]:
    """The layer's function, made to raise for each mistake that memory can show."""
    first = int(engine.on_device)  # the queue comes before it
    values = [*layer.inputs, *layer.outputs, *layer.scratch]
    tensors = {at: v for at, v in enumerate(values, first) if isinstance(v, Value)}
    inputs = [at for at in tensors if at < first + len(layer.inputs)]
    outputs = range(first + len(layer.inputs), first + len(layer.inputs) + len(layer.outputs))
    written = range(outputs.start, first + len(values))  # the outputs and the scratch

    def call_once(arguments: tuple[Any, ...]) -> None:
        given, traces = list(arguments), {}
        for at in tensors:
            given[at], trace = engine.traceable(arguments[at])
            traces[at], trace = weakref.ref(trace), None
        _require_ran(layer.function(*given))
        given.clear()
        if any(trace() is not None for trace in traces.values()):
            gc.collect()
        for at, trace in traces.items():
            if trace() is not None:
                raise Mistake(
                    f"kept its argument {tensors[at].name!r}, or a view of it, whose memory "
                    "later layers reuse; keep a copy, or use add_state()"
                )

    def checked(*arguments: Any) -> None:
        before = {at: engine.read_operand(arguments[at]) for at in inputs}

        def results_after(markers: dict[int, Bytes]) -> list[NDArray[Any]]:
            """The outputs of a call whose outputs and scratch start as `markers`, or as zeros."""
            for at in written:
                element = markers.get(at, np.zeros(arguments[at].dtype.itemsize, np.uint8))
                engine.write_operand(arguments[at], np.tile(element, arguments[at].size))
            call_once(arguments)
            for at, contents in before.items():
                if not np.array_equal(engine.read_operand(arguments[at]), contents):
                    raise Mistake(
                        f"changed its input {tensors[at].name!r}; write to an output or to scratch"
                    )
            return [engine.read_operand(arguments[at]).view(arguments[at].dtype) for at in outputs]

        unwritten: dict[int, Any] = dict.fromkeys(outputs, True)  # masks of elements
        for attempt in range(_MOST_TRIES):
            # Scratch has another marker, or an output copied from it would seem unwritten.
            markers = {
                at: _marker(arguments[at].dtype.itemsize, attempt if at in outputs else _MOST_TRIES)
                for at in written
            }
            results = results_after(markers)
            for at, result in zip(outputs, results, strict=True):
                unwritten[at] &= (_element_bytes(result) == markers[at]).all(axis=1)
            if not any(mask.any() for mask in unwritten.values()):
                break
        else:
            at, mask = next((at, mask) for at, mask in unwritten.items() if mask.any())
            index = tuple(map(int, np.unravel_index(mask.argmax(), arguments[at].shape or 1)))
            raise Mistake(
                f"left {mask.sum():,} of the {mask.size:,} elements of its output "
                f"{tensors[at].name!r} unwritten, the first at {index}; it must write them all, "
                "as with out[...] = result"
            )
        # Only on suspicion, since each further call repeats the layer's side effects.
        if results and (layer.scratch or any(map(_may_come_from_marker, results))):
            culprit = _read_before_written(results_after, markers, results)
            if culprit is not None:
                raise Mistake(
                    f"gave results that depend on what its "
                    f"{'output' if culprit in outputs else 'scratch'} {tensors[culprit].name!r} "
                    "held before the call, which is arbitrary; fill it first, as with fill(0)"
                )

    return checked


def _marker(itemsize: int, attempt: int) -> Bytes:
    """An unlikely element. As a float it is a NaN, which survives a layer's `out += x`."""
    marker = np.full(itemsize, 0xFF, np.uint8)
    marker[-1] = 0x7F
    marker[0] = 0xA5 + attempt
    return marker


def _element_bytes(array: NDArray[Any]) -> Bytes:
    return array.view(np.uint8).reshape(-1, array.itemsize)


def _may_come_from_marker(result: NDArray[Any]) -> bool:
    """Whether an element is a NaN, or an integer near the marker. One byte is too few to tell."""
    if result.dtype.kind in "fc":
        return bool(np.isnan(result).any())
    return result.itemsize == 1 or bool(np.isin(_element_bytes(result)[:, -1], (0x7F, 0x80)).any())


def _read_before_written(
    results_after: Callable[[dict[int, Bytes]], list[NDArray[Any]]],
    markers: dict[int, Bytes],
    marked: list[NDArray[Any]],
) -> int | None:
    """The argument whose earlier contents decide the results, which were `marked` after `markers`.

    Random results, and those of a layer that counts its calls, differ too. So the results must
    follow the contents through many calls, in an order that has no period.
    """

    def same(first: list[NDArray[Any]], second: list[NDArray[Any]]) -> bool:
        return all(map(_same_values, first, second))

    zeroed = results_after({})
    if same(zeroed, marked):
        return None
    for call in range(2, _CALLS_TO_BE_SURE):
        given, expected = ({}, zeroed) if call.bit_count() % 2 else (markers, marked)
        if not same(results_after(given), expected):
            return None
    alone = (at for at in markers if not same(results_after({at: markers[at]}), zeroed))
    return next(alone, max(markers))


def _same_values(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Padding, as in a structure, a long double or pyopencl's float3, need not be written."""
    if first.dtype.names:
        fields = (name for name in first.dtype.names if not name.startswith("padding"))
        return all(_same_values(first[name], second[name]) for name in fields)
    if first.dtype.kind in "fc":
        return np.array_equal(first, second, equal_nan=True)
    return first.tobytes() == second.tobytes()
