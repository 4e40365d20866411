"""Plan the memory of a CSV trace or an ONNX model."""

import argparse
import json
from typing import Any

from armalloc import planning
from armalloc.cli import _options
from armalloc.cli._console import NO_FIT, SUCCESS, complain, say, status_line
from armalloc.errors import PlanError, TraceError
from armalloc.planning import BlobPlan, Plan, Progress, Trace
from armalloc.planning._text import label, rounded_bytes

_PEAK_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a CSV trace, or a model whose name ends in .onnx")
    add("--capacity", type=_options.byte_count, metavar="SIZE", help="fit in this, such as 1MiB")
    add(
        "--time-limit",
        type=_options.seconds,
        metavar="SECONDS",
        help="search this long for a fit or, with no capacity, for the smallest plan",
    )
    add("--threads", type=int, metavar="N", help="threads to search on (default: all cores)")
    add("--seed", type=int, default=0, metavar="N", help="seed of the search (default: 0)")
    add("--blobs", action="store_true", help="share whole blobs instead of offsets in one arena")
    add(
        "--dim",
        type=_options.dimension,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the value of a model's symbolic dimension; repeat for each",
    )
    add("--output", "-o", metavar="CSV", help="save the plan")
    add("--plot", metavar="PICTURE", help="draw the plan, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    trace = planning.read_trace(args.file, dict(args.dim))
    try:
        result = _plan_blobs(trace, args.capacity) if args.blobs else _plan_offsets(trace, args)
    except PlanError as error:
        if args.json:
            failure = {"fits": False, "proven": error.proven, "error": str(error)}
            say(json.dumps(_facts(trace, args.capacity) | failure))
        complain(f"no fit: {error}")
        return NO_FIT
    if args.output is not None:
        result.save(args.output)
    if args.plot is not None and isinstance(result, Plan):
        result.plot(args.plot)
    if args.json:
        say(json.dumps(_facts(trace, args.capacity) | _outcome(result)))
    else:
        say(*_summary(result, args.capacity), *_peak(trace))
    return SUCCESS


def _check_options(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail, or destroy a file, after a long search."""
    if args.blobs and (args.plot is not None or args.time_limit is not None):
        raise TraceError("--plot and --time-limit are for offset plans; drop them or --blobs")
    dims = dict(args.dim)
    for name, value in args.dim:
        if dims[name] != value:
            raise TraceError(f"--dim gives {name!r} both {value} and {dims[name]}; keep one")
    _options.check_outputs({"--output": args.output, "--plot": args.plot}, {"the input": args.file})


def _plan_offsets(trace: Trace, args: argparse.Namespace) -> Plan:
    status = f"planning {len(trace):,} buffers"

    def note(progress: Progress) -> None:
        nonlocal status
        status = f"best {progress.size:,} bytes, {_excess(progress)}"
        if args.capacity is not None:
            status += f"; capacity {args.capacity:,}"

    with status_line(lambda: status):
        return planning.plan(
            trace,
            capacity=args.capacity,
            time_limit=args.time_limit,
            threads=args.threads,
            seed=args.seed,
            progress=note,
        )


def _plan_blobs(trace: Trace, capacity: int | None) -> BlobPlan:
    with status_line(lambda: f"planning {len(trace):,} buffers"):
        blobs = planning.plan_blobs(trace)
    if capacity is not None and blobs.size > capacity:
        raise PlanError(
            f"the blobs take {blobs.size:,} bytes, more than the capacity of {capacity:,};"
            " a plan without --blobs may be smaller",
            proven=blobs.lower_bound > capacity and not trace.has_gaps,
        )
    return blobs


def _excess(result: Plan | BlobPlan | Progress) -> str:
    extra = result.size - result.lower_bound
    if not extra:
        return "at the bound"
    share = extra / max(result.lower_bound, 1)
    return f"{share:.2%} above the bound" if share >= 1e-4 else f"{extra:,} B above the bound"


def _facts(trace: Trace, capacity: int | None) -> dict[str, Any]:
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


def _outcome(result: Plan | BlobPlan) -> dict[str, Any]:
    return {
        "fits": True,
        "size": result.size,
        "lower_bound": result.lower_bound,
        "optimal": result.optimal,
    } | ({"blob_sizes": result.sizes.tolist()} if isinstance(result, BlobPlan) else {})


def _summary(result: Plan | BlobPlan, capacity: int | None) -> list[str]:
    trace = result.trace
    sizes = {
        "without reuse": trace.total_bytes,
        "plan": result.size,
        "lower bound": result.lower_bound,
    } | ({} if capacity is None else {"capacity": capacity})
    width = len(f"{max(sizes.values()):,}")
    rows = {"buffers": f"{len(trace):>{width},}"}
    if isinstance(result, BlobPlan):
        rows["blobs"] = f"{len(result.sizes):>{width},}"
    for name, size in sizes.items():
        rows[name] = f"{size:>{width},} bytes  {rounded_bytes(size):>11}"
    if result.optimal:
        rows["optimal"] = "yes"
    elif trace.has_gaps:
        rows["optimal"] = "not proven: gaps are treated as live"
    else:
        rows["optimal"] = f"not proven: {_excess(result)}"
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
