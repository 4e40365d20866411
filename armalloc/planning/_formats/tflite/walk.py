"""From a `Model` to a graph whose values meet in time exactly where the interpreter's tensors do.

The bodies of IF, WHILE and CALL_ONCE are laid out inline, between barriers: the operator writes
its outputs, each body gets copies of its inputs and runs, and the operator reads all its operands
once more, since they stay live throughout.

An operator that decodes weights makes one step with the layer that follows it. Firmware may decode
all weights into the same memory, so no other decoding may come between the two.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from armalloc._checks import round_up
from armalloc._text import made_unique
from armalloc.errors import TraceError
from armalloc.planning._formats.tflite import kernels
from armalloc.planning._formats.tflite.arena import ModelGraph, Origin, Scratch
from armalloc.planning._formats.tflite.checks import check_operators, expecting_operands, title_of
from armalloc.planning._formats.tflite.kernels import ALIGNMENT
from armalloc.planning._formats.tflite.model import (
    ORDER_METADATA,
    Model,
    Operator,
    Subgraph,
    Tensor,
)
from armalloc.planning._formats.tflite.scratch import (
    ASSERTED_REQUESTS,
    asserts_earlier_requests,
    scratch_sizes,
)
from armalloc.planning._graphs.step import Step

MAX_NESTING = 32
MAX_REVISITED = 1_000_000  # operands of bodies that are called again, over all such calls
MAX_TENSOR_BYTES = 2**31 - ALIGNMENT


def graph_of(model: Model, kernel_sets: Sequence[str]) -> tuple[ModelGraph, list[str]]:
    """The graph, whose steps have the first set's scratch, and what its reader should be told."""
    check_operators(model)
    walk = _Walk(model, kernel_sets)
    walk.operators(0)
    notes = []
    if model.plan_lengths:
        notes.append("the model has an offline plan already; it is ignored, and saving replaces it")
    if unreached := len(model.subgraphs) - 1 - len(walk.spans):
        notes.append(
            f"{unreached} of its subgraphs cannot be reached from the first, which is the one that"
            " TFLite Micro runs; their tensors are left to the run time"
        )
    operators = (operator for subgraph in model.subgraphs for operator in subgraph.operators)
    if unknown := sorted({each.name for each in operators if kernels.is_users_own(each)}):
        notes.append(
            f"no scratch is known for the custom operator {', '.join(map(repr, unknown[:5]))};"
            " if it asks for some, the plan stays right but the arena may need more"
        )
    return walk.graph(), notes


def _arena_bytes(tensor: Tensor) -> int:
    """0 for a tensor that takes no room in the arena's head."""
    if tensor.has_data or tensor.is_variable:
        return 0
    if not tensor.item_bytes or min(tensor.shape, default=0) < 0:
        raise TraceError(
            f"the tensor {tensor.name!r}, {tensor.type} {list(tensor.shape)}, has no fixed size;"
            " convert the model with fixed shapes, and numbers for types"
        )
    if tensor.nbytes > MAX_TENSOR_BYTES:
        raise TraceError(f"the tensor {tensor.name!r} is larger than TFLite Micro's limit of 2 GiB")
    return round_up(tensor.nbytes, ALIGNMENT)


def _scratch_bytes(operator: Operator, kernel_set: str) -> list[int]:
    sizes = [round_up(size, ALIGNMENT) for size in scratch_sizes(operator, kernel_set) if size]
    if not all(0 < size <= MAX_TENSOR_BYTES for size in sizes):
        raise TraceError(f"{operator.name} needs scratch beyond TFLite Micro's limit of 2 GiB")
    return sizes


def _is_decoder(operator: Operator) -> bool:
    return operator.is_custom and operator.name == kernels.DECODE


def _decodes_for_next_only(subgraph: Subgraph) -> bool:
    """Whether each decoder feeds just the operator after it, as the compression tool has them."""
    operators = subgraph.operators
    decoded = {
        t: at for at, each in enumerate(operators) if _is_decoder(each) for t in each.outputs
    }
    for at, operator in enumerate(operators):
        inputs = operator.inputs.values()
        if any(decoded.get(tensor, at - 1) != at - 1 for tensor in inputs):
            return False
        if _is_decoder(operator) and (
            not all(tensor.has_data for tensor in inputs)
            or at + 1 == len(operators)
            or operators[at + 1].is_custom
            or operators[at + 1].name in kernels.BODIES
            or not set(operator.outputs) <= set(operators[at + 1].inputs.values())
        ):
            return False
    return decoded.keys().isdisjoint(subgraph.outputs)


def _request_order(model: Model, kernel_sets: Sequence[str]) -> dict[tuple[int, int], set[str]]:
    """States that keep the first requests for scratch ahead of each kernel that asserts them.

    They go by an operator's subgraph and position, which is also the order of the requests.
    """
    states: dict[tuple[int, int], set[str]] = defaultdict(set)
    for kernel_set in kernel_sets:
        first: list[tuple[int, int]] = []  # the operator of each such request
        for number, subgraph in enumerate(model.subgraphs):
            for position, operator in enumerate(subgraph.operators):
                title, place = title_of(operator, number, position), (number, position)
                with expecting_operands(title):
                    if asserts_earlier_requests(operator, kernel_set):
                        for earlier in first:
                            state = f"the scratch of {title}, after that of {earlier}"
                            states[earlier].add(state)
                            states[place].add(state)
                    first += [place] * len(scratch_sizes(operator, kernel_set))
                del first[ASSERTED_REQUESTS:]
    return states


class _Walk:
    def __init__(self, model: Model, kernel_sets: Sequence[str]) -> None:
        self._model = model
        self._kernel_sets = kernel_sets
        tensors = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
        operators = [each for subgraph in model.subgraphs for each in subgraph.operators]
        self._tensor_count = len(tensors)
        # A handle points into its operator, not into the arena; it is a value only to order steps.
        resources: dict[bytes, str] = {}
        self._handles = {
            tensor: resources.setdefault(operator.variable, f"resource {len(resources)}")
            for operator in operators
            if operator.name == "VAR_HANDLE" and not operator.is_custom
            for tensor in operator.outputs
        }
        values = [tensor for tensor in tensors if _arena_bytes(tensor)]
        self._names = dict(zip(values, made_unique([each.name for each in values]), strict=True))
        self._sizes = {name: _arena_bytes(tensor) for tensor, name in self._names.items()}
        # Nothing says that a custom kernel leaves its inputs alone, or that it does not give a
        # shape, at run time, to an output that has none.
        customs = [operator for operator in operators if operator.is_custom]
        self._unaliased = {t for each in customs for t in (*each.inputs.values(), *each.outputs)}
        self._late = self._values(
            tensor
            for operator in customs
            if not operator.name.startswith("Signal")  # the interpreter's own, with true scalars
            for tensor in operator.outputs
            if not tensor.shape
        )
        self._decoded = self._values(
            t for each in filter(_is_decoder, customs) for t in each.outputs
        )
        self._joins_decoders = all(map(_decodes_for_next_only, model.subgraphs))
        self._decoding_steps: set[int] = set()
        self._keeps_order = ORDER_METADATA in model.metadata
        self._request_order = _request_order(model, kernel_sets)
        self._steps: list[Step] = []
        self._operators: list[tuple[int, int] | None] = []  # of each step
        self._callers = [0]
        self._callees: dict[int, set[int]] = {0: set()}  # the bodies that run within each
        self._last_calls: dict[int, int] = {}  # the last step that runs each body again
        self._revisited = 0
        self.spans: dict[int, range] = {}  # the steps of each body

    def operators(self, number: int) -> None:
        decoded: list[str] | None = None
        for position, operator in enumerate(self._model.subgraphs[number].operators):
            if self._joins_decoders and _is_decoder(operator):
                decoded = self._values(operator.outputs)
                continue
            title = title_of(operator, number, position)
            with expecting_operands(title):
                step = self._step(title, operator, sorted(self._request_order[number, position]))
                if decoded is not None:
                    reads = [name for name in step.reads if name not in decoded]
                    step = replace(step, reads=reads, writes=[*step.writes, *decoded])
                    self._decoding_steps.add(len(self._steps))
                    decoded = None
                keys = () if operator.is_custom else kernels.BODIES.get(operator.name, ())
                bodies = [operator.options[key] for key in keys]
            self._add(replace(step, barrier=True) if bodies else step, (number, position))
            for body in bodies:
                self._call(title, body)
            if bodies:
                self._add(Step(f"{title} ends", [*step.reads, *step.writes], barrier=True))

    def graph(self) -> ModelGraph:
        main = self._model.subgraphs[0]
        inputs, outputs = self._values(main.inputs), self._values(main.outputs)
        read = {*outputs, *(name for step in self._steps for name in step.reads)}
        written = {*inputs, *(name for step in self._steps for name in step.writes)}
        external = set(self._values(self._handles))
        # The interpreter gives a moment of their own to the inputs and, before that, to the
        # tensors that nothing writes. Steps stand for those moments where they can matter.
        unwritten = [name for name in self._sizes if name not in written and name not in external]
        idle = [name for name in unwritten if name not in read]
        largest = max((self._sizes[name] for name in written - external), default=0)
        prelude = []
        if (
            idle != unwritten
            or sum(map(self._sizes.__getitem__, idle)) > largest
            or set(inputs) - read
        ):
            prelude.append(Step("tensors that nothing writes", writes=unwritten, barrier=True))
            prelude.append(Step("inputs", writes=inputs, barrier=True))
            inputs = []
        origin = Origin(
            self._model.data,
            self._tensor_count,
            {name: tensor.index for tensor, name in self._names.items()},
            frozenset((*self._late, *self._decoded, *idle)),
            (*[None] * len(prelude), *self._operators),
            self._kernel_sets[0],
            tuple((name, self._scratch(name, len(prelude))) for name in self._kernel_sets[1:]),
            frozenset(self._decoded),
            frozenset(len(prelude) + index for index in self._decoding_steps),
        )
        readonly = self._values(self._unaliased)
        steps = prelude + self._steps
        graph = ModelGraph(self._sizes, steps, inputs, outputs, readonly, external, origin)
        vars(graph)["model"] = self._model  # which spares it reading the file again
        return graph

    def _scratch(self, kernel_set: str, shift: int) -> tuple[Scratch, ...]:
        """What another kernel set asks for, when the steps are numbered from `shift`."""
        found: list[Scratch] = []
        for index, place in enumerate(self._operators):
            if place:
                number, position = place
                operator = self._model.subgraphs[number].operators[position]
                steps = shift + index, shift + self._last_calls.get(number, index)
                with expecting_operands(self._steps[index].name):
                    sizes = _scratch_bytes(operator, kernel_set)
                found += [(number, *steps, size) for size in sizes]
        return tuple(found)

    def _values(self, tensors: Iterable[Tensor]) -> list[str]:
        return list(dict.fromkeys(self._names[each] for each in tensors if each in self._names))

    def _add(self, step: Step, operator: tuple[int, int] | None = None) -> None:
        self._steps.append(step)
        self._operators.append(operator)

    def _step(self, title: str, operator: Operator, state: list[str]) -> Step:
        inputs = list(operator.inputs.values())
        operands = inputs + operator.outputs
        state += [f"tensor {tensor.index}" for tensor in operands if tensor.is_variable]
        state += [self._handles[each] for each in inputs if each in self._handles]
        # What a custom or unknown kernel touches, and which resource a passed handle is, is hidden.
        is_opaque = operator.is_custom or not operator.name
        handles = [tensor for tensor in operands if tensor.type == "RESOURCE"]
        if not is_opaque and operator.name in kernels.ON_RESOURCES:
            handles.append(operator.inputs[0])
        has_passed_handle = any(each not in self._handles for each in handles)
        overwritable, is_view = [], False
        if not is_opaque and operator.name in kernels.IN_PLACE:
            result = operator.outputs[0]
            overwritable = [
                t for t in inputs if t.shape == result.shape and self._may_alias(t, result)
            ]
        elif not is_opaque and operator.name in kernels.VIEWS:
            is_view = self._may_alias(operator.inputs[0], operator.outputs[0])
        return Step(
            title,
            self._values(inputs),
            self._values(operator.outputs),
            _scratch_bytes(operator, self._kernel_sets[0]) or 0,
            self._values(overwritable) or False,
            is_view,
            state=state,
            barrier=is_opaque or has_passed_handle or self._keeps_order,
        )

    def _may_alias(self, source: Tensor, result: Tensor) -> bool:
        return source.nbytes == result.nbytes and all(
            tensor in self._names and tensor not in self._unaliased and tensor not in self._handles
            for tensor in (source, result)
        )

    def _call(self, title: str, number: int) -> None:
        if not 0 <= number < len(self._model.subgraphs):
            raise TraceError(f"{title} runs subgraph {number}, which is missing; convert it again")
        if number in self._callers:
            raise TraceError(f"{title} runs subgraph {number} from within itself; no plan can")
        if len(self._callers) > MAX_NESTING:
            raise TraceError(f"{title} nests subgraphs deeper than the limit of {MAX_NESTING}")
        for caller in self._callers:
            self._callees[caller] |= {number, *self._callees.setdefault(number, set())}
        if number in self.spans:
            self._last_calls |= dict.fromkeys((number, *self._callees[number]), len(self._steps))
            self._add(Step(f"subgraph {number} runs again", self._revisit(number), barrier=True))
            return
        body, start = self._model.subgraphs[number], len(self._steps)
        self._add(Step(f"subgraph {number} starts", writes=self._values(body.inputs), barrier=True))
        self._callers.append(number)
        self.operators(number)
        self._callers.pop()
        self._add(Step(f"subgraph {number} ends", self._values(body.outputs), barrier=True))
        self.spans[number] = range(start, len(self._steps))

    def _revisit(self, number: int) -> list[str]:
        """All that a body touches. Each has one address, which it keeps from call to call."""
        touched: list[str] = []
        for index in self.spans[number]:
            step = self._steps[index]
            if step.scratch:
                scratch = [self._late_value(f"{step.name} scratch", n) for n in step.scratch_sizes]
                step = self._steps[index] = replace(
                    step, writes=[*step.writes, *scratch], scratch=0
                )
            touched += (*step.reads, *step.writes)
        self._revisited += len(touched) + len(self.spans[number])
        if self._revisited > MAX_REVISITED:
            raise TraceError(
                f"subgraphs that are called again have more than {MAX_REVISITED:,} operands in all"
            )
        return list(dict.fromkeys(touched))

    def _late_value(self, name: str, size: int) -> str:
        while name in self._sizes:
            name += "'"
        self._sizes[name] = size
        self._late.append(name)
        return name
