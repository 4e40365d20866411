"""What each step needs, in the terms in which orders are compared: other steps, and bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from armalloc.planning._graphs.buffers import (
    Aliasing,
    inplace_targets,
    place_views,
    protected_owners,
)
from armalloc.planning._graphs.graph import Graph


@dataclass(slots=True)
class Demand:
    """Steps and buffers are numbers here. A buffer is born at its first user, or before all."""

    after: list[int]  # the steps that must have run
    born: int = 0  # bytes of the buffers that it starts
    scratch: int = 0
    uses: list[int] = field(default_factory=list)  # the buffers that it reads or writes
    replaces: list[int] = field(default_factory=list)  # any one, if it is that one's last user


@dataclass
class Demands:
    steps: list[Demand]
    sizes: list[int]  # of each buffer
    users: list[int]  # how many steps use each; an output has one more, so it never ends
    at_start: int  # bytes of the inputs that are needed

    def profile(self, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """The bytes that are live before each step of `order`, and while it runs."""
        sizes, waiting, live = self.sizes, self.users.copy(), self.at_start
        before, during = [], []
        for index in order:
            step = self.steps[index]
            before.append(live)
            live += step.born
            spared = max((sizes[each] for each in step.replaces if waiting[each] == 1), default=0)
            during.append(live + step.scratch - spared)
            for buffer in step.uses:
                waiting[buffer] -= 1
                if not waiting[buffer]:
                    live -= sizes[buffer]
        return before, during

    def largest_step(self) -> int:
        """The most bytes that one step needs by itself. No order needs fewer."""
        sizes = self.sizes
        return max(
            (
                step.scratch
                + sum(sizes[buffer] for buffer in step.uses)
                - (sizes[step.replaces[0]] if step.replaces else 0)
                for step in self.steps
            ),
            default=0,
        )


def demands_of(graph: Graph, aliasing: Aliasing) -> Demands:
    places = place_views(graph, aliasing.views, aliasing.partial_views)
    protected = protected_owners(graph, places)
    owners = [name for name in places if places[name].owner == name and name not in graph.external]
    number = {owner: index for index, owner in enumerate(owners)}
    users = [0] * len(owners)
    steps = [Demand(after) for after in _dependencies(graph)]
    for step, demand in zip(graph.steps, steps, strict=True):
        touched = dict.fromkeys(places[name].owner for name in (*step.reads, *step.writes))
        demand.uses = [number[owner] for owner in touched if owner in number]
        demand.born = sum(graph.sizes[name] for name in step.writes if name in number)
        demand.scratch = sum(step.scratch_sizes)
        if aliasing.inplace:
            targets = inplace_targets(graph, step, places)
            demand.replaces = [number[owner] for owner in targets if owner not in protected]
        for buffer in demand.uses:
            users[buffer] += 1
    for owner in {places[name].owner for name in graph.outputs} & number.keys():
        users[number[owner]] += 1
    inputs = (name for name in graph.inputs if name in number and users[number[name]])
    at_start = sum(graph.sizes[name] for name in inputs)
    return Demands(steps, [graph.sizes[owner] for owner in owners], users, at_start)


def _dependencies(graph: Graph) -> list[list[int]]:
    """For each step: those that write what it reads, last had its state, or share a barrier."""
    writer: dict[str, int] = {}
    last_on_state: dict[str, int] = {}
    barrier = -1
    dependencies = []
    for index, step in enumerate(graph.steps):
        after = {writer.get(name, -1) for name in step.reads}
        after.update(last_on_state.get(state, -1) for state in step.state)
        after.add(barrier)
        if step.barrier:
            after.update(range(barrier + 1, index))
            barrier = index
        dependencies.append(sorted(after - {-1}))
        writer.update(dict.fromkeys(step.writes, index))
        last_on_state.update(dict.fromkeys(step.state, index))
    return dependencies
