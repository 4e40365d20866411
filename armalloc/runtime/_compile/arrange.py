"""Finds the order of layers that needs the least memory, and lets arithmetic work in place."""

from collections import Counter

from armalloc.planning import Graph, Step
from armalloc.planning._graphs.buffers import Aliasing
from armalloc.planning._graphs.demand import demands_of
from armalloc.planning._graphs.order import best_order
from armalloc.runtime._elementwise import ArithmeticCall
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._values import Parameter, Value, ValueView


def with_inplace_arithmetic(network: Network, order: list[int]) -> list[Layer]:
    """The layers in `order`. Arithmetic overwrites an input that no later layer reads."""
    layers, pooled = [network._layers[index] for index in order], _pooled(network)
    last_reader = {value._root: layer for layer in layers for value in layer.tensor_inputs}
    return [_in_place(layer, pooled, last_reader) for layer in layers]


def _results(network: Network) -> list[Value]:
    return [*network._outputs.values(), *network._next_values.values()]


def _pooled(network: Network) -> set[Value]:
    """The layers' outputs that lie in the pool. One that is only returned in part is among them."""
    made = {value for layer in network._layers for value in layer.outputs}
    return made - {value._unreshaped for value in _results(network)}


def _in_place(layer: Layer, pooled: set[Value], last_reader: dict[Value, Layer]) -> Layer:
    """Only a layer's first input can be overwritten, so an input that dies here is put first."""
    if not isinstance(layer.function, ArithmeticCall):
        return layer
    for position in _overwritable(layer, pooled):
        inputs = layer.tensor_inputs
        if last_reader[inputs[position]._root] is layer:
            inputs[0], inputs[position] = inputs[position], inputs[0]
            function = layer.function.swapped(position)
            return layer._replace(function=function, inputs=inputs, inplace=True)
    return layer


def _overwritable(layer: Layer, pooled: set[Value]) -> list[int]:
    """The positions among its tensor inputs that its first output could lie on."""
    inputs = layer.tensor_inputs
    if not isinstance(layer.function, ArithmeticCall):
        return [0] if layer.inplace and inputs[0]._unreshaped in pooled else []
    uses, output = Counter(value._root for value in inputs), layer.outputs[0]
    return [
        position
        for position, value in enumerate(inputs)
        if value._unreshaped in pooled and output in pooled
        if value.info == output.info and uses[value._root] == 1
        if not (isinstance(value, ValueView) and value._varies)
    ]


def best_layer_order(network: Network) -> list[int]:
    """Layers that may have side effects keep their order among themselves.

    Those are the layers whose results are unused, and the layers that share a parameter.
    """
    layers, pooled = network._layers, _pooled(network)
    names = {v: str(id(v)) for layer in layers for v in layer.outputs}
    used = {value._root for layer in layers for value in layer.tensor_inputs}
    used.update(value._root for value in _results(network))
    steps = []
    for layer in layers:
        inputs, shared = layer.tensor_inputs, []
        if not layer.is_elementwise:
            shared = [f"parameter {x.name}" for x in layer.inputs if isinstance(x, Parameter)]
            if used.isdisjoint(layer.outputs):
                shared.append("effects")
        step = Step(
            layer.name,
            [names[value._root] for value in inputs if value._root in names],
            [names[value] for value in layer.outputs],
            [value.info.nbytes for value in layer.scratch],
            [names[inputs[position]._root] for position in _overwritable(layer, pooled)],
            state=shared,
        )
        steps.append(step)
    sizes = {name: value.info.nbytes for value, name in names.items()}
    graph = Graph(sizes, steps, external=[names[value] for value in names.keys() - pooled])
    return best_order(demands_of(graph, Aliasing(True, views=False, partial_views=False))).order
