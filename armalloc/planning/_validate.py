"""The check of a plan. It shares no code with the solvers, so that they cannot share a fault."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from armalloc._checks import checked_instance, checked_integer
from armalloc.errors import PlanError
from armalloc.planning._collisions import first_collision
from armalloc.planning._trace import Trace, integer_column


def validate(trace: Trace, offsets: ArrayLike, capacity: int | None = None) -> None:
    """Raise `PlanError` unless `offsets` is a sound plan for `trace`, within any `capacity`.

    It finds collisions, misaligned offsets and fixed buffers that moved, and names the buffers. The
    offsets may come from any planner: this shares no code with the solvers.
    """
    checked_instance(trace, Trace, "trace")
    start = integer_column("offsets", offsets, len(trace), lambda index: trace.ids[index])
    end = start + trace.size

    def refuse(wrong: NDArray[np.bool_], fault: str) -> None:
        if np.count_nonzero(wrong):
            i = int(wrong.argmax())
            fault = fault.format(end=end[i], alignment=trace.alignment[i], fixed=trace.fixed[i])
            raise PlanError(f"buffer {trace.ids[i]!r} at offset {start[i]} {fault}")

    refuse(start < 0, "lies below 0")
    refuse(end < start, "ends beyond what 64 bits can address")
    refuse(start % trace.alignment != 0, "is not at a multiple of its alignment, {alignment}")
    refuse((trace.fixed >= 0) & (start != trace.fixed), "is fixed at offset {fixed}")
    if capacity is not None:
        capacity = checked_integer(capacity, "capacity")
        refuse(end > capacity, f"ends at {{end}}, beyond the capacity of {capacity}")

    births, deaths = np.argsort(trace.lower, kind="stable"), np.argsort(trace.upper)
    if pair := first_collision(trace.lower, trace.upper, start, end, births, deaths):
        a, b = sorted(pair)
        raise PlanError(
            f"buffers {trace.ids[a]!r} and {trace.ids[b]!r} collide: both are live at time"
            f" {max(trace.lower[a], trace.lower[b])}, in bytes [{start[a]}, {end[a]}) and"
            f" [{start[b]}, {end[b]}); move one of them"
        )
