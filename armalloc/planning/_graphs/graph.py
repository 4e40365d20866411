"""The planning problem with its reasons: which step writes each value, and which steps read it."""

import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NoReturn

from armalloc._checks import checked_count, checked_instance, checked_integer
from armalloc.errors import TraceError
from armalloc.planning._graphs.buffers import Buffers, assign_buffers
from armalloc.planning._graphs.step import Step, checked_names
from armalloc.planning._plans import Plan
from armalloc.planning._trace import Trace

_LONGEST_CYCLE_SHOWN = 8


class Graph:
    """Values with their ``sizes`` in bytes, and the ``steps`` that make them, in a running order.

    ``inputs`` are there before the first step, and ``outputs`` are kept after the last. Each other
    value is written by exactly one step. ``alignment`` is one positive integer, or a mapping from
    values to theirs: then the others have 1, and scratch suits them all.

    No step works in place on a ``readonly`` value. An ``external`` one, such as a constant, is
    read-only too, has memory outside the plan, and needs no step to write it.

    A graph is immutable.
    """

    sizes: Mapping[str, int]
    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    alignment: int | Mapping[str, int]
    readonly: frozenset[str]
    external: frozenset[str]

    def __init__(
        self,
        sizes: Mapping[str, int],
        steps: Iterable[Step],
        inputs: Iterable[str] = (),
        outputs: Iterable[str] = (),
        alignment: int | Mapping[str, int] = 1,
        *,
        readonly: Iterable[str] = (),
        external: Iterable[str] = (),
    ) -> None:
        checked_names(checked_instance(sizes, Mapping, "sizes"), "the keys of sizes")
        checked_instance(steps, Iterable, "steps")
        vars(self).clear()
        vars(self).update(
            sizes=MappingProxyType(
                {name: checked_count(sizes[name], f"the size of {name!r}") for name in sizes}
            ),
            steps=tuple(checked_instance(step, Step, "each step") for step in steps),
            inputs=tuple(dict.fromkeys(checked_names(inputs, "inputs"))),
            outputs=tuple(dict.fromkeys(checked_names(outputs, "outputs"))),
            alignment=_checked_alignment(alignment),
            readonly=frozenset(checked_names(readonly, "readonly")),
            external=frozenset(checked_names(external, "external")),
        )
        _check_names(self)
        _check_flow(self)
        _check_views(self)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.steps):,} steps and {len(self.sizes):,} values>"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Graph is immutable; make a new one")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(Graph, readonly=self.readonly, external=self.external)
        alignment = self.alignment if isinstance(self.alignment, int) else dict(self.alignment)
        return make, (dict(self.sizes), self.steps, self.inputs, self.outputs, alignment)

    @cached_property
    def trace(self) -> Trace:
        """The lifetimes as written, with no aliases. Step ``k`` runs at time ``k``."""
        return assign_buffers(self).trace

    def alignment_of(self, name: str) -> int:
        """What the offset of a value must be a multiple of."""
        return self.alignment if isinstance(self.alignment, int) else self.alignment.get(name, 1)

    @cached_property
    def common_alignment(self) -> int:
        """The least alignment that suits every value. Scratch has it, and the arena needs it."""
        if isinstance(self.alignment, int):
            return self.alignment
        return math.lcm(*set(self.alignment.values()))

    def _place(
        self, order: Sequence[int], buffers: Buffers, search: Callable[[Trace], Plan] | None
    ) -> tuple[Plan, bool] | None:
        """For a graph whose runtime places some buffers itself: a plan, and whether it will do.

        The plan comes from `search`, or else is a quick one. The written order always does.
        """
        return None


def _checked_alignment(alignment: object) -> int | Mapping[str, int]:
    if not isinstance(alignment, Mapping):
        return checked_integer(alignment, "alignment", 1)
    return MappingProxyType(
        {
            name: checked_integer(alignment[name], f"the alignment of {name!r}", 1)
            for name in alignment
        }
    )


def _check_names(graph: Graph) -> None:
    sizes = graph.sizes
    lists: dict[str, Iterable[str]] = {
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "readonly": sorted(graph.readonly),
        "external": sorted(graph.external),
        "alignment": () if isinstance(graph.alignment, int) else graph.alignment,
    }
    for what, names in lists.items():
        for name in names:
            if name not in sizes:
                raise TraceError(f"{name!r}, in {what}, is unknown; give it a size")
    for step in graph.steps:
        for name in (*step.reads, *step.writes):
            if name not in sizes:
                raise TraceError(f"{name!r}, in step {step.name!r}, is unknown; give it a size")


def _check_flow(graph: Graph) -> None:
    """Each value is written once, and before it is read."""
    steps = graph.steps
    writer = dict.fromkeys(graph.inputs, -1)
    for index, step in enumerate(steps):
        for name in step.writes:
            if name in writer:
                first = "as an input" if writer[name] < 0 else f"by {steps[writer[name]].name!r}"
                raise TraceError(
                    f"{name!r} is written twice, {first} and by {step.name!r};"
                    " give each result a name of its own"
                )
            writer[name] = index
    writer = dict.fromkeys(graph.external, -1) | writer
    for name in graph.outputs:
        if name not in writer:
            raise TraceError(f"the output {name!r} is no input, and no step writes it")
    for index, step in enumerate(steps):
        for name in step.reads:
            if name not in writer:
                raise TraceError(
                    f"step {step.name!r} reads {name!r}, which is no input, and no step writes it"
                )
            if writer[name] >= index:
                _refuse_cycle(steps)
                raise TraceError(
                    f"step {step.name!r} reads {name!r} before {steps[writer[name]].name!r} writes"
                    " it; list the steps in an order in which they can run"
                )


def _refuse_cycle(steps: Sequence[Step]) -> None:
    # A step's index stands between its reads and its writes, which keeps the edges few.
    needs: dict[str | int, Iterable[str | int]] = {}
    for index, step in enumerate(steps):
        needs[index] = step.reads
        needs.update(dict.fromkeys(step.writes, (index,)))
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        links = [
            repr(link) if isinstance(link, str) else f"step {steps[link].name!r}"
            for link in error.args[1]
        ]
        links[2 * _LONGEST_CYCLE_SHOWN : -1] = ["..."] * (len(links) > 2 * _LONGEST_CYCLE_SHOWN + 1)
        raise TraceError(f"the graph has a cycle: {' -> '.join(links)}") from None


def _check_views(graph: Graph) -> None:
    for step in graph.steps:
        if step.view:
            source, view = step.reads[0], step.writes[0]
            if (end := step.view_offset + graph.sizes[view]) > graph.sizes[source]:
                raise TraceError(
                    f"step {step.name!r}: the view {view!r} ends at byte {end:,} of {source!r},"
                    f" which has {graph.sizes[source]:,}"
                )
