"""Plan the memory of a CSV trace, or of an ONNX or TensorFlow Lite model."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

from armalloc import planning
from armalloc.cli import _options, _plan_report
from armalloc.cli._arena_report import ArenaReport
from armalloc.cli._console import NO_FIT, SUCCESS, complain, say, status_line
from armalloc.errors import PlanError, TraceError
from armalloc.planning import BlobPlan, Graph, GraphPlan, Plan, Progress, Trace
from armalloc.planning._disk import descriptor_of
from armalloc.planning._formats.suffixes import has_unknown_suffix, names_tflite, writer_for
from armalloc.planning._formats.tflite.arena import ModelGraph
from armalloc.planning._formats.tflite.footprint import deploy, footprint_of
from armalloc.planning._formats.tflite.kernels import KERNEL_SETS
from armalloc.planning.files import read_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a CSV trace, or a model whose name ends in .onnx or .tflite")
    add(
        "--inplace", action="store_true", help="let a model's in-place steps and views share memory"
    )
    add("--reorder", action="store_true", help="let a model's steps run in a better order")
    add(
        "--kernels",
        choices=KERNEL_SETS,
        help="those that TFLite Micro is built with (default: the plan suits all three)",
    )
    add("--tile", action="store_true", help="run a TFLite model's largest layers in strips")
    add(
        "--capacity",
        type=_options.byte_count,
        metavar="SIZE",
        help="fit in this, such as 1MiB; for a TFLite model, the whole arena must",
    )
    add(
        "--time-limit",
        type=_options.seconds,
        metavar="SECONDS",
        help="search this long for a fit or, with no capacity, for the smallest plan",
    )
    add("--threads", type=int, metavar="N", help="threads to search on (default: all cores)")
    add("--seed", type=int, metavar="N", help="seed of the search (default: 0)")
    add("--blobs", action="store_true", help="share whole blobs instead of offsets in one arena")
    add(
        "--dim",
        type=_options.dimension,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the value of a model's symbolic dimension; repeat for each",
    )
    add(
        "--output",
        "-o",
        action="append",
        default=[],
        metavar="FILE",
        help="save the plan, as .csv, .h or .tflite; repeat for each",
    )
    add("--plot", metavar="PICTURE", help="draw the plan, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    source = read_source(args.file, dict(args.dim), args.kernels)
    if args.tile and not isinstance(source, ModelGraph):
        raise TraceError("--tile is for a TensorFlow Lite model; drop it")
    if args.tile and args.output and not any(map(names_tflite, args.output)):
        raise TraceError(
            f"--tile changes the model, so {args.output[0]} would describe one that is not saved;"
            " add --output planned.tflite"
        )
    kind = BlobPlan if args.blobs else GraphPlan if isinstance(source, Graph) else Plan
    for path in args.output:
        writer_for(path, kind, source)
    trace = source.trace if isinstance(source, Graph) else source
    result: _plan_report.Result
    arena = None
    try:
        if args.blobs:
            result = _plan_blobs(trace, args.capacity)
        elif isinstance(source, ModelGraph):
            result, arena, is_least = _plan_model(source, args)
            if args.capacity is not None and not arena.fits(args.capacity):
                raise PlanError(arena.shortfall(args.capacity), is_least)
        else:
            with _planner(source, args) as planner:
                result = planner(source, capacity=args.capacity)
    except PlanError as error:
        is_unknown = arena is not None and arena.fits(args.capacity) is None
        if args.json:
            fits = None if is_unknown else False
            failure = {"fits": fits, "proven": error.proven, "error": str(error)}
            facts = _plan_report.facts(trace, args.capacity) | (arena.as_json() if arena else {})
            say(json.dumps(facts | failure))
        complain(f"it may not fit. {error}" if is_unknown else f"no fit: {error}")
        options = ["inplace", "reorder"] + ["tile"] * bool(arena)
        untried = [f"--{option}" for option in options if not vars(args)[option]]
        if kind is GraphPlan and untried and (not arena or arena.may_shrink_to(args.capacity)):
            complain(f"a plan with {' '.join(untried)} may be smaller")
        return NO_FIT
    for option, reason in _idle_options(args, result, arena):
        complain(f"warning: {option} had no effect: {reason}")
    if args.blobs and isinstance(source, ModelGraph):
        complain("warning: TFLite Micro cannot use blobs, and their size is not its arena's")
    for path in args.output:
        result.save(path)
        if has_unknown_suffix(path):
            complain(f"warning: {path} is CSV; for a C header end the name in .h")
    if args.plot is not None and not isinstance(result, BlobPlan):
        result.plot(args.plot)
    # A file that is sent to standard output has it to itself.
    is_taken = any(path and descriptor_of(path) == 1 for path in (*args.output, args.plot))
    with redirect_stdout(sys.stderr if is_taken else sys.stdout):
        if args.json:
            say(json.dumps(_plan_report.as_json(result, args.capacity, arena)))
        else:
            say(*_plan_report.as_text(result, args.capacity, arena))
    return SUCCESS


def _idle_options(
    args: argparse.Namespace, result: _plan_report.Result, arena: ArenaReport | None
) -> Iterator[tuple[str, str]]:
    """Each option that was given and changed nothing, and why."""
    if args.blobs or (args.capacity is None and args.time_limit is None):
        reason = (
            "blobs need no search"
            if args.blobs
            else "no --time-limit or --capacity starts a search"
        )
        for option, value in (("--threads", args.threads), ("--seed", args.seed)):
            if value is not None:
                yield option, reason
    if not isinstance(result, GraphPlan):
        for option, is_given in (("--inplace", args.inplace), ("--reorder", args.reorder)):
            if is_given:
                yield option, "a trace has no steps; plan the model that it came from"
        return
    if args.tile and arena and not arena.tiling:
        fits = args.capacity is not None and arena.planned.arena <= args.capacity
        yield "--tile", "the model fits as it is" if fits else "no strips lower the whole arena"
    if args.inplace and len(result.trace) == len(result.graph.trace):
        yield "--inplace", "no step gains by sharing the memory of its input"
    if args.reorder and list(result.order) == sorted(result.order):
        yield "--reorder", "no order was found that needs less than the written one"


def _check_options(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail, or destroy a file, after a long search."""
    if args.blobs and (args.plot is not None or args.time_limit is not None):
        raise TraceError("--plot and --time-limit are for offset plans; drop them or --blobs")
    if args.blobs and (args.inplace or args.reorder):
        raise TraceError("--inplace and --reorder are for offset plans; drop them or --blobs")
    if args.blobs and args.tile:
        raise TraceError("--tile is for offset plans; drop it or --blobs")
    dims = dict(args.dim)
    for name, value in args.dim:
        if dims[name] != value:
            raise TraceError(f"--dim gives {name!r} both {value} and {dims[name]}; keep one")
    outputs = [("--output", path) for path in dict.fromkeys(args.output)]
    _options.check_outputs([*outputs, ("--plot", args.plot)], {"the input": args.file})


def _plan_model(graph: ModelGraph, args: argparse.Namespace) -> tuple[GraphPlan, ArenaReport, bool]:
    """The plan, its arena, and whether it is proven that none fits the capacity."""
    from armalloc.planning._formats.tflite.strips.choose import deploy_in_strips

    with _planner(graph, args) as planner:
        if args.tile:
            best, tiling = deploy_in_strips(graph, planner, args.capacity, args.inplace)
        else:
            best, tiling = deploy(graph, planner, args.capacity), None
    saves_model = any(map(names_tflite, args.output))
    report = ArenaReport(footprint_of(graph), best.footprint, tiling, saves_model)
    return best.plan, report, best.is_least


@contextmanager
def _planner(source: Trace | Graph, args: argparse.Namespace) -> Iterator[Callable[..., Any]]:
    """`plan` or `plan_graph`, with all the options but the capacity, under a status line."""
    status = f"planning {len(source.trace if isinstance(source, Graph) else source):,} buffers"

    def note(progress: Progress) -> None:
        nonlocal status
        status = f"best {progress.size:,} bytes, {_plan_report.excess(progress)}"
        if args.capacity is not None:
            status += f"; capacity {args.capacity:,}"

    planner: Callable[..., Any] = planning.plan
    if isinstance(source, Graph):
        planner = partial(planning.plan_graph, inplace=args.inplace, reorder=args.reorder)
    with status_line(lambda: status):
        yield partial(
            planner,
            time_limit=args.time_limit,
            threads=args.threads,
            seed=args.seed or 0,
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
