"""The description of a network. It holds no working memory, and loads any number of times."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from armalloc._checks import checked_instance
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, TraceError
from armalloc.memory._foreign import require_unmasked
from armalloc.memory._host_bytes import CACHE_LINE, new_host_bytes
from armalloc.memory._storage import array_over
from armalloc.runtime._elementwise import ArithmeticCall, broadcast
from armalloc.runtime._layers import InfoRule as InfoRule
from armalloc.runtime._layers import Kernel as Kernel
from armalloc.runtime._layers import Layer as Layer
from armalloc.runtime._layers import Number, fit_function, fit_kernel, with_halo
from armalloc.runtime._lengths import values_in
from armalloc.runtime._values import Parameter, Value

if TYPE_CHECKING:
    import pyopencl as cl

OneInfo = TensorInfo | Callable[..., TensorInfo]
ManyInfos = Sequence[OneInfo] | Callable[..., Sequence[TensorInfo]]
Inputs = Sequence[Value | Parameter | Number | NDArray[Any]]
Halo = int | Sequence[int | None]
Reduce = Callable[[Any, Any], Any] | Sequence[Callable[[Any, Any], Any]]


def like_first(first: TensorInfo, *others: TensorInfo) -> TensorInfo:
    return first


def _one_by_one(items: list[OneInfo], *infos: TensorInfo) -> list[TensorInfo]:
    return [item(*infos) if callable(item) else item for item in items]


def checked_infos(given: object, what: str) -> list[TensorInfo]:
    infos: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(info, TensorInfo) for info in infos):
        raise TraceError(
            f"{what} must be a TensorInfo or a list of them, not {reprlib.repr(given)}; "
            "give the shape and the type together, as TensorInfo(shape, dtype)"
        )
    return infos


def apply_rule(rule: InfoRule, infos: list[TensorInfo], layer: str) -> Any:
    try:
        return rule(*infos)
    except Exception as error:
        raise TraceError(
            f"an info function of layer {layer!r} raised {type(error).__name__} for the shapes "
            f"{[info.shape for info in infos]}: {error}"
        ) from error


def frozen_copy(array: ArrayLike, what: str) -> tuple[TensorInfo, NDArray[Any]]:
    """An aligned, read-only copy, which loads on the host use as it is."""
    if isinstance(array, TensorInfo):
        raise TraceError(
            f"{what} must be an array, not a TensorInfo; pass the contents, "
            "such as np.zeros(info.shape, info.dtype)"
        )
    try:
        require_unmasked(array)
        data = np.asarray(array)
    except (TypeError, ValueError, MemoryImportError) as error:
        raise TraceError(f"{what} must be an array: {error}") from None
    info = TensorInfo(data.shape, data.dtype)
    copy = array_over(new_host_bytes(info.nbytes, CACHE_LINE), info)
    copy[...] = data
    copy.flags.writeable = False
    return info, copy


class Network:
    """The steps of a pipeline, in the order they run, and the values that pass between them.

    It holds no working memory. `Runtime.load` plans it, any number of times:

        net = Network()
        x = net.add_input("x", TensorInfo((480, 640), np.float32))
        net.add_output("y", net.add_layer(blur, [x], halo=2) - x)
        with Runtime().load(net) as loaded:
            y = loaded.run({"x": frame})["y"]
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._parameters: dict[str, Parameter] = {}
        self._constants: dict[Value, NDArray[Any]] = {}
        self._states: dict[Value, NDArray[Any]] = {}  # with their initial contents
        self._next_values: dict[Value, Value] = {}  # by state
        self._layers: list[Layer] = []
        self._outputs: dict[str, Value] = {}
        self._values: set[Value] = set()  # all but views
        self._state_names: set[str] = set()
        # The left sides of `+=` and its like, by root.
        self._outdated: dict[Value, list[Value]] = {}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        Network.__init__(self)  # for the fields that an earlier release did not have
        vars(self).update(fields)
        self._state_names = {state.name for state in self._states}
        for value in vars(self).pop("_resizable", ()):  # as release 0.2 stored them
            value._let_vary()
        for value in self._values:
            value._belong_to(self)

    def __repr__(self) -> str:
        names: dict[str, Collection[str]] = {
            "inputs": self._inputs,
            "parameters": self._parameters,
            "states": [state.name for state in self._states],
            "outputs": self._outputs,
        }
        parts = [f"{len(self._layers):,} layer{'s' * (len(self._layers) != 1)}"]
        for kind, each in names.items():
            if each:
                parts.append(f"{kind} {list(each)}" if len(each) <= 6 else f"{len(each):,} {kind}")
        return f"<{type(self).__name__} of {', '.join(parts)}>"

    def add_input(self, name: str, info: TensorInfo, *, resizable: bool = False) -> Value:
        """A tensor that each run is given under `name`.

        A `resizable` input takes any shape up to that of `info`, on each axis.
        """
        self._require_new_input(name)
        value = Value(name, checked_instance(info, TensorInfo, f"the info of input {name!r}"))
        self._inputs[name] = value
        self._register(value)
        if resizable:
            value._let_vary()
        return value

    def add_parameter(self, name: str) -> Parameter:
        """An object that `run` takes among its inputs, and that layers get as it was given."""
        self._require_new_input(name)
        self._parameters[name] = Parameter(name)
        return self._parameters[name]

    def add_constant(self, array: ArrayLike) -> Value:
        """A tensor that is the same in every run, and that layers only read. `array` is copied."""
        info, data = frozen_copy(array, "a constant")
        value = Value(f"constant {len(self._constants)}", info)
        self._constants[value] = data
        self._register(value)
        return value

    def add_state(self, name: str, initial: ArrayLike) -> Value:
        """A value that lasts from run to run. `set_state` says what it is in the next."""
        checked_instance(name, str, "a state's name")
        if name in self._state_names:
            raise TraceError(f"there is already a state named {name!r}; pick another name")
        info, data = frozen_copy(initial, f"the initial value of state {name!r}")
        value = Value(name, info)
        self._states[value] = data
        self._state_names.add(name)
        self._register(value)
        return value

    def set_state(self, state: Value, value: Value) -> None:
        """Make `value` what `state` is in the next run. Within this run, `state` is unchanged."""
        self._require_own(checked_instance(state, Value, "a state"))
        if state not in self._states:
            raise TraceError(f"{state.name!r} is no state; pass what add_state() returned")
        if state in self._next_values:
            raise TraceError(f"state {state.name!r} is already set; set each state once")
        self._require_readable(checked_instance(value, Value, f"the next value of {state.name!r}"))
        require_state_info(state, value.info)
        self._next_values[state] = value

    @overload
    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Inputs,
        outputs: OneInfo | None = None,
        scratch: OneInfo | ManyInfos = (),
        name: str | None = None,
        *,
        inplace: bool = False,
        backend: str | None = None,
        returns: bool = False,
        halo: Halo | None = None,
        reduce: Reduce | None = None,
        whole: Sequence[Value] = (),
        multiple: int | Sequence[int] = 1,
    ) -> Value: ...

    @overload
    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Inputs,
        outputs: ManyInfos,
        scratch: OneInfo | ManyInfos = (),
        name: str | None = None,
        *,
        inplace: bool = False,
        backend: str | None = None,
        returns: bool = False,
        halo: Halo | None = None,
        reduce: Reduce | None = None,
        whole: Sequence[Value] = (),
        multiple: int | Sequence[int] = 1,
    ) -> list[Value]: ...

    def add_layer(
        self,
        fn: Callable[..., object],
        inputs: Inputs,
        outputs: OneInfo | ManyInfos | None = None,
        scratch: OneInfo | ManyInfos = (),
        name: str | None = None,
        *,
        inplace: bool = False,
        backend: str | None = None,
        returns: bool = False,
        halo: Halo | None = None,
        reduce: Reduce | None = None,
        whole: Sequence[Value] = (),
        multiple: int | Sequence[int] = 1,
    ) -> Value | list[Value]:
        """Add a step that is called as `fn(*inputs, *outputs, *scratch)`, on GpuAcc with the
        queue first. Returns a value for one info, and a list of values for a list of infos.

        `outputs` and `scratch` may be functions of the infos of the tensor inputs. Without
        `outputs` there is one, like the first tensor input. `inplace` promises that `fn` is right
        even if its first output is that input's memory. `backend` overrides that of the load.

        Arrays among the inputs become constants, and numbers reach `fn` as they are. With
        `returns`, it is called without its outputs, and what it returns is copied to them.

        With a `halo`, the layer may run tile by tile. `halo`, `multiple` and `reduce` are as in
        `map_tiles`, and `whole` lists the inputs that are not cut. A ufunc needs no halo.
        """
        if name is None:
            name = f"{getattr(fn, '__name__', 'layer')}#{len(self._layers)}"
        who = f"layer {checked_instance(name, str, 'the name of a layer')!r}"
        if not callable(fn):
            raise TraceError(f"{who} must be callable, not {type(fn).__name__}")
        if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
            raise TraceError(f"calling {who} would not run its body; pass a plain function")
        if backend is not None:
            checked_instance(backend, str, f"the backend of {who}")
        with self._all_or_nothing():
            layer, numbers = self._new_layer(name, fn, inputs, halo, reduce, whole, multiple)
            fit = partial(fit_function, numbers, bool(returns))
            return self._add(layer._replace(backend=backend), outputs, scratch, inplace, fit)

    def add_kernel(
        self,
        kernel: "cl.Kernel",
        inputs: Inputs,
        outputs: OneInfo | ManyInfos | None = None,
        scratch: OneInfo | ManyInfos = (),
        name: str | None = None,
        *,
        inplace: bool = False,
        launch: Callable[..., Sequence[Any]] | None = None,
        halo: Halo | None = None,
        reduce: Reduce | None = None,
        whole: Sequence[Value] = (),
        multiple: int | Sequence[int] = 1,
    ) -> Any:
        """Add a step that launches a `pyopencl.Kernel`, with no Python call in each run.

        By default it has one work-item for each element of the first output, and its arguments
        are the inputs, outputs and scratch, in order. Otherwise `launch(*inputs, *outputs,
        *scratch)` returns the global size, the local size and the arguments. It gets tensors with
        their `shape` and `dtype` in this run, and parameters as they were given, and it must
        depend on nothing else. A NumPy scalar among the inputs is passed by value. The rest is as
        in `add_layer`. `kernel` is left as it was.
        """
        import pyopencl as cl

        checked_instance(kernel, cl.Kernel, "the kernel")
        if name is None:
            name = f"{kernel.function_name}#{len(self._layers)}"
        who = f"kernel {checked_instance(name, str, 'the name of a kernel')!r}"
        if launch is not None and not callable(launch):
            raise TraceError(f"the launch of {who} must be callable, not {type(launch).__name__}")
        with self._all_or_nothing():
            layer, numbers = self._new_layer(name, kernel, inputs, halo, reduce, whole, multiple)
            return self._add(layer, outputs, scratch, inplace, partial(fit_kernel, numbers, launch))

    def _add_elementwise(
        self,
        operation: str,
        numpy_call: Callable[..., Any],
        function: Callable[..., Any],
        operands: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Value | tuple[Value, ...]:
        name = f"{operation}#{len(self._layers)}"
        if parameters := [each.name for each in operands if isinstance(each, Parameter)]:
            raise TraceError(
                f"{operation} cannot take the parameter {parameters[0]!r}, whose type is unknown. "
                "Use add_layer, or an input of shape (), for which run() takes a number"
            )
        with self._all_or_nothing():
            given = [self._operand(each, name) for each in operands]
            inputs = list(dict.fromkeys(each for each in given if isinstance(each, Value)))
            numbers = [each for each in given if not isinstance(each, Value)]
            position = {value: index for index, value in enumerate(inputs)}
            number_places = iter(range(-len(numbers), 0))
            places = [position[x] if isinstance(x, Value) else next(number_places) for x in given]
            rule = partial(broadcast, _result_types(operation, numpy_call, given))
            call = ArithmeticCall(function, len(inputs), places, numbers, options)
            results: Any = self._add(Layer(name, call, inputs, [], []), rule, (), False)
        return results[0] if len(results) == 1 else tuple(results)

    def _new_layer(
        self, name: str, fn: Any, inputs: Any, halo: Any, reduce: Any, whole: Any, multiple: Any
    ) -> tuple[Layer, dict[int, Number]]:
        """A layer that has no outputs yet, and the numbers among its inputs by their positions."""
        if isinstance(inputs, Value | Parameter):
            inputs = [inputs]
        who = f"the inputs of layer {name!r}"
        if not isinstance(inputs, Sequence):
            raise TraceError(f"{who} must be a list of Value, not {type(inputs).__name__}")
        for each in inputs:
            if not isinstance(each, Value | Parameter | Number | np.ndarray):
                raise TraceError(
                    f"each of {who} must be a Value, a Parameter, a number or an array, not "
                    f"{type(each).__name__}; take one from add_constant() or add_parameter()"
                )
        given = [self._operand(each, name) for each in inputs]
        numbers = {at: each for at, each in enumerate(given) if isinstance(each, Number)}
        layer = Layer(name, fn, [x for x in given if not isinstance(x, Number)], [], [])
        by_id = dict(zip(map(id, inputs), given, strict=True))
        try:
            return with_halo(layer, halo, reduce, whole, multiple, by_id), numbers
        except TraceError as error:
            raise TraceError(f"layer {name!r}: {error}") from None

    def _operand(self, given: Any, layer: str) -> Any:
        """An array becomes a constant. None is a missing bound of `clip`."""
        if isinstance(given, Value):
            self._require_readable(given)
        elif isinstance(given, Parameter):
            self._require_own(given)
        elif (follows := next(values_in(given), None)) is not None:
            raise TraceError(
                f"layer {layer!r} would always get {given}, but the shape of {follows.name!r} "
                "changes from run to run; use add_layer with a function that looks at the shape"
            )
        elif not isinstance(given, Number | None):
            return self.add_constant(given)
        return given

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A layer that is refused leaves none of its constants behind."""
        count = len(self._constants)
        try:
            yield
        except BaseException:
            while len(self._constants) > count:
                self._values.remove(self._constants.popitem()[0])
            raise

    def _register(self, *values: Value) -> None:
        self._values.update(values)
        for value in values:
            value._belong_to(self)

    def _add(
        self,
        layer: Layer,
        outputs: object,
        scratch: object,
        inplace: bool,
        fit: Callable[[Layer], Any] | None = None,
    ) -> Value | list[Value]:
        """Give `layer` its outputs and scratch, and the function that `fit` makes, and add it."""
        name, tensors = layer.name, layer.tensor_inputs
        who = f"layer {name!r}"
        if outputs is None and not tensors:
            raise TraceError(f"{who} has no tensor input for its output to be like; give an info")

        output_rule, scratch_rule = (
            like_first if outputs is None else _rule(outputs),
            _rule(scratch),
        )
        read_infos = [value.info for value in tensors]
        described = apply_rule(output_rule, read_infos, name) if output_rule else outputs
        infos = checked_infos(described, f"the outputs of {who}")
        written = [
            Value(name if len(infos) == 1 else f"{name}:{k}", i) for k, i in enumerate(infos)
        ]
        scratch_infos = apply_rule(scratch_rule, read_infos, name) if scratch_rule else scratch
        infos = checked_infos(scratch_infos, f"the scratch of {who}")
        scratch_values = [Value(f"{name}:scratch{k}", info) for k, info in enumerate(infos)]
        if inplace and not (tensors and written):
            raise TraceError(f"{who} needs a tensor input and an output to work in place")

        varies = [value._varies for value in tensors]
        if not any(varies[:1] if outputs is None else varies):
            output_rule = None
        if not any(varies) and not layer.reaches:  # a tile's scratch follows its shape too
            scratch_rule = None
        layer = layer._replace(
            outputs=written,
            scratch=scratch_values,
            output_rule=output_rule,
            scratch_rule=scratch_rule,
            inplace=bool(inplace),
        )
        if isinstance(layer.reduce, tuple | list) and len(layer.reduce) != len(written):
            raise TraceError(
                f"{who}: reduce has {len(layer.reduce)} functions, for {len(written)} outputs"
            )
        self._layers.append(layer._replace(function=fit(layer)) if fit else layer)
        self._register(*written)
        for value in written if output_rule else ():
            value._let_vary()
        return written[0] if isinstance(described, TensorInfo) else list(written)

    def add_output(self, name: str, value: Value) -> None:
        """Make `run` return `value` under `name`."""
        if checked_instance(name, str, "an output's name") in self._outputs:
            raise TraceError(f"there is already an output named {name!r}; pick another name")
        self._require_readable(checked_instance(value, Value, f"output {name!r}"))
        self._outputs[name] = value

    def _require_new_input(self, name: str) -> None:
        checked_instance(name, str, "an input's name")
        if name in self._inputs or name in self._parameters:
            kind = "an input" if name in self._inputs else "a parameter"
            raise TraceError(f"there is already {kind} named {name!r}; pick another name")

    def _require_own(self, value: Value | Parameter) -> None:
        if isinstance(value, Value):
            is_own = value._root in self._values
        else:
            is_own = self._parameters.get(value.name) is value
        if not is_own:
            raise TraceError(f"{value.name!r} belongs to another network; add it to this one")

    def _outdate(self, value: Value) -> None:
        self._outdated.setdefault(value._root, []).append(value)

    def _require_readable(self, value: Value) -> None:
        """After `x += y`, NumPy would show the sum under every other name for those bytes."""
        self._require_own(value)
        start, stop = value._offset, value._offset + value.info.nbytes
        for old in self._outdated.get(value._root, ()):
            if max(start, old._offset) < min(stop, old._offset + old.info.nbytes):
                raise TraceError(
                    f"{value.name!r} is used after += or its like was applied to {old.name!r}. "
                    "That makes a new value, and other names keep the old one, unlike in NumPy. "
                    "Write x = x + y, and use or return the new x"
                )


def _result_types(
    name: str, numpy_call: Callable[..., Any], operands: list[Any]
) -> list[np.dtype[Any]]:
    """NumPy itself says, by its results for one element of each operand's type."""
    try:
        np.broadcast_shapes(*(x.info.shape for x in operands if isinstance(x, Value)))
        with np.errstate(all="ignore"):
            found = numpy_call(
                *(np.ones(1, x.dtype) if isinstance(x, Value) else x for x in operands)
            )
        results = found if isinstance(found, tuple) else [found]
        return [TensorInfo((), result.dtype).dtype for result in results]
    except (TypeError, ValueError, OverflowError) as error:
        given = (
            f"{x.name!r} ({x.dtype}, {x.info.shape})" if isinstance(x, Value) else repr(x)
            for x in operands
        )
        raise TraceError(f"{name} cannot take {' and '.join(given)}: {error}") from None


def _rule(infos: Any) -> InfoRule | None:
    """The function that gives `infos`, or None if they are fixed."""
    if isinstance(infos, Sequence) and any(map(callable, infos)):
        return partial(_one_by_one, list(infos))
    is_dtype = isinstance(infos, type) and issubclass(infos, np.generic)
    return infos if callable(infos) and not is_dtype else None


def require_state_info(state: Value, info: TensorInfo) -> None:
    if info != state.info:
        raise TraceError(
            f"state {state.name!r} is {state.dtype} of shape {state.shape}, and its next value "
            f"would be {info.dtype} of shape {info.shape}; a state keeps its shape and type, so "
            "make the next value with add_layer(fn, [state, ...]), whose output is like the state"
        )
