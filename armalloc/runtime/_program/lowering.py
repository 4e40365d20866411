"""Adds the copies that a network cannot do without, as layers like any other."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from armalloc.errors import TraceError
from armalloc.runtime._network import Layer, Network, like_first
from armalloc.runtime._values import Parameter, Value, ValueView


class Target(NamedTuple):
    """What a load is for."""

    on_device: Mapping[str | None, bool]  # by the backend that a layer names
    cut_alignment: int  # of the offsets at which the device can cut a view
    aliasing: bool  # whether in-place layers may be in place


class Call(NamedTuple):
    layer: Layer
    on_device: bool

    @property
    def is_copy(self) -> bool:
        return self.layer.function is copy


class Lowered(NamedTuple):
    """Each output and next value is the whole of a result that is nothing else's.

    A next value may also be the whole of a state, whose memory then passes on.
    """

    calls: list[Call]
    outputs: dict[str, Value]
    next_values: dict[Value, Value]
    resizable: set[Value]  # all but views


def copy(source: object, target: object) -> None:
    """Marks a copying layer. A load puts its engine's own function in its place."""
    raise NotImplementedError


def lower(network: Network, target: Target) -> Lowered:
    for state in network._states:
        if state not in network._next_values:
            raise TraceError(
                f"state {state.name!r} is never set; say what it is in the next run with "
                "set_state(state, value), or make it a constant"
            )
    resizable = set(network._resizable)

    def copying(value: Value, name: str) -> Layer:
        result, varies = Value(name, value.info), value._root in resizable
        if varies:
            resizable.add(result)
        return Layer(f"copy to {name}", copy, [value], [result], [], like_first if varies else None)

    unclaimed = {value for layer in network._layers for value in layer.outputs}
    unclaimed.update(network._states)
    copies_of: dict[Value, list[Layer]] = defaultdict(list)  # by root

    def claim(value: Value, name: str, suits: Callable[[Value], bool]) -> Value:
        if value._whole in unclaimed and suits(value._whole):
            unclaimed.remove(value._whole)
            return value
        copies_of[value._root].append(layer := copying(value, name))
        return layer.outputs[0]

    next_values = {
        state: claim(network._next_values[state], f"next {state.name}", lambda whole: True)
        for state in network._states
    }
    outputs = {
        name: claim(value, name, lambda whole: whole not in network._states)
        for name, value in network._outputs.items()
    }

    # Each copy comes as early as it can, so that its source may end, or be overwritten, soon.
    sides = [target.on_device[layer.backend] for layer in network._layers]
    first_reader_side = {
        value._root: on_device
        for layer, on_device in zip(reversed(network._layers), reversed(sides), strict=True)
        for value in layer.tensor_inputs
    }
    calls = [
        Call(layer, first_reader_side.get(root, target.on_device[None]))
        for root in (*network._inputs.values(), *network._constants, *network._states)
        for layer in copies_of.get(root, ())
    ]
    copied_views: dict[Value, Value] = {}

    def for_device(value: Value | Parameter) -> Value | Parameter:
        if not isinstance(value, ValueView) or _can_be_cut(value, resizable, target):
            return value
        if value not in copied_views:
            calls.append(Call(copying(value, f"{value.name} (copy)"), True))
            copied_views[value] = calls[-1].layer.outputs[0]
        return copied_views[value]

    for layer, on_device in zip(network._layers, sides, strict=True):
        if on_device:
            layer = layer._replace(inputs=[for_device(value) for value in layer.inputs])
        calls.append(Call(layer, on_device))
        calls += [Call(c, on_device) for value in layer.outputs for c in copies_of.get(value, ())]
    return Lowered(calls, outputs, next_values, resizable)


def _can_be_cut(view: ValueView, resizable: set[Value], target: Target) -> bool:
    """A cut for each shape would pile sub-buffers up without bound, so moving views are copied."""
    if view._root in resizable and view.offset_follows_shape:
        return False
    return view._offset % target.cut_alignment == 0 or not view.info.nbytes
