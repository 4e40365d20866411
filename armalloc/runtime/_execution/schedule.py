"""A network, flattened for running: numbered slots, steps over them, and recorded lifetimes."""

from collections import defaultdict
from collections.abc import Callable

from armalloc._planned.group import MemoryGroup
from armalloc._planned.tensor import Tensor
from armalloc.runtime._execution.arguments import Port
from armalloc.runtime._network import Layer, Network, Value

QUEUE_SLOT = 0


class Schedule:
    """Each value has two slots: layers read it in `slot_of[value]`, and write it in the next.

    Inputs, outputs and constants have memory of their own. All else is a tensor of `group`.
    """

    def __init__(
        self, network: Network, group: MemoryGroup, copy: Callable[..., object], passes_queue: bool
    ) -> None:
        layers, outputs = _with_own_outputs(network, copy)
        self.bytes_copied = sum(c.outputs[0].info.nbytes for c in layers[len(network._layers) :])

        values = [*network._inputs.values(), *network._constants]
        values += [value for layer in layers for value in layer.outputs + layer.scratch]
        self.slot_of = {value: QUEUE_SLOT + 1 + 2 * index for index, value in enumerate(values)}
        self.slot_count = QUEUE_SLOT + 1 + 2 * len(values)
        self.inputs = self._ports(network._inputs, is_output=False)
        self.outputs = self._ports(outputs, is_output=True)
        self.steps = [
            (
                layer.name,
                layer.function,
                [QUEUE_SLOT] * passes_queue
                + [self.slot_of[value] for value in layer.inputs]
                + [self.slot_of[value] + 1 for value in layer.outputs + layer.scratch],
            )
            for layer in layers
        ]
        self.tensors = _record(layers, set(outputs.values()), group)

    def _ports(self, values: dict[str, Value], is_output: bool) -> dict[str, Port]:
        return {name: Port(name, v.info, is_output, self.slot_of[v]) for name, v in values.items()}


def _with_own_outputs(
    network: Network, copy: Callable[..., object]
) -> tuple[list[Layer], dict[str, Value]]:
    """Append a copy for each output that is an input, a constant or another output."""
    layers, outputs = list(network._layers), {}
    taken = {*network._inputs.values(), *network._constants}
    for name, value in network._outputs.items():
        outputs[name] = Value(name, value.info) if value in taken else value
        if value in taken:
            layers.append(Layer(f"copy to {name}", copy, [value], [outputs[name]], []))
        taken.add(value)
    return layers, outputs


def _record(layers: list[Layer], outputs: set[Value], group: MemoryGroup) -> dict[Value, Tensor]:
    """A tensor lives from the start of the layer that writes it to the end of its last reader."""
    last_use = {
        value: index
        for index, layer in enumerate(layers)
        for value in layer.inputs + layer.outputs + layer.scratch
    }
    ending = defaultdict(list)
    tensors = {}
    for index, layer in enumerate(layers):
        for value in layer.outputs + layer.scratch:
            if value not in outputs:
                tensors[value] = group.tensor(value.shape, value.dtype, name=value.name)
                ending[last_use[value]].append(tensors[value])
        for tensor in ending.pop(index, ()):
            group.end(tensor)
    return tensors
