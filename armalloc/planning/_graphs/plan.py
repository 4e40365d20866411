"""What `plan_graph` returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from armalloc.planning import _exports
from armalloc.planning._graphs.buffers import Buffers
from armalloc.planning._graphs.graph import Graph
from armalloc.planning._graphs.step import Step
from armalloc.planning._plans import Plan
from armalloc.planning._trace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class GraphPlan:
    """What `plan_graph` returns: an offset for each value of ``graph``.

    The offsets hold only if the steps run in ``order``, which indexes ``graph.steps``.
    ``buffer_plan`` is the `Plan` of the buffers in which the values lie.
    """

    graph: Graph
    order: Sequence[int]
    buffer_plan: Plan
    _buffers: Buffers
    _sizes: Mapping[str, int]  # as written, and then as each option that was given is added

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphPlan, (self.graph, self.order, self.buffer_plan, self._buffers, self._sizes)

    def __repr__(self) -> str:
        return f"<GraphPlan of {len(self.order):,} steps in {self.size:,} bytes>"

    @property
    def trace(self) -> Trace:
        """The buffers that were planned. Values that alias are one buffer."""
        return self.buffer_plan.trace

    @property
    def size(self) -> int:
        """The bytes that the plan needs."""
        return self.buffer_plan.size

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once, in this order and with these aliases."""
        return self.buffer_plan.lower_bound

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no plan with these options is smaller."""
        return self.buffer_plan.optimal

    @property
    def size_as_written(self) -> int:
        """The bytes that the plan would need with neither option."""
        return self._sizes["as written"]

    @property
    def savings(self) -> dict[str, int]:
        """The bytes that each option saved, if it was given: "inplace", and then "reorder"."""
        stages = pairwise(self._sizes.items())
        return {option: before - after for (_, before), (option, after) in stages}

    @cached_property
    def steps(self) -> Sequence[Step]:
        """The steps, in the order to run them."""
        return tuple(self.graph.steps[index] for index in self.order)

    @cached_property
    def offsets(self) -> Mapping[str, int]:
        """Each value's offset. External values, and the views that lie on them, have none."""
        starts, rows = self.buffer_plan.offsets.tolist(), self._buffers.rows
        places = self._buffers.places.items()
        return MappingProxyType(
            {name: starts[rows[owner]] + at for name, (owner, at) in places if owner in rows}
        )

    @cached_property
    def scratch_offsets(self) -> Sequence[Sequence[int]]:
        """For each of ``steps``, the offsets of its scratch buffers."""
        starts, rows = self.buffer_plan.offsets.tolist(), self._buffers.scratch_rows
        return tuple(tuple(starts[rows[index].start : rows[index].stop]) for index in self.order)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan, by the suffix: into its TFLite model, as a C header, a picture or CSV."""
        _exports.save(self, path)

    def plot(
        self, path: str | os.PathLike[str] | None = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Draw time against address, on ``ax`` if given, and save it if given a ``path``."""
        return _exports.plot(self, path, ax)
