"""The shape of every value in a graph, found by going through its nodes in order."""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence

import onnx

from armalloc.errors import TraceError
from armalloc.planning._formats.onnx import (
    aliasing,
    bodies,
    folding,
    microsoft,
    operators,
    protos,
    rules,
)
from armalloc.planning._formats.onnx.bodies import Pass, Results, Site
from armalloc.planning._formats.onnx.declarations import Declarations
from armalloc.planning._formats.onnx.isolation import summary
from armalloc.planning._formats.onnx.values import (
    Either,
    Invalid,
    Tensor,
    Unknown,
    Value,
    options_of,
    without_contents,
)

MAX_CASES = 32  # of one node's inputs, where each may be one of several values

# No runtime runs one of these on inputs that inference rejects.
_JUDGED_RIGHTLY = aliasing.ELEMENTWISE | {"MatMul", "Reshape"}


class Shapes:
    """Finds the values of one model, whose external data is in `folder`."""

    def __init__(
        self, model: onnx.ModelProto, declarations: Declarations, folder: str, notes: list[str]
    ) -> None:
        self.opsets = protos.versions(model.opset_import)
        self.declarations = declarations
        self.notes = notes
        self.nodes_to_unroll = bodies.MAX_UNROLLED_NODES
        self._folder = folder

    def walk(
        self, graph: onnx.GraphProto, inputs: Mapping[str, Value], outer: ChainMap[str, Value]
    ) -> Pass:
        own: dict[str, Value] = {w.name: folding.weight(w, self._folder) for w in graph.initializer}
        for sparse in graph.sparse_initializer:
            own[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims))
        own.update(inputs)
        done = Pass(graph, list(inputs), outer.new_child(own), [])
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            site = Site(node, done.scope, declared, self)
            for name, value in zip(node.output, self._run(site), strict=True):
                if name in own:
                    raise TraceError(f"{name!r} is defined twice; give each value its own name")
                if name:
                    own[name] = self._reconcile(node, value, declared.get(name))
            done.inner.append(site.passes)
        for output in graph.output:
            if output.name not in done.scope:
                raise TraceError(f"no node makes the output {output.name!r}; export it again")
        return done

    def _run(self, site: Site) -> Results:
        node = site.node
        try:
            inputs = {name: site.scope[name] for name in protos.reads(node)}
        except KeyError as error:
            raise TraceError(
                f"{protos.describe(node)} reads {error}, which no earlier node makes;"
                " sort the nodes topologically"
            ) from None
        if control := bodies.RULES.get(protos.operator(node)):
            return _attempt(node, inputs, lambda: control(site))
        bodies.enter_as_declared(site)
        for value in inputs.values():
            if isinstance(value, Unknown):
                return [value] * len(node.output)

        def run(case: Mapping[str, Value]) -> Results:
            return _attempt(
                node, case, lambda: operators.results_of(node, case, self.opsets, self._folder)
            )

        outcomes = [run(case) for case in _cases(inputs)]
        if len(outcomes) < 2:
            return outcomes[0] if outcomes else [None] * len(node.output)
        return bodies.merged([outcomes[at] for at in bodies.possible(outcomes)])

    def _reconcile(
        self, node: onnx.NodeProto, value: Value | None, declared: onnx.TypeProto | None
    ) -> Value:
        """Test the shape that the model declares, or fall back on it."""
        if isinstance(value, Invalid):
            stated = None if value.certain else self.declarations.take(declared)
            if stated:
                self.notes.append(
                    f"{protos.describe(node)} seems invalid for its inputs,"
                    " so its declared shape is taken on trust"
                )
            return stated or value
        if value is None or isinstance(value, Unknown):
            return self.declarations.take(declared) or value or self._unknown(node, declared)
        options = options_of(value)
        if len(options) > MAX_CASES:  # too many for the next node to follow
            return self.declarations.take(declared) or value
        if declared and (tensors := [each for each in options if isinstance(each, Tensor)]):
            kind = protos.operator(node)
            disputed = len(options) > 1 or kind in rules.MISJUDGED or kind in microsoft.RULES
            self.declarations.compare(declared, max(tensors, key=lambda t: t.count), disputed)
        return value

    def _unknown(self, node: onnx.NodeProto, declared: onnx.TypeProto | None) -> Unknown:
        if protos.schema(node, self.opsets):
            why = f"{protos.describe(node)} has a shape that is not known before the model runs"
        else:
            why = f"ONNX has no shape inference for {protos.describe(node)}"
        return Unknown(f"{why}; {self.declarations.remedy(declared)}")


def _cases(inputs: Mapping[str, Value]) -> list[Mapping[str, Value]]:
    """Each combination of what the inputs may be; none if there are too many."""
    if not any(isinstance(value, Either) for value in inputs.values()):
        return [inputs]
    coarse = [without_contents(v) if isinstance(v, Either) else v for v in inputs.values()]
    for values in (inputs.values(), coarse):
        choices: list[Sequence[Value]] = [
            value.options if isinstance(value, Either) else [value] for value in values
        ]
        if math.prod(map(len, choices)) <= MAX_CASES:
            return [dict(zip(inputs, case, strict=True)) for case in itertools.product(*choices)]
    return []


def _attempt(
    node: onnx.NodeProto, inputs: Mapping[str, Value], work: Callable[[], Results]
) -> Results:
    try:
        results = work()
        if len(results) != len(node.output):
            raise ValueError(f"it has {len(node.output)} outputs instead of {len(results)}")
        return results
    except (TraceError, MemoryError):
        raise
    except Exception as error:
        shapes = [list(each.shape) for each in inputs.values() if isinstance(each, Tensor)]
        why = (
            f"{protos.describe(node)} is invalid for inputs of shapes {shapes[:8]}"
            f" ({summary(error)}); check the model and the dimensions given"
        )
        # A body that was not entered has temporaries that no declared shape accounts for.
        certain = protos.operator(node) in _JUDGED_RIGHTLY or protos.operator(node) in bodies.RULES
        why += "" if certain else ". If it does run, declare the shape of its result"
        return [Invalid(why, certain)] * len(node.output)
