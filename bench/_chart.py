"""Draws the chart of docs/performance.md: `python -m bench._chart OUT.png RESULTS.json...`."""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# A label, a suite, a pattern for its figures' names, and how their peer's name begins. A bar is
# the geometric mean of the figures that match.
ROWS = [
    ("map_tiles / the whole call", "tiles", ".*geometric mean", "the whole call"),
    ("map_tiles / Dask", "tiles", ".*geometric mean", "Dask"),
    ("three formulas / numexpr", "formulas", ".*", "numexpr"),
    ("SSIM / pyvips", "formulas", ".*", "pyvips"),
    ("eight stencil kernels in tiles / whole", "stages", ".*(device|ordinary arrays)", "the whole"),
    ("the demo at 4K / MemoryPool", "device", "the demo at 4K.*", "MemoryPool"),
    ("256 MiB to a kernel and back / copies", "device", ".*empty arrays in place", "enqueue_copy"),
    ("NumPy pool / NumPy", "dropin_programs", ".*(peak resident|geometric mean)", "plain"),
    ("NumPy pool / tuned glibc", "dropin_programs", ".*geometric mean", "tuned"),
    ("OpenCL pool, seven traces / MemoryPool", "dropin_loops", ".*, a pass", "MemoryPool"),
    ("the same, with a launch on each buffer", "dropin_loops", ".*, launching.*", "MemoryPool"),
    ("one tiny kernel / its bare launch", "runtime", ".*imported, main thread.*add_kernel", "its"),
]
PANELS = {"s": "time", "B": "bytes"}
TICKS = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2]


def ratios(figures: list[dict[str, Any]], unit: str) -> dict[int, float]:
    """The ratio of each row that was measured, by its place."""
    found = {}
    for place, (_, suite, name, peer) in enumerate(ROWS):
        scores = [
            each["score"]
            for each in figures
            if (each["suite"], each["unit"]) == (suite, unit)
            if re.fullmatch(name, each["name"]) and each["peer"].startswith(peer)
        ]
        if scores:
            found[place] = statistics.geometric_mean(scores)
    return found


def draw(output: str, *result_files: str) -> None:
    machines = defaultdict(list)
    for path in result_files:
        results = json.loads(Path(path).read_text())
        hardware = results["hardware"]
        machines[f"{hardware['cpu']}; {hardware['device']}"] += results["figures"]
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes, height = figure.subplots(1, len(PANELS), sharey=True), 0.8 / len(machines)
    for ax, (unit, title) in zip(axes, PANELS.items(), strict=True):
        for number, figures in enumerate(machines.values()):
            found = ratios(figures, unit)
            places = [place - 0.4 + (number + 0.5) * height for place in found]
            widths = [ratio - 1 for ratio in found.values()]
            bars = ax.barh(places, widths, height, left=1, color=f"C{number}")
            ax.bar_label(bars, [f"{ratio:.2f}" for ratio in found.values()], padding=3, fontsize=8)
        ax.set(xscale="log", xlim=(TICKS[0], TICKS[-1]), xlabel=f"{title}, over the peer's")
        ax.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        ax.axvline(1, color="black", linewidth=0.8)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(ROWS)), [row[0] for row in ROWS])
    axes[0].invert_yaxis()
    figure.legend(axes[0].containers, machines, loc="outside upper center", frameon=False)
    figure.savefig(output, dpi=120)


if __name__ == "__main__":
    draw(*sys.argv[1:])
