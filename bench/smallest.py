"""The smallest plans that a minute of search finds, on the traces that resist the quick plan."""

from collections.abc import Iterator

from bench.harness import Figure, Options, Unavailable
from bench.planning import SEEDS, Traces, checked, load, mirrored

# The best that simple prototypes of the two methods reached: bytes, or a share of the bound.
PROTOTYPE_BYTES = {"D": 1_010_000, "J": 1_025_000}
PROTOTYPE_SHARES = {"S_1": 1.0018, "pangu_2.6B": 1.0076}


def figures(options: Options) -> Iterator[Figure]:
    if not options.long:
        raise Unavailable("takes up to a quarter of an hour; pass --long")
    traces = load(options, "large") | load(options, "minimalloc")
    yield from smallest(traces, "")
    yield from smallest(mirrored(traces), ", mirrored")


def smallest(traces: Traces, label: str) -> Iterator[Figure]:
    to_beat = PROTOTYPE_BYTES | {
        name: int(share * traces[name].lower_bound) for name, share in PROTOTYPE_SHARES.items()
    }
    for name, size in to_beat.items():
        trace = traces[name]
        ours = [checked(trace, time_limit=60, seed=seed)[0] for seed in SEEDS[:3]]
        yield Figure(
            f"smallest plan in 60 s, {name}{label}",
            "B",
            ours,
            "lower bound",
            [trace.lower_bound],
            (size - 1) / trace.lower_bound,
        )
