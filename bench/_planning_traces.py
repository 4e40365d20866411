"""Seeded families of traces, for the benchmarks and the tests."""

import itertools
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from armalloc.planning import Trace
from armalloc.planning._trace import Column


def heavy_tailed(count: int) -> Trace:
    """Sizes from 64 B to 1 MiB, and a few long lives among many short ones."""
    draw = np.random.default_rng(0)
    lower = draw.integers(0, count, count)
    length = 1 + (8 * draw.pareto(1.2, count)).astype(np.int64)
    return Trace(lower, lower + length, 64 * (2 ** draw.uniform(0, 14, count)).astype(np.int64))


def random_trace(count: int, depth: int, seed: int = 0, alignment: ArrayLike = 1) -> Trace:
    """About `depth` buffers are live at a time."""
    random = np.random.default_rng(seed)
    lower = random.integers(0, count, count)
    upper = lower + random.integers(1, 2 * depth, count)
    return Trace(lower, upper, random.integers(1, 1000, count), alignment)


def tiling(count: int, capacity: int, seed: int) -> tuple[Trace, Column]:
    """Buffers that fill `capacity` at every moment, and the offsets at which they do."""
    random = np.random.default_rng(seed)
    rows: list[tuple[int, int, int, int]] = []
    live, now = [(0, capacity, 0)], 0
    while len(rows) + len(live) < count:
        now += 1
        first = random.integers(len(live))
        ended = live[first : first + random.integers(1, 4)]
        rows += [(born, now, end - start, start) for start, end, born in ended]
        bottom, top = ended[0][0], ended[-1][1]
        cuts = random.integers(bottom, top, random.integers(0, 3) + (len(live) < 10))
        edges = sorted({bottom, top, *cuts})
        live[first : first + len(ended)] = [(a, b, now) for a, b in itertools.pairwise(edges)]
    rows += [(born, now + 1, end - start, start) for start, end, born in live]
    lower, upper, size, offsets = random.permutation(rows).T
    return Trace(lower, upper, size), offsets


def stack(count: int) -> tuple[Trace, Column]:
    """Buffers that are all live at once, and offsets that lay them end to end."""
    size = np.random.default_rng(0).integers(1, 1000, count)
    return Trace(np.zeros_like(size), np.ones_like(size), size), size.cumsum() - size


def pinned(trace: Trace, offsets: Column, share: float) -> Trace:
    """The trace with about this share of its buffers fixed at their offsets."""
    fixed = np.where(np.random.default_rng(1).random(len(trace)) < share, offsets, -1)
    return Trace(trace.lower, trace.upper, trace.size, trace.alignment, fixed=fixed)


def small_pinned(seed: int, count: int = 200) -> tuple[Trace, int]:
    """First fit in a random order, with 10 to 60% pinned where it put them, and its size."""
    draw = Random(seed)
    lower = [draw.randrange(100) for _ in range(count)]
    upper = [start + draw.randrange(1, 25) for start in lower]
    size = [64 * draw.randrange(1, 200) for _ in lower]
    known: dict[int, int] = {}
    for i in draw.sample(range(count), count):
        offset = 0
        for j in sorted(known, key=known.__getitem__):
            if lower[j] < upper[i] and lower[i] < upper[j] and known[j] < offset + size[i]:
                offset = max(offset, known[j] + size[j])
        known[i] = offset
    share = (0.1, 0.3, 0.6)[seed % 3]
    fixed = [known[i] if draw.random() < share else -1 for i in range(count)]
    return Trace(lower, upper, size, fixed=fixed), max(known[i] + size[i] for i in known)
