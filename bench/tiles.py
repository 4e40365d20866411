"""`map_tiles` with its defaults, beside the whole call and Dask; and on files beyond its limit."""

import importlib.util
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import _local_functions
from bench.harness import Figure, Options, Unavailable

LIMIT = 32 << 20
# For the geometric means of memory, time and time beside Dask: on a few cores, and on 16 or more.
TARGETS, TARGETS_ON_16 = (0.1, 0.5, 0.8), (0.2, 0.1, 0.6)


def costs(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench._tiles_process", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def functions_in(path: Path, side: int) -> Iterator[Figure]:
    rows = []
    for fn in runpy.run_path(str(path))["HALOS"]:
        name = fn.__name__
        ours, whole, dask = (costs(each, path, name, side) for each in ("ours", "whole", "dask"))
        memory = f"{name}, resident beside the result"
        row = (
            Figure(memory, "B", [ours["bytes"]], "the whole call", [whole["bytes"]]),
            Figure(name, "s", ours["seconds"], "the whole call", whole["seconds"]),
            Figure(name, "s", dask["ours"], "Dask", dask["seconds"]),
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


def files(kind: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (costs(kind, folder, times * LIMIT, LIMIT) for times in (4, 40))
    for times, each in ((4, small), (40, large)):
        name = f"{kind} of {times} times the limit, resident"
        yield Figure(name, "B", [each["bytes"]], "the limit", [LIMIT], 1.0)
    name = f"{kind} of 40 times the limit"
    yield Figure(name, "B", [large["bytes"]], "4 times", [small["bytes"]], 1.1)
    yield Figure(name, "s", large["seconds"], "ten of 4 times", [10 * small["seconds"][0]], 1.2)


def require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise Unavailable(f"needs {', '.join(missing)}: pip install --group bench")


def figures(options: Options) -> Iterator[Figure]:
    require("scipy", "skimage", "dask")
    yield from functions_in(
        (options.functions or Path(_local_functions.__file__)).resolve(), options.side
    )
    if options.functions is None:
        yield from files("memmap")
        require("zarr", "h5py")
        yield from files("Zarr")
        yield from files("HDF5")
