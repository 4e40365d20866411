"""A damped, stiffening string, in ordinary array expressions, with and without a drop-in pool.

The same `advance` runs on NumPy arrays and on pyopencl arrays. It runs on one grid, and then on a
grid that is refined as it goes, as in an adaptive solver, so that the temporaries change size.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from pyopencl.tools import ImmediateAllocator, MemoryPool

import armalloc.numpy
import armalloc.opencl

COURANT_SQUARED, STIFFENING, DAMPING = np.float32([0.25, 1e-6, 1e-4])


def advance(before: Any, now: Any) -> Any:
    """One leapfrog step. Both ends stay fixed."""
    inner = now[1:-1]
    curvature = now[2:] + now[:-2] - inner - inner
    force = COURANT_SQUARED * curvature - STIFFENING * inner * inner * inner
    velocity = inner - before[1:-1]
    after = now.copy()
    after[1:-1] = inner + velocity - DAMPING * velocity + force
    return after


def refine(values: np.ndarray, points: int) -> np.ndarray:
    if points == len(values):
        return values
    grid = np.linspace(0, len(values) - 1, points)
    return np.interp(grid, np.arange(len(values)), values).astype(np.float32)


def solve(
    grids: list[int],
    steps: int,
    one_pass: Callable[[], AbstractContextManager[object]] = nullcontext,
    upload: Callable[[np.ndarray], Any] = np.asarray,
    download: Callable[[Any], np.ndarray] = np.asarray,
) -> tuple[np.ndarray, float]:
    """Returns the final displacement, and the seconds spent in steps."""
    pulse = 1 / (1 + (np.arange(grids[0], dtype=np.float32) * (40 / grids[0]) - 20) ** 2)
    state, seconds = [pulse, pulse], 0.0
    for points in grids:
        before, now = (upload(refine(values, points)) for values in state)
        start = time.perf_counter()
        for _ in range(steps):
            with one_pass():
                before, now = now, advance(before, now)
        state = [download(before), download(now)]
        seconds += time.perf_counter() - start
        del before, now
    return state[1], seconds


def report(name: str, seconds: float, held: int | None = None) -> None:
    memory = "" if held is None else f", {held / 2**20:.1f} MiB held at the peak"
    print(f"  {name:21} {seconds:6.3f} s{memory}")


def compare_on_host(grids: list[int], steps: int) -> None:
    expected, seconds = solve(grids, steps)
    report("NumPy", seconds)
    pool = armalloc.numpy.Pool()
    result, seconds = solve(grids, steps, pool.planned)
    report("armalloc.numpy.Pool", seconds, pool.stats().peak_managed_bytes)
    np.testing.assert_array_equal(result, expected)


def compare_on_device(queue: cl.CommandQueue, grids: list[int], steps: int) -> None:
    def solve_with(allocator: Any, steps: int, one_pass: Any = nullcontext) -> Any:
        upload = partial(pyopencl.array.to_device, queue, allocator=allocator)
        return solve(grids, steps, one_pass, upload, pyopencl.array.Array.get)

    solve_with(None, 1)  # builds the kernels
    memory_pool = MemoryPool(ImmediateAllocator(queue))
    expected, seconds = solve_with(memory_pool, steps)
    report("pyopencl MemoryPool", seconds, memory_pool.managed_bytes)
    pool = armalloc.opencl.Pool(queue)
    result, seconds = solve_with(pool, steps, pool.planned)
    report("armalloc.opencl.Pool", seconds, pool.stats().peak_managed_bytes)
    np.testing.assert_array_equal(result, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1 << 18, help="of the first grid")
    parser.add_argument("--grids", type=int, default=8, help="each a tenth finer than the last")
    parser.add_argument("--steps", type=int, default=25, help="on each grid")
    args = parser.parse_args()
    runs = {
        "One grid": ([args.points], args.steps * args.grids),
        "Refined grids": ([int(args.points * 1.1**n) for n in range(args.grids)], args.steps),
    }
    for name, run in runs.items():
        print(f"{name}, on the host")
        compare_on_host(*run)
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    for name, run in runs.items():
        print(f"{name}, on {queue.device.name.strip()}")
        compare_on_device(queue, *run)
    print("The pools changed no result.")


if __name__ == "__main__":
    main()
