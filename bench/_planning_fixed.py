"""Planning around fixed buffers, which are pinned where a known plan has them."""

from collections.abc import Iterator

from armalloc.errors import PlanError
from armalloc.planning import Trace, plan, validate
from armalloc.planning._trace import Column
from bench._planning_peers import omnimalloc_offsets, timed
from bench._planning_traces import heavy_tailed, pinned, random_trace, small_pinned, tiling
from bench.harness import Figure

COUNT = 100_000
SHARES = (0.0001, 0.01, 0.1)  # of the buffers, that are pinned

KnownPlans = Iterator[tuple[str, Trace, Column]]


def known_plans(traces: dict[str, Trace]) -> KnownPlans:
    for name, trace in traces.items():
        yield f"{name} from the quick plan", trace, plan(trace).offsets
        yield f"{name} from omnimalloc's first fit", trace, omnimalloc_offsets(trace)


def families() -> KnownPlans:
    yield "a perfect tiling", *tiling(COUNT, 1 << 20, seed=0)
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
    """A tiling never lets the quick plan stop early, so this is its longest time."""
    few, many = (pinned(*tiling(count, 1 << 20, seed=0), 0.1) for count in (COUNT // 10, COUNT))
    yield Figure(
        f"quick plan, {COUNT:,} buffers, 10% pinned",
        "s",
        [timed(lambda: plan(many))[1]],
        f"{COUNT // 10:,} buffers",
        [timed(lambda: plan(few))[1] for _ in range(3)],
        25,
    )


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
