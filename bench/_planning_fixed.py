"""Planning around fixed buffers, which are pinned where a known plan has them."""

from collections.abc import Iterator
from functools import partial

from armalloc.errors import PlanError
from armalloc.planning import Trace, plan, validate
from armalloc.planning._trace import Column
from bench._planning_peers import omnimalloc_offsets, timed
from bench._planning_traces import heavy_tailed, pinned, random_trace, small_pinned, stack, tiling
from bench.harness import Figure

COUNT = 100_000
SHARES = (0.0001, 0.01, 0.1)  # of the buffers, that are pinned

KnownPlans = Iterator[tuple[str, Trace, Column]]


def perfect_tiling(count: int) -> tuple[Trace, Column]:
    return tiling(count, 1 << 20, seed=0)


def known_plans(traces: dict[str, Trace]) -> KnownPlans:
    for name, trace in traces.items():
        quick = plan(trace)
        yield f"{name} from the quick plan", trace, quick.offsets
        # As tight, but no pass from the bottom up would come upon it.
        yield (
            f"{name} from the quick plan upside down",
            trace,
            quick.size - quick.offsets - trace.size,
        )
        yield f"{name} from omnimalloc's first fit", trace, omnimalloc_offsets(trace)


def families() -> KnownPlans:
    yield "a perfect tiling", *perfect_tiling(COUNT)
    yield "all alive, stacked", *stack(COUNT)
    yield from known_plans(
        {
            "20 live": random_trace(COUNT, depth=20),
            "300 live": random_trace(COUNT, depth=300),
            "heavy tails": heavy_tailed(COUNT),
        }
    )


def large(plans: KnownPlans) -> Iterator[Figure]:
    for name, free, offsets in plans:
        sizes = {}
        for share in SHARES:
            trace = pinned(free, offsets, share)
            found = plan(trace)
            validate(trace, found.offsets)
            sizes[share] = found.size
        share = max(sizes, key=sizes.__getitem__)
        yield Figure(
            f"pinned: {name}, {len(free):,} buffers, worst share ({100 * share:g}%)",
            "B",
            [sizes[share]],
            "that plan",
            [int((offsets + free.size).max())],
            1.1,
        )


def growth() -> Iterator[Figure]:
    """Neither family lets the quick plan stop early, so these are its longest times."""
    for name, family in (("a perfect tiling", perfect_tiling), ("all alive", stack)):
        few, many = (pinned(*family(count), 0.1) for count in (COUNT // 10, COUNT))
        yield Figure(
            f"10% pinned: {name}, {COUNT:,} buffers",
            "s",
            [timed(partial(plan, many))[1]],
            f"{COUNT // 10:,} buffers",
            [timed(partial(plan, few))[1] for _ in range(3)],
            25,
        )


def tiling_with_nothing_pinned() -> Iterator[Figure]:
    """How much of the excess over a tiling has nothing to do with pinning."""
    trace, _ = perfect_tiling(COUNT)
    name = f"nothing pinned: a perfect tiling, {COUNT:,} buffers"
    yield Figure(name, "B", [plan(trace).size], "that plan", [trace.lower_bound])


def small() -> Iterator[Figure]:
    missed = 0
    for trace, capacity in map(small_pinned, range(30)):
        try:
            found = plan(trace, capacity=capacity, time_limit=5)
        except PlanError as error:
            if error.proven:
                raise
            missed += 1
        else:
            validate(trace, found.offsets, capacity)
    yield Figure("not fitted in 5 s, of 30 small pinned problems", "problems", [missed], at_most=2)
