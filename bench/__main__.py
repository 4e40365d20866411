"""Run the benchmarks, print each comparison, and save all samples as JSON."""

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.harness import Figure, Options, Unavailable, opencl_queue

SUITES = sorted(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name != "harness" and not module.name.startswith("_")
)


def hardware() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    facts = {
        "cpu": f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores",
        "software": f"Python {platform.python_version()}, NumPy {np.__version__}",
    }
    try:
        device = opencl_queue().device
        facts["device"] = f"{device.name.strip()}, driver {device.driver_version}"
    except Unavailable:
        facts["device"] = "none"
    return facts


def quantity(samples: Sequence[float], unit: str) -> str:
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(samples)
    if unit == "s":
        scales = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
        scale, name = next((pair for pair in scales if median >= pair[0]), scales[-1])
        text = f"{median / scale:.3g} {name}"
    else:
        text = f"{median:,.0f} {unit}"
    if len(samples) > 2 and median:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        text += f" ±{(high - low) / 2 / median:.0%}"
    return text


def describe(figure: Figure) -> str:
    text = f"  {figure.name}: {quantity(figure.ours, figure.unit)}"
    if figure.theirs:
        text += f" | {figure.peer}: {quantity(figure.theirs, figure.unit)}"
        text += f" | ratio {figure.score:.4g}"
    if figure.at_most is not None:
        text += f" | at most {figure.at_most:.4g}: {'met' if figure.met else 'MISSED'}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--traces", type=Path, help="folder of public traces")
    parser.add_argument("--minimalloc", type=Path, help="MiniMalloc's program, to time it")
    parser.add_argument("--long", action="store_true", help="add the runs that take minutes")
    parser.add_argument("--json", type=Path, default=Path("bench-results.json"))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    options = Options(args.traces, args.minimalloc, args.long)

    facts = hardware()
    print("\n".join(f"{name}: {fact}" for name, fact in facts.items()))
    rows = []
    for suite in args.suites or SUITES:
        print(f"\n{suite}", flush=True)
        try:
            for figure in importlib.import_module(f"bench.{suite}").figures(options):
                print(describe(figure), flush=True)
                verdict = {"suite": suite, "score": figure.score, "met": figure.met}
                rows.append(dataclasses.asdict(figure) | verdict)
        except Unavailable as reason:
            print(f"  not run: {reason}")
    args.json.write_text(json.dumps({"hardware": facts, "figures": rows}, indent=1, default=float))
    print(f"\n{sum(row['met'] is False for row in rows)} targets missed; saved {args.json}")


if __name__ == "__main__":
    main()
