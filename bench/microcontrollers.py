"""Public TFLite models: estimates of their arenas beside measured ones, and what tiles save."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.harness import Figure, Options, Unavailable

# What a prototype reached on a Cortex-M4, with one stage: the arena, and the share of multiplies
# that it added.
PROTOTYPE = {
    "tflm_mobilenet_v2": (872_772, 0.086),
    "mcunet_vww": (161_312, 0.02),
    "tflm_person_detect": (73_252, 0.074),
    "mcunet_detection": (356_544, None),
}


def figures(options: Options) -> Iterator[Figure]:
    if options.models is None or not (options.models / "arenas.csv").exists():
        raise Unavailable("needs --models DIR with public models and their arenas.csv")
    if not all(map(find_spec, ("tflite", "tflite_micro"))):
        raise Unavailable("needs the extra tflite, and TFLite Micro: make setup")
    yield from estimates(options.models)
    for name, (arena, share) in PROTOTYPE.items():
        yield from tiles(options.models / f"{name}.tflite", arena, share)


def command(path: Path, *options: str) -> dict[str, Any]:
    arguments = [sys.executable, "-m", "armalloc", "plan", str(path), "--json", *options]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)


def estimates(folder: Path) -> Iterator[Figure]:
    with (folder / "arenas.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = {row["model"] for row in rows}
    reports = {name: command(folder / f"{name}.tflite", "--inplace", "--reorder") for name in names}
    wrong, worse, excess = 0, 0, []
    for row in rows:
        ours = reports[row["model"]]["kernels"][row["kernels"]]
        wrong += ours["size_unplanned"] != int(row["head"])
        worse += ours["arena"] > ours["arena_unplanned"]
        excess.append(ours["arena_unplanned"] - int(row["smallest_arena"]))
    for name, count in (
        ("unplanned heads that are mispredicted", wrong),
        ("arenas that a plan enlarges", worse),
        ("arenas below the smallest that loads", sum(each < 0 for each in excess)),
    ):
        yield Figure(f"{name}, of {len(rows)}", "rows", [count], at_most=0)
    yield Figure("most that an arena exceeds the smallest", "B", [max(excess)], at_most=1024)


def tiles(path: Path, arena: int, share: float | None) -> Iterator[Figure]:
    """Raises unless the tiled model gives its source's outputs."""
    from tests.planning.formats.tflite import interpreter

    options = "--tile", "--kernels", "cmsis-nn-dsp"
    with tempfile.TemporaryDirectory() as folder:
        tiled, started = Path(folder, "tiled.tflite"), time.perf_counter()
        report = command(path, *options, "--inplace", "--reorder", "-o", str(tiled))
        seconds = time.perf_counter() - started
        with redirect_stdout(None):  # its wrapper prints a line for each model
            own, ours = (interpreter.run(each.read_bytes(), runs=1) for each in (path, tiled))
    if ours.outputs != own.outputs:
        raise AssertionError(f"{path.name} is tiled wrongly")
    yield Figure(f"{path.stem} in tiles, arena", "B", [report["arena"]], "prototype", [arena], 1)
    yield Figure(f"{path.stem} in tiles, planning", "s", [seconds], at_most=10)
    within = command(path, *options, "--capacity", str(arena))
    for label, each in (("", report), (" in the prototype's arena", within)):
        own, extra = each["tiles"]["multiplies"], each["tiles"]["extra_multiplies"]
        name, most = f"{path.stem} in tiles{label}", share and 1 + share
        yield Figure(name, "multiplies", [own + extra], "untiled", [own], most)
