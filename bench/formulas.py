"""Networks that are written as formulas: arithmetic beside numexpr, and SSIM beside pyvips."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench._formulas_process import EXPRESSIONS
from bench.harness import Figure, Options
from bench.tiles import require


def costs(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench._formulas_process", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def figures(options: Options) -> Iterator[Figure]:
    require("numexpr")
    for name in EXPRESSIONS:
        times = costs(name, options.side)
        yield Figure(f"{name}, on values", "s", times["ours"], "numexpr", times["theirs"], 1.0)
    require("scipy", "skimage", "pyvips")
    ours, theirs = (costs(each, options.side)["bytes"] for each in ("network", "pyvips"))
    yield Figure("SSIM, resident with its result", "B", [ours], "pyvips", [theirs], 1.0)
    times = costs("SSIM", options.side)
    yield Figure("SSIM", "s", times["ours"], "pyvips", times["theirs"], 1.15)
