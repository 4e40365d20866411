"""One contender on one function, in a process of its own. It prints its seconds and its memory.

Dask runs in turns with `map_tiles`, since the two are close enough for drift to matter.
"""

import inspect
import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench._local_functions import waves
from bench.harness import in_turns, timer

DASK_CHUNKS = (8, 16, 32, 64, 128, 256)  # the numbers of chunks to try


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def new_input(kind: str, side: int, seed: int) -> np.ndarray:
    """Made without temporaries, which would hide a later peak."""
    rng = np.random.default_rng(seed)
    if kind == "colour":
        return rng.integers(0, 256, (side, side, 3), np.uint8)
    shapes = {"image": (side, side), "signal": side**2, "volume": (256, side // 16, side // 16)}
    return rng.random(shapes[kind], np.float32)


def measure(run: Callable[[], Any], seconds: float = 1.5) -> dict[str, Any]:
    """The first call's memory beside its result, and the times of up to nine calls."""
    before, times, beside = resident("VmRSS"), [], 0
    while sum(times) < seconds and len(times) < 9:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        beside = beside or resident("VmHWM") - before - getattr(result, "nbytes", 0)
        del result
    return {"seconds": times, "bytes": beside}


def dask_at_its_best(
    fn: Callable[..., Any], inputs: list[np.ndarray], halo: Any
) -> Callable[[], Any]:
    """Its `compute`, on the fastest chunks: strips, or for a halo on several axes also blocks."""
    import dask.array as da

    shape, depth = inputs[0].shape, dict(enumerate(np.atleast_1d(halo).tolist()))
    meta = fn(*(x[:64] for x in inputs))[:0]

    def lazy(chunks: tuple[int, ...]) -> Callable[[], Any]:
        arrays = [da.from_array(x, chunks, name=False) for x in inputs]
        depths = [depth] * len(arrays)
        return da.map_overlap(fn, *arrays, depth=depths, boundary="none", meta=meta).compute

    chunkings = {
        (*(-(-n // round(count ** (1 / axes))) for n in shape[:axes]), *shape[axes:])
        for count in DASK_CHUNKS
        for axes in (1, len(depth))
        if count >= len(os.sched_getaffinity(0))
    }
    possible = (chunks for chunks in chunkings if chunks[0] > depth[0])
    return lazy(min(possible, key=lambda chunks: min(measure(lazy(chunks), 0.2)["seconds"])))


def in_memory(contender: str, path: str, name: str, side: str) -> dict[str, Any]:
    module = runpy.run_path(path)
    fn = module[name]
    halo, kind = module["HALOS"][fn], module.get("KINDS", {}).get(fn, "image")
    seeds = range(len(inspect.signature(fn).parameters))
    fn(*(new_input(kind, 128, seed) for seed in seeds))  # its imports are not its cost
    inputs = [new_input(kind, int(side), seed) for seed in seeds]
    if contender == "whole":
        return measure(lambda: fn(*inputs))
    from armalloc import map_tiles

    tiled = partial(map_tiles, fn, *inputs, halo=halo)
    costs, rows = measure(tiled, 0.7), max(len(inputs[0]) // 32, 16)
    expected = fn(*(x[: 2 * rows] for x in inputs))[:rows]
    np.testing.assert_allclose(tiled()[:rows], expected, atol=1e-5)
    dask = dask_at_its_best(fn, inputs, halo)
    costs["beside Dask"], costs["Dask"] = in_turns(timer(tiled, 1), timer(dask, 1), rounds=3)
    return costs


def on_file(kind: str, folder: str, nbytes: str, limit: str) -> dict[str, Any]:
    """From one file of `nbytes` to another."""
    from armalloc import map_tiles

    shape, strip = (int(nbytes) // (4 * 4096), 4096), new_input("image", 4096, 0)[:256].copy()
    paths = [f"{folder}/{kind}-{nbytes}-{name}" for name in ("in", "out")]
    if kind == "memmap":
        source, target = (np.memmap(path, "f4", "w+", shape=shape) for path in paths)
        with open(paths[0], "r+b") as file:
            file.writelines([strip.data] * (shape[0] // 256))
            os.fsync(file)  # or the call would wait for the disk on the input's behalf
    elif kind == "Zarr":
        import zarr

        source, target = (
            zarr.create_array(path, shape=shape, chunks=(256, 512), dtype="f4") for path in paths
        )
    else:
        import h5py

        source, target = (
            h5py.File(path, "w").create_dataset("x", shape, "f4", chunks=(256, 512))
            for path in paths
        )
    for row in range(0, shape[0], 256) if kind != "memmap" else ():
        source[row : row + 256] = strip
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far

    def run() -> None:
        map_tiles(lambda x: waves(x, 0.5), source, halo=(3, 3), out=target, memory_limit=int(limit))

    return measure(run, seconds=1e-9)


if __name__ == "__main__":
    job = on_file if sys.argv[1] in ("memmap", "Zarr", "HDF5") else in_memory
    print(json.dumps(job(*sys.argv[1:])))
