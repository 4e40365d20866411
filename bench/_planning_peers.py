"""Runs the other planners."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from armalloc.planning import Trace
from armalloc.planning._trace import Column
from bench.harness import Unavailable

Result = TypeVar("Result")

MINIMALLOC_PATIENCE = 60  # seconds for one trace; stopping it there can only flatter it


def timed(function: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def rows(trace: Trace) -> list[tuple[int, int, int]]:
    return list(zip(trace.lower.tolist(), trace.upper.tolist(), trace.size.tolist(), strict=True))


def _omnimalloc(trace: Trace, allocator: str) -> tuple[Column, float]:
    try:
        import omnimalloc
    except ImportError as error:
        raise Unavailable("needs its peer: pip install omnimalloc") from error
    buffers = [
        omnimalloc.Allocation(index, size, lower, upper)
        for index, (lower, upper, size) in enumerate(rows(trace))
    ]
    placed, seconds = timed(lambda: omnimalloc.allocate(buffers, allocator))
    return np.array([each.offset for each in sorted(placed, key=lambda each: each.id)]), seconds


def omnimalloc_plan(trace: Trace) -> tuple[int, float]:
    """The bytes and seconds of omnimalloc's best allocator."""
    offsets, seconds = _omnimalloc(trace, "omni")
    return int((offsets + trace.size).max()), seconds


def omnimalloc_offsets(trace: Trace) -> Column:
    """First fit, largest first, as most runtimes plan."""
    return _omnimalloc(trace, "greedy_by_size")[0]


def minimalloc_seconds(program: Path, trace: Trace, capacity: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        problem = Path(folder, "trace.csv")
        trace.save(problem)
        command = [
            program.resolve(),
            f"--capacity={capacity}",
            f"--input={problem}",
            f"--output={Path(folder, 'plan.csv')}",
        ]
        try:
            return timed(
                lambda: subprocess.run(
                    command, check=True, capture_output=True, timeout=MINIMALLOC_PATIENCE
                )
            )[1]
        except subprocess.TimeoutExpired:
            return MINIMALLOC_PATIENCE
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"needs a MiniMalloc that runs ({error})") from error
