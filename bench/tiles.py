"""`map_tiles` with its defaults, beside the whole call and Dask."""

import importlib.util
import json
import os
import runpy
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import _local_functions
from bench.harness import Figure, Options, Unavailable

# For the geometric means of memory, time and time beside Dask: on a few cores, and on 16 or more.
TARGETS, TARGETS_ON_16 = (0.1, 0.5, 0.8), (0.2, 0.1, 0.6)


def costs(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench._tiles_process", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def functions_in(path: Path, side: int) -> Iterator[Figure]:
    rows = []
    for fn in runpy.run_path(str(path))["HALOS"]:
        name = fn.__name__
        ours, whole = (costs(each, path, name, side) for each in ("ours", "whole"))
        memory = f"{name}, resident beside the result"
        row = (
            Figure(memory, "B", [ours["bytes"]], "the whole call", [whole["bytes"]]),
            Figure(name, "s", ours["seconds"], "the whole call", whole["seconds"]),
            Figure(name, "s", ours["beside Dask"], "Dask", ours["Dask"]),
        )
        rows.append(row)
        yield from row
    targets = TARGETS_ON_16 if len(os.sched_getaffinity(0)) >= 16 else TARGETS
    for column, target in zip(zip(*rows, strict=True), targets, strict=True):
        ours, theirs = (
            [statistics.geometric_mean(statistics.median(getattr(f, who)) for f in column)]
            for who in ("ours", "theirs")
        )
        name = f"{path.name} on {side} x {side}, geometric mean"
        yield Figure(name, column[0].unit, ours, column[0].peer, theirs, target)


def require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise Unavailable(f"needs {', '.join(missing)}: pip install --group bench")


def figures(options: Options) -> Iterator[Figure]:
    require("scipy", "skimage", "dask")
    yield from functions_in(
        (options.functions or Path(_local_functions.__file__)).resolve(), options.side
    )
