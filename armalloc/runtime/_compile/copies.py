"""Adds the copies that a network cannot do without, as layers that have no function."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from armalloc.errors import TraceError
from armalloc.runtime._network import Layer, Network, like_first
from armalloc.runtime._values import Parameter, Value, ValueView


class Target(NamedTuple):
    """What a network is compiled for."""

    on_device: Callable[[Layer], bool]
    sides: tuple[bool, ...]  # False for the host and True for a device; the load's own is first
    sub_buffer_alignment: int
    allows_inplace: bool
    cuts_buffers: bool  # whether the device's tiles may be sub-buffers of the whole tensor


class PlacedLayer(NamedTuple):
    layer: Layer
    on_device: bool


class Schedule(NamedTuple):
    """Every output and state update owns a whole buffer; shared or partial ones are copied.

    A state update may also be the whole of another state, whose buffer it then takes over.
    """

    layers: list[PlacedLayer]
    outputs: dict[str, Value]
    next_values: dict[Value, Value]  # by state


def add_copies(network: Network, target: Target) -> Schedule:
    for state in network._states:
        if state not in network._next_values:
            raise TraceError(
                f"state {state.name!r} is never set; say what it is in the next run with "
                "set_state(state, value), or make it a constant"
            )
    unclaimed = {value for layer in network._layers for value in layer.outputs}
    unclaimed.update(network._states)
    copies_of: dict[Value, list[Layer]] = defaultdict(list)  # by root

    def claim(value: Value, name: str) -> Value:
        if value._whole in unclaimed:
            unclaimed.remove(value._whole)
            return value
        copies_of[value._root].append(layer := _copy_of(value, name))
        return layer.outputs[0]

    next_values = {s: claim(network._next_values[s], f"next {s.name}") for s in network._states}
    unclaimed.difference_update(network._states)
    outputs = {name: claim(value, name) for name, value in network._outputs.items()}

    layers: list[PlacedLayer] = []
    copied_views: dict[Value, Value] = {}
    side_of_reader: dict[Value, bool] = {}

    def for_device(value: Value | Parameter) -> Value | Parameter:
        if not isinstance(value, ValueView) or _suits_a_sub_buffer(value, target):
            return value
        if value not in copied_views:
            layers.append(PlacedLayer(_copy_of(value, f"{value.name} (copy)"), True))
            copied_views[value] = layers[-1].layer.outputs[0]
        return copied_views[value]

    for layer in network._layers:
        on_device = target.on_device(layer)
        for value in layer.tensor_inputs:
            side_of_reader.setdefault(value._root, on_device)
        if on_device:
            layer = layer._replace(inputs=[for_device(value) for value in layer.inputs])
        layers.append(PlacedLayer(layer, on_device))
        # A result is copied at once, so that its buffer is soon free, or can be overwritten.
        layers += [PlacedLayer(c, on_device) for v in layer.outputs for c in copies_of.pop(v, ())]
    # Inputs, constants and states are copied last, so that no run waits early for its state.
    for root, copies in copies_of.items():
        layers += [PlacedLayer(copy, side_of_reader.get(root, target.sides[0])) for copy in copies]
    return Schedule(layers, outputs, next_values)


def _copy_of(value: Value, name: str) -> Layer:
    result = Value(name, value.info)
    if value._varies:
        result._let_vary()
    rule = like_first if value._varies else None
    return Layer(f"copy to {name}", None, [value], [result], [], rule)


def _suits_a_sub_buffer(view: ValueView, target: Target) -> bool:
    """A view that moves is copied, since a sub-buffer for each shape would pile up."""
    if view._varies and view.offset_follows_shape:
        return False
    return view._offset % target.sub_buffer_alignment == 0 or not view.info.nbytes
