"""A local Dask cluster of two processes, with `PoolPlugin` and without."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import armalloc as am
from bench._in_fresh_process import peak_resident
from bench.harness import Figure, Options, Unavailable, in_turns

WORKERS = 2


def smooth(a: np.ndarray) -> np.ndarray:
    for _ in range(3):
        padded = np.pad(a, ((1, 1), (0, 0)), "edge")
        a = np.sqrt((padded[:-2] ** 2 + padded[1:-1] ** 2 + padded[2:] ** 2) / 3)
    return a


def smooth_in_tiles(a: np.ndarray) -> np.ndarray:
    return am.map_tiles(smooth, a, halo=3, threads=1)


def arithmetic(da: Any) -> Any:
    """Blocks of 2 MB, of which half travel between the workers."""
    x = da.random.default_rng(0).random((6000, 6000), chunks=500)
    return (da.sqrt(x * x.T + 1) - x).std(axis=0).mean()


def stencil(da: Any, function: Callable[[np.ndarray], np.ndarray] = smooth) -> Any:
    """Blocks of 32 MB."""
    x = da.random.default_rng(0).random((12_000, 2000), chunks=2000)
    return x.map_overlap(function, depth=(3, 0), boundary="none", meta=np.empty((0, 0))).mean()


def run_once(build: Callable[[Any], Any], is_pooled: bool) -> Any:
    import dask.array as da
    import distributed

    from armalloc.dask import PoolPlugin

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(n_workers=WORKERS, **options) as client:
        if is_pooled:
            client.register_plugin(PoolPlugin())
        client.run(smooth_in_tiles, da.ones((9, 9)).compute())  # which imports what they need
        task = build(da)
        cpu, start = sum(client.run(time.process_time).values()), time.perf_counter()
        result = float(task.compute())
        return {
            "wall": time.perf_counter() - start,
            "seconds": sum(client.run(time.process_time).values()) - cpu,
            "resident": sum(client.run(peak_resident).values()),
            "result": result,
        }


def compare(name: str, ours: list[Any], peer: str, theirs: list[Any]) -> Iterator[Figure]:
    if not np.allclose([each["result"] for each in ours], theirs[0]["result"], rtol=1e-12):
        raise AssertionError(f"the results of {name} differ")
    for key, title, unit in (
        ("resident", "workers' peak resident", "B"),
        ("seconds", "workers' CPU time", "s"),
        ("wall", "time", "s"),
    ):
        pooled, plain = ([each[key] for each in runs] for runs in (ours, theirs))
        yield Figure(f"{name}, {title}", unit, pooled, peer, plain)


def figures(options: Options) -> Iterator[Figure]:
    try:
        import distributed  # noqa: F401
    except ImportError as error:
        raise Unavailable("needs `pip install 'dask[array,distributed]'`") from error
    measure = partial(in_turns, rounds=9 if options.long else 3)
    pooled, plain = measure(
        partial(run_once, arithmetic, True), partial(run_once, arithmetic, False)
    )
    yield from compare("arithmetic", pooled, "no plugin", plain)
    pooled, tiled, plain = measure(
        partial(run_once, stencil, True),
        partial(run_once, partial(stencil, function=smooth_in_tiles), True),
        partial(run_once, stencil, False),
    )
    yield from compare("stencil", pooled, "no plugin", plain)
    yield from compare("stencil with map_tiles", tiled, "neither", plain)
