"""Draws the chart of docs/performance.md: `python -m bench._chart OUT.png RESULTS.json...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# A label, the figure's name, and how its peer's name begins.
ROWS = [
    ("acquire and release / MemoryPool", "acquire and release, OpenCL", "MemoryPool"),
    ("contended turn / queue.Queue", "a turn, with 8 threads on 2 pools", "queue"),
    ("Pool, allocate and free / MemoryPool", "OpenCL, allocate and free 1 MiB", "MemoryPool"),
    ("NumPy, 1 MiB temporaries / its own", "NumPy, temporaries of 1 MiB", "NumPy"),
    ("NumPy, 2 KiB temporaries / its own", "NumPy, temporaries of 2 KiB", "NumPy"),
    ("NumPy, 8 elements / its own", "NumPy, temporaries of 8 elements", "NumPy"),
    ("16 MiB round trip, born shared / not", "born shared, to a device and back, 16 MiB", "NumPy"),
    (
        "256 MiB round trip, shared / copying",
        "host to one kernel to host, 256 MiB, loaded.empty arrays in place",
        "enqueue_copy",
    ),
    (
        "256 MiB round trip, own arrays / copying",
        "host to one kernel to host, 256 MiB, ordinary arrays",
        "enqueue_copy",
    ),
    ("one tiny kernel / its bare launch", "GpuAcc, imported, main thread, one tiny kernel", "its"),
    ("100 layers of 16 KiB / fresh Buffers", "a pass of 100 layers of 16 KiB", "fresh"),
    ("100 layers of 1 MiB / fresh Buffers", "a pass of 100 layers of 1 MiB", "fresh"),
    ("demo at 4K / MemoryPool", "the demo at 4K, a frame", "MemoryPool"),
]


def draw(output: str, *result_files: str) -> None:
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    ax, height = figure.subplots(), 0.8 / len(result_files)
    for number, path in enumerate(result_files):
        results = json.loads(Path(path).read_text())
        ratios = [
            next(
                row["score"]
                for row in results["figures"]
                if row["name"] == name and row["peer"].startswith(peer)
            )
            for _, name, peer in ROWS
        ]
        places = [row - 0.4 + (number + 0.5) * height for row in range(len(ROWS))]
        device = results["hardware"]["device"]
        bars = ax.barh(places, [ratio - 1 for ratio in ratios], height, left=1, label=device)
        ax.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    ax.set_xscale("log")
    ticks = [0.05, 0.1, 0.2, 0.5, 1, 2]
    ax.set(
        xlim=(ticks[0], ticks[-1]), xlabel="armalloc's time over the peer's (left of 1 is faster)"
    )
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_yticks(range(len(ROWS)), [label for label, _, _ in ROWS])
    ax.axvline(1, color="black", linewidth=0.8)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(output, dpi=120)


if __name__ == "__main__":
    draw(*sys.argv[1:])
