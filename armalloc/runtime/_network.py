"""The description of a network. It holds no working memory, and loads any number of times."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from armalloc._checks import checked_instance
from armalloc._tensor_info import TensorInfo
from armalloc.errors import TraceError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a constant or a layer's result, to be passed to later layers."""

    name: str
    info: TensorInfo

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype


class Layer(NamedTuple):
    name: str
    function: Callable[..., object]
    inputs: list[Value]
    outputs: list[Value]
    scratch: list[Value]


def _checked_list(items: object, kind: type[T], what: str) -> list[T]:
    if isinstance(items, kind):
        return [items]
    if not isinstance(items, Sequence):
        raise TraceError(f"{what} must be a list of {kind.__name__}, not {type(items).__name__}")
    return [checked_instance(item, kind, f"each of {what}") for item in items]


class Network:
    """Layers in the order they run, and the values that pass between them."""

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._constants: dict[Value, NDArray[Any]] = {}
        self._layers: list[Layer] = []
        self._outputs: dict[str, Value] = {}
        self._values: set[Value] = set()

    def add_input(self, name: str, info: TensorInfo) -> Value:
        self._require_new(name, self._inputs, "input")
        value = Value(name, checked_instance(info, TensorInfo, f"the info of input {name!r}"))
        self._inputs[name] = value
        self._values.add(value)
        return value

    def add_constant(self, array: ArrayLike) -> Value:
        """Add a copy of `array`."""
        try:
            data = np.array(array, order="C")
        except (TypeError, ValueError) as error:
            raise TraceError(f"a constant must be an array: {error}") from None
        value = Value(f"constant {len(self._constants)}", TensorInfo(data.shape, data.dtype))
        self._constants[value] = data
        self._values.add(value)
        return value

    @overload
    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Sequence[Value],
        outputs: TensorInfo,
        scratch: Sequence[TensorInfo] = (),
        name: str | None = None,
    ) -> Value: ...

    @overload
    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Sequence[Value],
        outputs: Sequence[TensorInfo],
        scratch: Sequence[TensorInfo] = (),
        name: str | None = None,
    ) -> list[Value]: ...

    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Sequence[Value],
        outputs: TensorInfo | Sequence[TensorInfo],
        scratch: Sequence[TensorInfo] = (),
        name: str | None = None,
    ) -> Value | list[Value]:
        """Add a step that is called as `fn(*inputs, *outputs, *scratch)`, on GpuAcc with the
        queue first. Returns a value for one info, and a list of values for a list of infos.
        """
        if name is None:
            name = f"{getattr(fn, '__name__', 'layer')}#{len(self._layers)}"
        who = f"layer {checked_instance(name, str, 'the name of a layer')!r}"
        if not callable(fn):
            raise TraceError(f"{who} must be callable, not {type(fn).__name__}")
        if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
            raise TraceError(f"calling {who} would not run its body; pass a plain function")
        read = _checked_list(inputs, Value, f"the inputs of {who}")
        for value in read:
            self._require_own(value)
        infos = _checked_list(outputs, TensorInfo, f"the outputs of {who}")
        written = [
            Value(name if len(infos) == 1 else f"{name}:{k}", i) for k, i in enumerate(infos)
        ]
        infos = _checked_list(scratch, TensorInfo, f"the scratch of {who}")
        spare = [Value(f"{name}:scratch{k}", info) for k, info in enumerate(infos)]
        self._layers.append(Layer(name, fn, read, written, spare))
        self._values.update(written)
        return written[0] if isinstance(outputs, TensorInfo) else list(written)

    def add_output(self, name: str, value: Value) -> None:
        self._require_new(name, self._outputs, "output")
        self._require_own(checked_instance(value, Value, f"output {name!r}"))
        self._outputs[name] = value

    @staticmethod
    def _require_new(name: str, taken: dict[str, Value], kind: str) -> None:
        if checked_instance(name, str, f"an {kind}'s name") in taken:
            raise TraceError(f"there is already an {kind} named {name!r}; pick another name")

    def _require_own(self, value: Value) -> None:
        if value not in self._values:
            raise TraceError(f"{value.name!r} belongs to another network; add it to this one")
