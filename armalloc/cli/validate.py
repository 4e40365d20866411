"""Check a saved plan for collisions, alignment and capacity."""

import argparse
import json

import numpy as np

from armalloc import planning
from armalloc.cli import _options
from armalloc.cli._console import NO_FIT, SUCCESS, complain, say
from armalloc.errors import PlanError, TraceError
from armalloc.planning._formats.csv_reader import read_plan
from armalloc.planning._formats.suffixes import format_of
from armalloc.planning._trace import Column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="CSV", help="a trace with an offset for each buffer")
    add("--capacity", type=_options.byte_count, metavar="SIZE", help="the plan must fit in this")
    add("--json", action="store_true", help="print the verdict as JSON")


def run(args: argparse.Namespace) -> int:
    if (found := format_of(args.file)).is_read_as_model:
        raise TraceError(f"{args.file} is {found.name}, and only a plan in CSV can be validated")
    trace, offsets, blob_of = read_plan(args.file)
    facts = {"buffers": len(trace), "gaps_treated_as_live": trace.has_gaps}
    try:
        planning.validate(trace, offsets, args.capacity)
        if blob_of is not None:
            _check_blobs(trace, offsets, blob_of)
    except PlanError as error:
        if args.json:
            say(json.dumps(facts | {"valid": False, "error": str(error)}))
        complain(f"invalid: {args.file}: {error}")
        if trace.has_gaps:
            complain("gaps are treated as live, so buffers that share memory in a gap collide")
        return NO_FIT
    size = planning.Plan(trace, offsets, optimal=False).size
    if args.json:
        say(json.dumps(facts | {"valid": True, "size": size, "lower_bound": trace.lower_bound}))
    else:
        say(
            f"valid: {len(trace):,} buffer{'s' * (len(trace) != 1)} in {size:,} bytes;"
            f" the lower bound is {trace.lower_bound:,}"
            + (", with gaps treated as live" if trace.has_gaps else "")
        )
    return SUCCESS


def _check_blobs(trace: planning.Trace, offsets: Column, blob_of: Column) -> None:
    """Buffers that start at one offset without a collision can also share one blob."""
    _, first, blob = np.unique(blob_of, return_index=True, return_inverse=True)
    strays = np.flatnonzero((offsets != offsets[first[blob]]) & (blob_of >= 0))
    if strays.size:
        row = strays[0]
        raise PlanError(
            f"buffers {trace.ids[first[blob[row]]]!r} and {trace.ids[row]!r} share blob"
            f" {blob_of[row]} but not its offset; move one of them"
        )
