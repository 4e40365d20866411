"""What the command `plan` prints, as text and as JSON."""

from typing import Any

from armalloc._text import label, rounded_bytes
from armalloc.cli._arena_report import ArenaReport
from armalloc.planning import BlobPlan, GraphPlan, Plan, Progress, Trace

Result = Plan | BlobPlan | GraphPlan

_PEAK_ROWS = 10


def as_text(result: Result, capacity: int | None, arena: ArenaReport | None) -> list[str]:
    summary = _summary(result, capacity, arena)
    return summary + _peak(result.trace) + (arena.as_text(capacity) if arena else [])


def as_json(result: Result, capacity: int | None, arena: ArenaReport | None) -> dict[str, Any]:
    fields = facts(result.trace, capacity) | {
        "total_bytes": _total_bytes(result),
        "fits": True,
        "size": result.size,
        "lower_bound": result.lower_bound,
        "optimal": result.optimal,
    }
    if isinstance(result, BlobPlan):
        fields["blob_sizes"] = result.sizes.tolist()
    if isinstance(result, GraphPlan) and result.savings:
        fields["size_as_written"] = result.size_as_written
        fields["savings"] = result.savings
        fields["steps"] = [step.name for step in result.steps]
        fields["offsets"] = dict(result.offsets)
    if arena:
        fields |= arena.as_json()
        fields["optimal"] = result.optimal and not arena.tiling
    return fields


def excess(result: Result | Progress) -> str:
    extra = result.size - result.lower_bound
    if not extra:
        return "at the bound"
    share = extra / max(result.lower_bound, 1)
    return f"{share:.2%} above the bound" if share >= 1e-4 else f"{extra:,} B above the bound"


def facts(trace: Trace, capacity: int | None) -> dict[str, Any]:
    return {
        "buffers": len(trace),
        "total_bytes": trace.total_bytes,
        "lower_bound": trace.lower_bound,
        "capacity": capacity,
        "gaps_treated_as_live": trace.has_gaps,
        "peak_buffers": [
            {"id": trace.ids[row], "size": int(trace.size[row])} for row in trace.peak_buffers()
        ],
    }


def _total_bytes(result: Result) -> int:
    """With no reuse, and so with no aliases either."""
    return (result.graph.trace if isinstance(result, GraphPlan) else result.trace).total_bytes


def _summary(result: Result, capacity: int | None, arena: ArenaReport | None) -> list[str]:
    trace = result.trace
    sizes = {"without reuse": _total_bytes(result)}
    if arena:
        sizes["unplanned"] = arena.unplanned.head
    if isinstance(result, GraphPlan) and result.savings:
        sizes["as written"] = result.size_as_written
        sizes |= {f"{option} saves": size for option, size in result.savings.items()}
    sizes |= {"plan": result.size, "lower bound": result.lower_bound}
    if capacity is not None and not arena:  # a model's capacity is for its whole arena
        sizes["capacity"] = capacity
    width = len(f"{max(sizes.values()):,}")
    rows = {"buffers": f"{len(trace):>{width},}"}
    if isinstance(result, BlobPlan):
        rows["blobs"] = f"{len(result.sizes):>{width},}"
    for name, size in sizes.items():
        rows[name] = f"{size:>{width},} bytes  {rounded_bytes(size):>11}"
    if arena and arena.tiling:
        rows["optimal"] = "not proven: other strips may need less"
    elif result.optimal:
        rows["optimal"] = "yes"
    elif trace.has_gaps:
        rows["optimal"] = "not proven: gaps are treated as live"
    elif result.size == result.lower_bound:
        rows["optimal"] = "not proven: at the bound of this order and these aliases"
    else:
        rows["optimal"] = f"not proven: {excess(result)}"
    return [f"{name:<15}{text}" for name, text in rows.items()]


def _peak(trace: Trace) -> list[str]:
    rows = trace.peak_buffers()
    if not len(rows):
        return []
    sizes = trace.size[rows]
    listed = [(sizes[at], label(trace.ids[row], 72)) for at, row in enumerate(rows[:_PEAK_ROWS])]
    if len(rows) > _PEAK_ROWS:
        listed.append((sizes[_PEAK_ROWS:].sum(), f"in {len(rows) - _PEAK_ROWS:,} more"))
    width = len(f"{max(size for size, _ in listed):,}")
    heading = f"live at the peak (time {trace.lower[rows].max()}):"
    return ["", heading, *(f"  {size:>{width},} bytes  {name}" for size, name in listed)]
