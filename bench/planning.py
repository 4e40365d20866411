"""The planners beside their bounds, omnimalloc and MiniMalloc.

Each figure on public traces is taken twice: as published, and "mirrored", with time reversed and
the rows shuffled, which shows any tuning to the files.

`--traces DIR` holds public traces as CSV, in three folders:

- minimalloc: benchmarks/challenging of github.com/google/minimalloc (Apache-2.0)
- large: G_1, S_1, Y_1, pangu_2.6B and resnet50 of github.com/cappadokes/idealloc (MIT)
- armnn: Arm NN's tests/MemoryStrategyBenchmark, converted (MIT); its lifetimes look inflated
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from armalloc.planning import Trace, plan, plan_blobs, read_trace, validate
from bench import _planning_fixed, _planning_scale
from bench._planning_peers import minimalloc_seconds, omnimalloc_plan, timed
from bench._planning_traces import random_trace, tiling
from bench.harness import Figure, Options, Unavailable

CAPACITY = 1 << 20
SEEDS = range(7)

Traces = dict[str, Trace]


def figures(options: Options) -> Iterator[Figure]:
    yield from onnx_graphs()
    yield from middle_sized()
    yield from _planning_scale.all_alive()
    yield from _planning_scale.one_long_line()
    yield from _planning_fixed.small()
    yield from _planning_fixed.growth()
    yield from _planning_fixed.tiling_with_nothing_pinned()
    yield from _planning_fixed.large(_planning_fixed.families())
    armnn, large, hard = (load(options, folder) for folder in ("armnn", "large", "minimalloc"))
    yield from _planning_scale.tenfold(max(large.values(), key=len))
    yield from _planning_fixed.large(_planning_fixed.known_plans(large))
    for label, view in (("", dict), (", mirrored", mirrored)):
        yield from blobs(view(armnn), label)
        yield from quick(view(armnn | large), view(hard), label)
        yield from search(view(hard), label, options.minimalloc)


def load(options: Options, folder: str) -> Traces:
    return {
        path.stem.removesuffix(f".{CAPACITY}"): read_trace(path)
        for path in options.trace_files(folder)
    }


def mirrored(traces: Traces) -> Traces:
    result = {}
    for name, trace in traces.items():
        rows, end = np.random.default_rng(0).permutation(len(trace)), trace.upper.max()
        result[name] = Trace(end - trace.upper[rows], end - trace.lower[rows], trace.size[rows])
    return result


def checked(trace: Trace, **options: float) -> tuple[int, float]:
    """The size of a plan that passes the validator, and the seconds that planning took."""
    result, seconds = timed(lambda: plan(trace, **options))
    validate(trace, result.offsets, options.get("capacity"))
    return result.size, seconds


def worst(name: str, sizes: dict[str, tuple[int, int]], peer: str, at_most: float) -> Figure:
    """The trace on which our bytes are the greatest share of the peer's."""
    trace, (ours, theirs) = max(sizes.items(), key=lambda item: item[1][0] / item[1][1])
    return Figure(f"{name}, worst of {len(sizes)} ({trace})", "B", [ours], peer, [theirs], at_most)


def onnx_graphs() -> Iterator[Figure]:
    try:
        import onnx
    except ImportError as error:
        raise Unavailable("needs the onnx package: pip install onnx") from error
    folder = Path(onnx.__file__).parent / "backend/test/data/light"
    graphs = {path.stem: read_trace(path) for path in sorted(folder.glob("*.onnx"))}
    for label, traces in (("", graphs), (", mirrored", mirrored(graphs))):
        sizes = {name: (checked(trace)[0], trace.lower_bound) for name, trace in traces.items()}
        yield worst(f"quick plan, ONNX graphs{label}", sizes, "lower bound", 1.001)


def middle_sized() -> Iterator[Figure]:
    """Too large to search quickly, so these rest on the later priorities and on repeated passes."""
    for name, trace, at_most in (
        ("50 live", random_trace(3000, depth=50), 1.02),
        ("a perfect tiling", tiling(3000, CAPACITY, seed=0)[0], 1.3),
    ):
        size, title = checked(trace)[0], f"quick plan, {name}, {len(trace):,} buffers"
        yield Figure(title, "B", [size], "lower bound", [trace.lower_bound], at_most)


def blobs(traces: Traces, label: str) -> Iterator[Figure]:
    plans = {name: plan_blobs(trace) for name, trace in traces.items()}
    sizes = {name: (found.size, found.lower_bound) for name, found in plans.items()}
    yield worst(f"blob plan, Arm NN traces{label}", sizes, "blob bound", 1.08)


def quick(models: Traces, hard: Traces, label: str) -> Iterator[Figure]:
    traces = models | hard
    ours = {name: checked(trace)[0] for name, trace in traces.items()}
    above = sum(ours[name] > trace.lower_bound for name, trace in models.items())
    yield Figure(
        f"quick plan above the bound, of {len(models)} models{label}", "traces", [above], at_most=2
    )
    theirs = {name: omnimalloc_plan(trace) for name, trace in traces.items()}
    sizes = {name: (ours[name], theirs[name][0]) for name in traces}
    yield worst(f"quick plan{label}", sizes, "omnimalloc", 1)
    for name in sorted(traces, key=lambda name: len(traces[name]))[-3:]:
        seconds = [checked(traces[name])[1] for _ in range(5)]
        yield Figure(
            f"quick plan, {name}{label}", "s", seconds, "omnimalloc", [theirs[name][1]], 0.1
        )


def search(traces: Traces, label: str, program: Path | None) -> Iterator[Figure]:
    name = f"{len(traces)} hard traces in {CAPACITY:,} bytes{label}"
    ours = [
        sum(
            checked(trace, capacity=CAPACITY, time_limit=60, seed=seed)[1]
            for trace in traces.values()
        )
        for seed in SEEDS
    ]
    if program is None:
        yield Figure(f"{name} (--minimalloc adds the peer)", "s", ours)
    else:
        theirs = sum(minimalloc_seconds(program, trace, CAPACITY) for trace in traces.values())
        yield Figure(name, "s", ours, "MiniMalloc", [theirs], 1 / 20)
