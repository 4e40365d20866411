"""The most that a drop-in pool holds, over the most that is live."""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

import armalloc.numpy
from armalloc.planning import Trace, read_trace
from bench.dropin_loops import play, script_of
from bench.harness import Figure, Options, opencl_queue

KIB, MIB = 1 << 10, 1 << 20
Allocate = Callable[[int], object]


class Meter:
    """An allocator that notes the peaks of live and held bytes."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.live, self.held = pool, 0, 0

    def __call__(self, size: int) -> object:
        if isinstance(self.pool, armalloc.numpy.Pool):
            with self.pool:
                block: object = np.empty(size, np.uint8)
        else:
            block = self.pool(size)
        self.live = max(self.live, self.pool.active_bytes)
        self.held = max(self.held, self.pool.managed_bytes)
        return block


def temporaries(allocate: Meter, sizes: list[int]) -> None:
    for size in sizes:
        [allocate(size) for _ in range(3)]


RISING = [int(256 * KIB * 1.02**step) for step in range(200)]


def request(allocate: Allocate, tokens: int) -> None:
    """So many tokens through four layers, 768 wide with 12 heads."""
    hidden, attention = tokens * 768 * 4, 12 * tokens * tokens * 4
    live = {"x": allocate(hidden)}
    for _ in range(4):
        live |= {name: allocate(hidden) for name in "qkv"}
        live["scores"] = allocate(attention)
        del live["q"], live["k"]
        live["scores"] = allocate(attention)
        live["v"] = allocate(hidden)
        del live["scores"]
        live["x"] = allocate(hidden)
        del live["v"]
        live["wide"] = allocate(4 * hidden)
        live["wide"] = allocate(4 * hidden)
        live["x"] = allocate(hidden)
        del live["wide"]


def transformer(allocate: Allocate, seed: int = 1, requests: int = 100) -> None:
    rng = random.Random(seed)
    for _ in range(requests):
        request(allocate, rng.randint(16, 512))


def random_lives(allocate: Meter, size: Callable[[random.Random], int]) -> None:
    rng = random.Random(2)
    ending: dict[int, list[object]] = {}
    for step in range(5000):
        ending.pop(step, None)
        ending.setdefault(step + 1 + int(rng.expovariate(1 / 30)), []).append(allocate(size(rng)))


def small_then_large(allocate: Meter) -> None:
    """Phases of 32 MiB in ever larger blocks. A few of the first stay to the end."""
    kept = []
    for size in (16 * KIB, 256 * KIB, 2 * MIB, 16 * MIB):
        phase = [allocate(size) for _ in range(32 * MIB // size)]
        kept = kept or phase[::500]
        del phase


WORKLOADS: dict[str, tuple[Callable[[Meter], None], float]] = {
    "growing sizes": (lambda allocate: temporaries(allocate, RISING), 1.5),
    "shrinking sizes": (lambda allocate: temporaries(allocate, RISING[::-1]), 1.5),
    "transformer, varying length": (transformer, 1.5),
    "the same, 1,000 requests": (lambda allocate: transformer(allocate, requests=1000), 1.35),
    "random sizes (even) and lives": (
        lambda allocate: random_lives(allocate, lambda rng: rng.randint(KIB, 4 * MIB)),
        1.5,
    ),
    "random sizes (logarithmic) and lives": (
        lambda allocate: random_lives(allocate, lambda rng: int(2 ** rng.uniform(10, 24))),
        1.5,
    ),
    "small, then large": (small_then_large, 1.5),
    "small and large, in turns": (
        lambda allocate: [
            len([allocate(size) for _ in range(32 * MIB // size)])
            for size in (128 * KIB, 16 * MIB) * 30
        ],
        1.5,
    ),
    "fixed sizes, one": (lambda allocate: random_lives(allocate, lambda rng: 1_000_000), 1.15),
    "fixed sizes, four in a loop": (
        lambda allocate: [
            temporaries(allocate, [3 * MIB, 250_000, 8_000_000, MIB]) for _ in range(20)
        ],
        1.15,
    ),
    "fixed sizes, four with random lives": (
        lambda allocate: random_lives(
            allocate, lambda rng: rng.choice([250_000, MIB, 3 * MIB, 8_000_000])
        ),
        1.15,
    ),
}


def replayed(trace: Trace, pool: Any) -> Meter:
    """The peaks of a pass that follows the recorded one."""
    for _ in range(2):
        meter = Meter(pool)
        with pool.planned():
            play(script_of(trace), meter)
    return meter


def measure(name: str, make_pool: Callable[[], Any], target: bool = True) -> Iterator[Figure]:
    for workload, (run, at_most) in WORKLOADS.items():
        meter = Meter(make_pool())
        run(meter)
        figure = f"{name}, {workload}"
        if name == "numpy.Pool":  # its pages move, so the sizes make no difference
            at_most = 1.15 + 4 * MIB / meter.live
        yield Figure(figure, "B", [meter.held], "live", [meter.live], at_most if target else None)
        if name == "opencl.Pool":  # the price of holding little
            stats = meter.pool.stats()
            yield Figure(f"{figure}, growth", "regions made", [stats.allocations - stats.hits])


def worst_transformer(make_pool: Callable[[], Any], seeds: int = 100) -> Figure:
    peaks = []
    for seed in range(seeds):
        pool = make_pool()
        transformer(pool, seed)
        stats = pool.stats()
        peaks.append((stats.peak_managed_bytes, stats.peak_active_bytes))
    held, live = max(peaks, key=lambda pair: pair[0] / pair[1])
    name = f"opencl.Pool, transformer, worst of {seeds} seeds"
    return Figure(name, "B", [held], "live", [live], 1.35)


def eight_shapes(name: str, pool: Any) -> Iterator[Figure]:
    """Requests of eight lengths take turns. The figures are those of the sixth round."""
    for _ in range(6):
        meter, missed = Meter(pool), pool.stats().missed
        for tokens in 640, 128, 1024, 384, 896, 256, 768, 512:
            with pool.planned():
                request(meter, tokens)
    figure = f"{name}, replaying eight shapes"
    yield Figure(figure, "B", [meter.held], "live", [meter.live], 1.15)
    yield Figure(
        f"{figure}, not replayed", "allocations", [pool.stats().missed - missed], at_most=0
    )


def logging_loop(name: str, make_pool: Callable[[], Any], size: int) -> Figure:
    """One temporary is kept on every twentieth step."""
    meters = Meter(make_pool()), Meter(make_pool())
    for meter, scope in zip(meters, (meters[0].pool.planned, nullcontext), strict=True):
        log = []
        for step in range(1, 201):
            with scope():
                request(meter, 512)
                summary = meter(size)
                if step % 20 == 0:
                    log.append(summary)
                del summary
    figure = f"{name}, replaying with survivors of {size:,} bytes"
    return Figure(figure, "B", [meters[0].held], "the plain pool", [meters[1].held], 1.15)


def replay_figures(name: str, make_pool: Callable[[], Any]) -> Iterator[Figure]:
    yield from eight_shapes(name, make_pool())
    for size in 16, 300_000:
        yield logging_loop(name, make_pool, size)


def figures(options: Options) -> Iterator[Figure]:
    yield from measure("numpy.Pool", armalloc.numpy.Pool)

    queue = opencl_queue()
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    from armalloc.opencl import Pool

    yield from measure("opencl.Pool", lambda: Pool(queue))
    yield worst_transformer(lambda: Pool(queue))
    yield from replay_figures("opencl.Pool", lambda: Pool(queue))
    yield from measure("MemoryPool", lambda: MemoryPool(ImmediateAllocator(queue)), target=False)

    for path in options.trace_files("armnn") + options.trace_files("large"):
        trace = read_trace(path)
        if trace.lower_bound > queue.device.global_mem_size // 2:
            print(f"  not run: {path.stem} needs {trace.lower_bound:,} bytes on the device")
            continue
        meter = replayed(trace, Pool(queue))
        meter.pool.trim()
        name = f"opencl.Pool, replaying {path.stem}"
        yield Figure(name, "B", [meter.held], "live", [meter.live], 1.02)
