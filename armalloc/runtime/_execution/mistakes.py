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

from armalloc.runtime._execution.engine import Engine
from armalloc.runtime._network import Layer
from armalloc.runtime._values import Value

# A byte that a layer wrote equals one marker by chance, but hardly this many different ones.
_MOST_TRIES = 6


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
        unwritten: dict[int, Any] = dict.fromkeys(outputs, True)  # masks of elements
        for attempt in range(_MOST_TRIES):
            markers = {at: _marker(arguments[at].dtype.itemsize, attempt) for at in outputs}
            for at, marker in markers.items():
                engine.write_operand(arguments[at], np.tile(marker, arguments[at].size))
            call_once(arguments)
            for at, contents in before.items():
                if not np.array_equal(engine.read_operand(arguments[at]), contents):
                    raise Mistake(
                        f"changed its input {tensors[at].name!r}; write to an output or to scratch"
                    )
            for at, marker in markers.items():
                elements = engine.read_operand(arguments[at]).reshape(-1, marker.size)
                unwritten[at] &= (elements == marker).all(axis=1)
            if not any(mask.any() for mask in unwritten.values()):
                return
        at, mask = next((at, mask) for at, mask in unwritten.items() if mask.any())
        index = tuple(map(int, np.unravel_index(mask.argmax(), arguments[at].shape or 1)))
        raise Mistake(
            f"left {mask.sum():,} of the {mask.size:,} elements of its output {tensors[at].name!r} "
            f"unwritten, the first at {index}; it must write them all, as with out[...] = result"
        )

    return checked


def _marker(itemsize: int, attempt: int) -> Any:
    """An unlikely element. As a float it is a NaN, which survives a layer's `out += x`."""
    marker = np.full(itemsize, 0xFF, np.uint8)
    marker[-1] = 0x7F
    marker[0] = 0xA5 + attempt
    return marker
