"""What only a whole network tells: its layers' best order, and where arithmetic is in place."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from armalloc.errors import OutOfMemoryError
from armalloc.planning import Graph, Step
from armalloc.planning._graphs.buffers import Aliasing
from armalloc.planning._graphs.demand import demands_of
from armalloc.planning._graphs.order import best_order
from armalloc.runtime._compile.budget import Budget, compile_network
from armalloc.runtime._compile.copies import Target
from armalloc.runtime._compile.program import Program
from armalloc.runtime._elementwise import Operation
from armalloc.runtime._network import Layer, Network
from armalloc.runtime._values import Parameter, Value, ValueView


def compile_arranged(network: Network, target: Target, budget: Budget, reorder: bool) -> Program:
    """Another order may split a stage, or pack worse, so it is kept only if its pool is smaller."""
    layers = network._layers
    results = [*network._outputs.values(), *network._next_values.values()]
    # A result that is only a part of a value is copied out at once.
    pooled = {value for layer in layers for value in layer.outputs} - {v._whole for v in results}

    def compiled(layers: list[Layer]) -> Program:
        last_reader = {value._root: layer for layer in layers for value in layer.tensor_inputs}
        arranged = Network.__new__(Network)
        vars(arranged).update(vars(network))
        arranged._layers = [_in_place(layer, pooled, last_reader) for layer in layers]
        return compile_network(arranged, target, budget)

    order = _best_order(layers, pooled, results) if reorder else []
    if order == sorted(order):
        return compiled(layers)
    programs = []
    with suppress(OutOfMemoryError):
        programs.append(compiled(layers))
    with suppress(OutOfMemoryError) if programs else nullcontext():
        programs.append(compiled([layers[index] for index in order]))
    return min(programs, key=lambda program: budget.pool_bytes(program.slots.trace))


def _in_place(layer: Layer, pooled: set[Value], last_reader: dict[Value, Layer]) -> Layer:
    """Only a layer's first input can be overwritten, so one that ends here is moved there."""
    for position in _overwritable(layer, pooled) if isinstance(layer.function, Operation) else ():
        inputs = layer.tensor_inputs
        if last_reader[inputs[position]._root] is layer:
            inputs[0], inputs[position] = inputs[position], inputs[0]
            function = layer.function.swapped(position)
            return layer._replace(function=function, inputs=inputs, inplace=True)
    return layer


def _overwritable(layer: Layer, pooled: set[Value]) -> list[int]:
    """The positions among its tensor inputs that its first output could lie on."""
    inputs = layer.tensor_inputs
    if not isinstance(layer.function, Operation):
        return [0] if layer.inplace and inputs[0]._whole in pooled else []
    uses, output = Counter(value._root for value in inputs), layer.outputs[0]
    return [
        position
        for position, value in enumerate(inputs)
        if value._whole in pooled and output in pooled
        if value.info == output.info and uses[value._root] == 1
        if not (isinstance(value, ValueView) and value._varies)
    ]


def _best_order(layers: Sequence[Layer], pooled: set[Value], results: list[Value]) -> list[int]:
    """Effects keep their order: of layers whose results are unused, or that share a parameter."""
    names = {v: str(id(v)) for layer in layers for v in layer.outputs}
    used = {value._root for layer in layers for value in layer.tensor_inputs}
    used.update(value._root for value in results)
    steps = []
    for layer in layers:
        inputs, shared = layer.tensor_inputs, []
        if not layer.is_elementwise:
            shared = [f"parameter {x.name}" for x in layer.inputs if isinstance(x, Parameter)]
            shared += ["effects"] * used.isdisjoint(layer.outputs)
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
