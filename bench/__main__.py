"""Run the benchmarks, print each comparison, and save all samples as JSON."""

import argparse
import json
import multiprocessing
import os
import pkgutil
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from bench._report import run_suite
from bench.harness import Options, Unavailable, opencl_queue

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--traces", type=Path, help="folder of public traces")
    parser.add_argument("--models", type=Path, help="folder of public models, and their baselines")
    parser.add_argument("--minimalloc", type=Path, help="MiniMalloc's program, to time it")
    parser.add_argument("--long", action="store_true", help="add the 60-second searches")
    parser.add_argument("--functions", type=Path, help="file of functions to tile, and their HALOS")
    parser.add_argument("--side", type=int, default=4096, help="of the images that are tiled")
    parser.add_argument("--json", type=Path, default=Path("bench-results.json"))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    options = Options(
        args.traces, args.minimalloc, args.long, args.models, args.functions, args.side
    )

    facts = hardware()
    print("\n".join(f"{name}: {fact}" for name, fact in facts.items()))
    rows = []
    for suite in args.suites or SUITES:
        # A process each, since what one suite frees changes how the C library serves the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows += process.submit(run_suite, suite, options).result()
    args.json.write_text(json.dumps({"hardware": facts, "figures": rows}, indent=1, default=float))
    print(f"\n{sum(row['met'] is False for row in rows)} targets missed; saved {args.json}")


if __name__ == "__main__":
    main()
