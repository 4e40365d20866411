"""Loops on the plain OpenCL pool, with no `planned()`: whether it settles, and at what cost."""

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from armalloc.planning import Trace, read_trace
from bench.harness import Figure, Options, in_turns, opencl_queue, timer

PASSES = 30
Script = list[tuple[int, int]]  # a name, and the bytes that it gets; with 0 it is freed


class Outcome(NamedTuple):
    last_growth: int  # the last pass, from 1, that made a region
    held: int
    live: int


def script_of(trace: Trace) -> Script:
    rows = zip(trace.lower.tolist(), trace.upper.tolist(), trace.size.tolist(), strict=True)
    events = []
    for row, (lower, upper, size) in enumerate(rows):
        events += [(lower, True, row, size), (upper, False, row, 0)]
    return [(row, size) for _, _, row, size in sorted(events)]


def random_script(seed: int) -> Script:
    """Up to 100 blocks of random sizes and lives. With an odd seed, one outlives the pass."""
    rng, script = random.Random(seed), []
    low, high = rng.choice([(3, 23), (16, 22), (10, 24), (19, 21)])
    names = rng.choice([3, 8, 20])
    for _ in range(rng.choice([10, 30, 100])):
        name = rng.randrange(names)
        script += [(name, 0)] * (rng.random() < 0.5) + [(name, int(2 ** rng.uniform(low, high)))]
    return script + [(name, 0) for name in range(seed % 2, names)]


def play(script: Script, allocate: Callable[[int], object], live: dict | None = None) -> None:
    live = {} if live is None else live
    for name, size in script:
        live[name] = allocate(size) if size else None


def settle(script: Script, pool: Any, passes: int = PASSES) -> Outcome:
    live: dict[int, object] = {}
    regions = last_growth = 0
    for number in range(1, passes + 1):
        play(script, pool, live)
        stats = pool.stats()
        if stats.allocations - stats.hits > regions:
            regions, last_growth = stats.allocations - stats.hits, number
    return Outcome(last_growth, stats.managed_bytes, stats.peak_active_bytes)


def launching(queue: Any, allocate: Callable[[int], Any], kernel: Any) -> Callable[[int], object]:
    """Each buffer is used once, since some drivers' launches slow down as sub-buffers pile up."""

    def allocate_and_launch(size: int) -> object:
        buffer = allocate(size)
        kernel(queue, (1,), None, buffer)
        return buffer

    return allocate_and_launch


def figures(options: Options) -> Iterator[Figure]:
    queue = opencl_queue()
    import pyopencl as cl
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.opencl import Pool

    outcomes = [settle(random_script(seed), Pool(queue)) for seed in range(100)]
    last = max(each.last_growth for each in outcomes)
    yield Figure("100 random loops, the last that made a region", "passes", [last], at_most=10)
    ratios = [each.held / each.live for each in outcomes]
    for which, ratio in ("median", statistics.median_high(ratios)), ("worst", max(ratios)):
        _, held, live = outcomes[ratios.index(ratio)]
        yield Figure(f"100 random loops, {which}", "B", [held], "live", [live], 1.35)
    over = sum(ratio > 1.35 for ratio in ratios)
    yield Figure("100 random loops, holding over 1.35 times", "loops", [over], at_most=0)
    pool, script, blocks = Pool(queue), random_script(ratios.index(max(ratios))), {}
    for _ in range(PASSES):
        pool.planned()(play)(script, pool, blocks)
    held, live = pool.managed_bytes, pool.stats().peak_active_bytes
    yield Figure("100 random loops, the worst with planned()", "B", [held], "live", [live], 1.35)

    source = "kernel void touch(global char* bytes) { bytes[0] = 1; }"
    kernel = cl.Kernel(cl.Program(queue.context, source).build(), "touch")

    def one_pass(script: Script, allocate: Callable[[int], object]) -> None:
        play(script, allocate)
        queue.finish()

    for path in options.trace_files("armnn"):
        script, name = script_of(read_trace(path)), path.stem
        pools = Pool(queue), MemoryPool(ImmediateAllocator(queue))
        last, held, live = settle(script, pools[0])
        yield Figure(f"{name}, the last that made a region", "passes", [last], at_most=10)
        yield Figure(f"{name}, held", "B", [held], "live", [live], 1.35)
        ours, theirs = in_turns(*(timer(partial(play, script, each), 5) for each in pools))
        yield Figure(f"{name}, a pass", "s", ours, "MemoryPool", theirs, 1.0)
        yield Figure(f"{name}, a pass", "B", [held], "MemoryPool", [pools[1].managed_bytes])
        passes = (partial(one_pass, script, launching(queue, each, kernel)) for each in pools)
        ours, theirs = in_turns(*(timer(each, 1) for each in passes))
        yield Figure(f"{name}, launching on each buffer", "s", ours, "MemoryPool", theirs)
