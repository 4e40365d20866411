"""The check of a graph's plan. It shares no code with the passes, so they cannot share a fault.

It is told only the order and the addresses, and works out from them what would happen: a view
that lies on its source writes nothing, and every other output is a write. Each write must stay
intact until its last reader, or until that reader overwrites it in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from armalloc.errors import PlanError
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.step import Step
from armalloc.planning._trace import Trace
from armalloc.planning._validate import validate


@dataclass(slots=True)
class _Write:
    """Bytes that must hold from `start` to just before `end`. Inputs are written at time 0."""

    name: str
    offset: int
    size: int
    start: int
    end: int
    readonly: bool = False
    replaced_by: str | None = None


def check_plan(
    graph: Graph,
    order: Sequence[int],
    offsets: Mapping[str, int],
    scratch_offsets: Sequence[Sequence[int]],
    aliasing: bool,
) -> None:
    """Raise `PlanError` unless running the steps in `order`, at these addresses, is sound.

    `scratch_offsets` follows `order`. External values, and views that lie on them, have no offset.
    """
    _check_order(graph, order)
    writes: list[_Write] = []
    content: dict[str, _Write | None] = dict.fromkeys(graph.external)

    def write(name: str, time: int) -> None:
        if name in graph.external:
            return
        if name not in offsets:
            raise PlanError(f"{name!r} has no offset")
        writes.append(_Write(name, offsets[name], graph.sizes[name], time, time + 1))
        content[name] = writes[-1]

    def read(name: str, time: int) -> None:
        if source := content[name]:
            if source.replaced_by is not None:
                raise PlanError(f"{name!r} is still needed when {source.replaced_by!r} replaces it")
            source.end = time + 1

    def note_readonly(names: Sequence[str]) -> None:
        for name in graph.readonly.intersection(names):
            if source := content[name]:
                source.readonly = True

    for name in graph.inputs:
        write(name, 0)
    note_readonly(graph.inputs)
    for time, (index, scratch) in enumerate(zip(order, scratch_offsets, strict=True), 1):
        step = graph.steps[index]
        for name in step.reads:
            read(name, time)
        for position, name in enumerate(step.writes):
            if aliasing and position == 0 and _lies_on_its_source(graph, step, offsets):
                # An empty view may lie there by chance, and needs none of the source.
                content[name] = content[step.reads[0]] if graph.sizes[name] else None
            else:
                write(name, time)
        note_readonly(step.writes)
        if aliasing and step.inplace and step.writes and not step.view:
            _replace_input(graph, step, time, content)
        for offset, size in zip(scratch, step.scratch_sizes, strict=True):
            if offset % graph.common_alignment:
                raise PlanError(f"the scratch of {step.name!r}, at {offset}, is misaligned")
            writes.append(_Write(f"{step.name} scratch", offset, size, time, time + 1))
    for name in graph.outputs:
        read(name, len(order) + 1)
    for name, offset in offsets.items():
        if offset % graph.alignment_of(name):
            raise PlanError(f"{name!r}, at {offset}, is misaligned")
    _check_apart(writes)


def _check_order(graph: Graph, order: Sequence[int]) -> None:
    if sorted(order) != list(range(len(graph.steps))):
        raise PlanError("the order does not run each step once")
    written = {name for step in graph.steps for name in step.writes}
    ready = {*graph.inputs, *(graph.external - written)}
    last_on_state: dict[str, int] = {}
    latest = -1
    for position, index in enumerate(order):
        step = graph.steps[index]
        for name in step.reads:
            if name not in ready:
                raise PlanError(f"step {step.name!r} runs before {name!r} is written")
        ready.update(step.writes)
        for state in step.state:
            if last_on_state.get(state, -1) > index:
                raise PlanError(f"step {step.name!r} runs out of order on the state {state!r}")
            last_on_state[state] = index
        latest = max(latest, index)
        if step.barrier and not position == index == latest:
            raise PlanError(f"a step has moved across the barrier {step.name!r}")


def _lies_on_its_source(graph: Graph, step: Step, offsets: Mapping[str, int]) -> bool:
    if not step.view or step.writes[0] in graph.external:
        return False
    source = offsets.get(step.reads[0])
    return offsets.get(step.writes[0]) == (None if source is None else source + step.view_offset)


def _replace_input(graph: Graph, step: Step, time: int, content: dict[str, _Write | None]) -> None:
    """If the first output lies exactly on an input, as the step allows, that input ends here."""
    new = content[step.writes[0]]
    if new is None or not new.size:
        return
    allowed = set(step.reads if isinstance(step.inplace, bool) else step.inplace)
    for name in step.reads:
        old = content[name]
        if old is None or (old.offset, old.size) != (new.offset, new.size):
            continue
        if old.readonly or name not in allowed or graph.sizes[name] != new.size:
            raise PlanError(f"step {step.name!r} may not write {new.name!r} over {name!r}")
        old.end, old.replaced_by = time, new.name


def _check_apart(writes: list[_Write]) -> None:
    trace = Trace(
        [each.start for each in writes],
        [each.end for each in writes],
        [each.size for each in writes],
        ids=[f"{each.name} (write {number})" for number, each in enumerate(writes)],
    )
    validate(trace, [each.offset for each in writes])
