"""A layer's description, and how the arguments of `add_layer` and `add_kernel` become one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from armalloc._checks import checked_instance
from armalloc._tensor_info import TensorInfo
from armalloc._tiles.geometry import Reach, checked_reaches
from armalloc._tiles.reductions import checked_combiner
from armalloc.errors import TraceError
from armalloc.runtime._elementwise import Elementwise
from armalloc.runtime._values import Parameter, Value
from armalloc.runtime._wrappers import Returning, WithNumbers

if TYPE_CHECKING:
    import pyopencl as cl

# Takes the infos of a layer's tensor inputs, and returns an info or a list of them.
InfoRule = Callable[..., TensorInfo | Sequence[TensorInfo]]
Number = int | float | complex | np.generic


class Kernel(NamedTuple):
    """The `function` of a layer that `add_kernel` added."""

    kernel: "cl.Kernel"
    launch: Callable[..., Sequence[Any]]


class Layer(NamedTuple):
    """Released pickles name this class in `_network`, and give its first five fields."""

    name: str
    # A callable or a Kernel. The compiler adds None for a copy, and the stand-ins of `bodies.py`.
    function: Any
    inputs: Sequence[Value | Parameter]
    outputs: list[Value]
    scratch: list[Value]
    output_rule: InfoRule | None = None  # None where the infos are fixed
    scratch_rule: InfoRule | None = None
    inplace: bool = False
    backend: str | None = None
    reaches: tuple[Reach | None, ...] = ()  # by leading axis; empty if it has no halo
    reduce: Any = None  # as it was given
    whole: tuple[Value, ...] = ()  # those of its inputs that are never cut

    @property
    def is_elementwise(self) -> bool:
        """Whether it surely works on each element alone, and broadcasts as NumPy does."""
        function = self.function
        if function is None:
            return True
        fits = isinstance(function, Elementwise) or _is_ufunc_for(function, self, len(self.inputs))
        return fits and self.reduce is None

    @property
    def tensor_inputs(self) -> list[Value]:
        return [each for each in self.inputs if isinstance(each, Value)]


def _is_ufunc_for(function: object, layer: Layer, operand_count: int) -> bool:
    return (
        isinstance(function, np.ufunc)
        and function.signature is None
        and (function.nin, function.nout) == (operand_count, len(layer.outputs))
        and not layer.scratch
    )


def with_halo(
    layer: Layer, halo: Any, reduce: Any, whole: Any, multiple: Any, inputs: dict[int, Any]
) -> Layer:
    """Check the options for tiles, and add them. `inputs` has each value by its argument's id."""
    kept = [whole] if isinstance(whole, Value | Parameter | np.ndarray) else whole
    checked_instance(kept, Sequence, "whole")
    if halo is None:
        if reduce is None and not kept and type(multiple) is int and multiple == 1:
            return layer
        if not isinstance(layer.function, np.ufunc) or layer.function.signature:
            raise TraceError("reduce, whole and multiple need a halo, such as halo=0")
        halo = 0
    reaches = tuple(checked_reaches(halo, multiple))
    if reduce is not None:
        checked_combiner(reduce, reaches)
    ids = set(map(id, kept))
    if not ids <= inputs.keys():
        raise TraceError("whole must list only what is among its inputs")
    values = tuple(each for key, each in inputs.items() if key in ids and isinstance(each, Value))
    return layer._replace(reaches=reaches, reduce=reduce, whole=values)


def fit_function(numbers: dict[int, Number], returns: bool, layer: Layer) -> Any:
    """What to call with the layer's operands. `numbers` go between its inputs, by position."""
    function, count = layer.function, len(layer.inputs)
    if returns and (layer.scratch or not layer.outputs):
        raise TraceError(f"layer {layer.name!r} returns, so it needs outputs and takes no scratch")
    if _is_ufunc_for(function, layer, count + len(numbers)):
        if not numbers:
            return function
        input_places, number_places = iter(range(count)), iter(range(-len(numbers), 0))
        places = [
            next(number_places if at in numbers else input_places) for at in range(function.nin)
        ]
        return Elementwise(function, count, places, list(numbers.values()), {})
    if numbers:
        count += 0 if returns else len(layer.outputs) + len(layer.scratch)
        function = WithNumbers(function, count, numbers)
    return Returning(function, len(layer.outputs)) if returns else function


def fit_kernel(numbers: dict[int, Number], launch: Any, layer: Layer) -> Kernel:
    """As `fit_function`, for a layer that has a bare kernel in its function's place."""
    kernel, who = layer.function, f"kernel {layer.name!r}"
    count = len(layer.inputs) + len(layer.outputs) + len(layer.scratch)
    if launch is None:
        if not layer.outputs:
            raise TraceError(f"{who} has no output to count its work-items by; pass launch=")
        if count + len(numbers) != kernel.num_args:
            raise TraceError(
                f"{who} takes {kernel.num_args} arguments, and has {count + len(numbers)} inputs, "
                "outputs and scratch; pass launch= to say what it gets"
            )
        if untyped := [each for each in numbers.values() if not isinstance(each, np.generic)]:
            raise TraceError(f"{who} needs the type of {untyped[0]!r}, as in np.float32(2)")
        launch = partial(_one_item_each, len(layer.inputs) + len(numbers))
    return Kernel(kernel, WithNumbers(launch, count, numbers) if numbers else launch)


def _one_item_each(first_output: int, *operands: Any) -> tuple[Any, ...]:
    return (operands[first_output].size,), None, *operands
