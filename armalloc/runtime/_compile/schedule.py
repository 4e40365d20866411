"""Puts each layer on its side, and adds the copies that are needed, as layers with no function."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from armalloc.errors import TraceError
from armalloc.runtime._network import Layer, Network, like_first
from armalloc.runtime._values import Parameter, Value, ValueView


class Target(NamedTuple):
    """What a network is compiled for."""

    on_device: Callable[[Layer], bool]
    has_host: bool
    has_device: bool
    defaults_to_device: bool  # whether the backend that `load` was given is the device's
    sub_buffer_alignment: int
    allows_inplace: bool
    allows_tile_sub_buffers: bool  # whether a tile may be a sub-buffer of its whole tensor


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


def make_schedule(network: Network, ordered: list[Layer], target: Target) -> Schedule:
    """`ordered` are the network's layers, in the order in which they run."""
    for state in network._states:
        if state not in network._next_values:
            raise TraceError(
                f"state {state.name!r} is never set; say what it is in the next run with "
                "set_state(state, value), or make it a constant"
            )
    unclaimed = {value for layer in ordered for value in layer.outputs}
    unclaimed.update(network._states)
    copies_of: dict[Value, list[Layer]] = defaultdict(list)  # by root

    def claim(value: Value, name: str) -> Value:
        """`value` if it is a whole buffer that is not yet taken, or else a copy of it."""
        if value._unreshaped in unclaimed:
            unclaimed.remove(value._unreshaped)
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

    for layer in ordered:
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
        on_device = side_of_reader.get(root, target.defaults_to_device)
        layers += [PlacedLayer(copy, on_device) for copy in copies]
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
