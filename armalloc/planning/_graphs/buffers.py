"""From a graph to a trace: which values share a buffer, and how long each buffer lives.

This is the only place that derives aliases and lifetimes. `plan_graph` uses it, and so does
whoever wants another kind of plan::

    buffers = assign_buffers(graph, inplace=True, views=True)
    plan = plan_blobs(buffers.trace)             # or plan(...): one row for each buffer
    owner, offset = buffers.places["y"]          # y lies `offset` bytes into the memory of `owner`
    row = buffers.rows.get(owner)                # its row of the trace; None if it is external
    rows = buffers.scratch_rows[k]               # those of the scratch of graph.steps[k]

A value's *owner* is the first value in its buffer, which also gives the buffer its size. A value
that owns itself has memory of its own. So a view step whose output owns itself must copy: that
happens where views are off, where the view would be misaligned, and where it is external.

The step at position k of the order runs at time k. A buffer lives from the step that writes its
owner to the last step that touches any value in it. Inputs are born at 0, and outputs last to the
end. Rows are the inputs and then, step by step, the writes and the scratch. A row's id is the
names of its values, joined by " = ", so reports and pictures show the aliases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from armalloc._text import made_unique
from armalloc.planning._graphs.step import Step
from armalloc.planning._trace import Trace

if TYPE_CHECKING:
    from armalloc.planning._graphs.graph import Graph

_MOST_NAMES = 8  # in the id of a row


class Place(NamedTuple):
    owner: str
    offset: int


class Aliasing(NamedTuple):
    """The options of `assign_buffers`."""

    inplace: bool
    views: bool
    partial_views: bool


@dataclass(frozen=True)
class Buffers:
    trace: Trace
    places: dict[str, Place]  # of every value, external ones too
    rows: dict[str, int]  # of each owner that is not external
    scratch_rows: list[range]  # for each step, as the graph lists them


def assign_buffers(
    graph: "Graph",
    order: Sequence[int] | None = None,
    *,
    inplace: bool = False,
    views: bool = False,
    partial_views: bool = True,
) -> Buffers:
    """The buffers of `graph`, when its steps run in `order`: by default, as they are listed.

    A view of a part keeps all of its source alive, so it can cost more than the copy that it
    spares; `partial_views` says whether `views` covers those.
    """
    order = range(len(graph.steps)) if order is None else order
    steps = [graph.steps[index] for index in order]
    places = place_views(graph, views, partial_views)
    last_use = _last_uses(graph, steps, places)
    if inplace:
        places = _work_in_place(graph, steps, places, last_use)
        last_use = _last_uses(graph, steps, places)
    return _tabulate(graph, order, places, last_use)


def place_views(graph: "Graph", views: bool, partial_views: bool) -> dict[str, Place]:
    """Each value's place with views alone, which no order of the steps changes."""
    places = {name: Place(name, 0) for name in (*graph.inputs, *sorted(graph.external))}
    for step in graph.steps:
        for name in step.writes:
            places[name] = Place(name, 0)
        if not (views and step.view):
            continue
        source, view = step.reads[0], step.writes[0]
        owner, offset = places[source]
        offset += step.view_offset
        if (
            view not in graph.external
            and (partial_views or graph.sizes[view] == graph.sizes[source])
            and offset % graph.alignment_of(view) == 0
            # The plan can raise the alignment of its own buffers only.
            and not (
                owner in graph.external and graph.alignment_of(owner) % graph.alignment_of(view)
            )
        ):
            places[view] = Place(owner, offset)
    return places


def protected_owners(graph: "Graph", places: dict[str, Place]) -> set[str]:
    """The owners whose bytes no step may overwrite."""
    kept = (*graph.outputs, *graph.readonly, *graph.external)
    return {places[name].owner for name in kept if name in places}


def inplace_targets(graph: "Graph", step: Step, places: dict[str, Place]) -> list[str]:
    """The owners that `step` could overwrite, if they are not protected and it reads them last.

    Each of its inputs within such an owner must fill it, and be one that the step may overwrite.
    """
    if not (overwritable := set(step.overwritable)) or step.writes[0] in graph.external:
        return []
    sizes = graph.sizes
    size = sizes[step.writes[0]]
    suits: dict[str, bool] = {}
    for name in step.reads:
        owner = places[name].owner
        fills = sizes[name] == sizes[owner] == size
        suits[owner] = suits.get(owner, True) and fills and name in overwritable
    return [owner for owner in suits if suits[owner]]


def _last_uses(graph: "Graph", steps: list[Step], places: dict[str, Place]) -> dict[str, int]:
    """The last time at which each owner's bytes are needed."""
    last_use = dict.fromkeys(graph.inputs, 0)
    for time, step in enumerate(steps):
        for name in (*step.reads, *step.writes):
            last_use[places[name].owner] = time
    for name in graph.outputs:
        last_use[places[name].owner] = max(len(steps) - 1, 0)
    return last_use


def _work_in_place(
    graph: "Graph", steps: list[Step], places: dict[str, Place], last_use: dict[str, int]
) -> dict[str, Place]:
    protected = protected_owners(graph, places)
    moved: dict[str, str] = {}  # from an owner to the earlier one whose buffer it takes over
    for time, step in enumerate(steps):
        for target in inplace_targets(graph, step, places):
            if last_use[target] == time and target not in protected:
                moved[step.writes[0]] = moved.get(target, target)
                break
    return {name: Place(moved.get(owner, owner), at) for name, (owner, at) in places.items()}


def _tabulate(
    graph: "Graph", order: Sequence[int], places: dict[str, Place], last_use: dict[str, int]
) -> Buffers:
    lower: list[int] = []
    upper: list[int] = []
    sizes: list[int] = []
    alignments: list[int] = []
    names: list[list[str]] = []
    rows: dict[str, int] = {}
    scratch_rows = [range(0)] * len(graph.steps)

    def add_row(name: str, first: int, last: int, size: int, alignment: int) -> None:
        names.append([name])
        lower.append(first)
        upper.append(last + 1)
        sizes.append(size)
        alignments.append(alignment)

    def add_value(name: str, time: int) -> None:
        owner, offset = places[name]
        if owner in graph.external:
            return
        if owner == name:
            rows[name] = len(names)
            add_row(name, time, last_use[name], graph.sizes[name], graph.alignment_of(name))
        else:
            row = rows[owner]
            names[row].append(f"{name}@{offset}" if offset else name)
            alignments[row] = math.lcm(alignments[row], graph.alignment_of(name))

    for name in graph.inputs:
        add_value(name, 0)
    for time, index in enumerate(order):
        step = graph.steps[index]
        for name in step.writes:
            add_value(name, time)
        if scratch := step.scratch_sizes:
            scratch_rows[index] = range(len(names), len(names) + len(scratch))
            for size in scratch:
                add_row(f"{step.name} scratch", time, time, size, graph.common_alignment)
    alone = (row for row in rows.values() if len(names[row]) == 1)
    ids = made_unique([_row_id(each) for each in names], alone)
    trace = Trace(np.array(lower), np.array(upper), np.array(sizes), alignments, ids)
    return Buffers(trace, places, rows, scratch_rows)


def _row_id(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 2], "...", names[-1]]
    return " = ".join(names)
