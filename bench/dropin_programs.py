"""Real programs in fresh processes: the NumPy pool beside NumPy's allocator on four mallocs.

`python -m bench.dropin_programs WORKLOAD...` runs some of them once.
"""

import ctypes.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from armalloc.numpy import Pool
from bench._report import describe
from bench._workloads import WORKLOADS
from bench.harness import Figure, Options

POOL, PLAIN, TUNED = "numpy.Pool", "plain NumPy", "tuned glibc"
GIB = str(1 << 30)
BYTECODE = Path(__file__).parents[1] / "build" / "bytecode"

Costs = dict[str, list[float]]


def peers() -> dict[str, dict[str, str]]:
    """The environment of each."""
    found = {PLAIN: {}, TUNED: {"MALLOC_MMAP_THRESHOLD_": GIB, "MALLOC_TRIM_THRESHOLD_": GIB}}
    for name, package in ("mimalloc", "libmimalloc2.0"), ("jemalloc", "libjemalloc2"):
        if library := ctypes.util.find_library(name):
            found[name] = {"LD_PRELOAD": library}
        else:
            print(f"  not run: {name}; on Debian, `sudo apt install {package}`")
    return found


def run_once(workload: str, environment: dict[str, str], pooled: bool) -> dict[str, float]:
    command = [sys.executable, "-m", "bench._in_fresh_process", workload, *["--pool"] * pooled]
    environment = (
        os.environ
        | environment
        | {
            "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin, which would count as CPU time
            "PYTHONPYCACHEPREFIX": str(BYTECODE),  # cached, as it is for installed packages
            "PYTHONDONTWRITEBYTECODE": "",
        }
    )
    done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def measure(workload: str, contenders: dict[str, dict[str, str]], rounds: int) -> dict[str, Costs]:
    costs: dict[str, Costs] = {name: {} for name in contenders}
    run_once(workload, {}, True)  # which compiles what it imports
    order = list(contenders)
    for _ in range(rounds):
        # Each goes first in turn: in a virtual machine, pages that were just used are cheaper.
        order.append(order.pop(0))
        for name in order:
            for what, value in run_once(workload, contenders[name], name == POOL).items():
                costs[name].setdefault(what, []).append(value)
    expected = costs[PLAIN]["result"][0]
    if not all(math.isclose(result, expected, rel_tol=1e-5) for result in costs[POOL]["result"]):
        raise AssertionError(f"the pool changed the result of {workload}")
    return costs


def compare(workloads: Iterable[str], rounds: int) -> Iterator[Figure]:
    others = peers()
    seconds: dict[str, list[float]] = {name: [] for name in (POOL, *others)}
    for workload in workloads:
        costs = measure(workload, {POOL: {}, **others}, rounds)
        ours = costs[POOL]
        bound = 1.15 + (4 << 20) / statistics.median(ours["live"])
        yield Figure(f"{workload}, peak held", "B", ours["held"], "live", ours["live"], bound)
        theirs = costs[PLAIN]["resident"]
        bound = 1.05 + (4 << 20) / statistics.median(theirs)
        yield Figure(f"{workload}, peak resident", "B", ours["resident"], PLAIN, theirs, bound)
        for name in others:
            theirs = costs[name]["seconds"]
            yield Figure(f"{workload}, CPU time", "s", ours["seconds"], name, theirs)
        for name, each in costs.items():
            seconds[name].append(statistics.median(each["seconds"]))
    means = {name: [statistics.geometric_mean(each)] for name, each in seconds.items()}
    for name in others:
        yield Figure("CPU time, geometric mean", "s", means[POOL], name, means[name], 1.0)


def anonymous_bytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous")) << 10


def long_sleep(seconds: int) -> Figure:
    """What is resident after `trim()` and a sleep, in which the kernel may gather huge pages."""
    before = anonymous_bytes()
    with Pool() as pool:
        np.ones(16 << 20)  # so that the small arrays lie where huge pages were asked for
        kept = [np.ones(1 << 15) for _ in range(1024)][::8]
    pool.trim()
    time.sleep(seconds)
    resident, held = anonymous_bytes() - before, pool.managed_bytes
    name = f"resident {seconds} s after trim(), with {len(kept)} scattered arrays"
    return Figure(name, "B", [resident], "held", [held], 1 + (1 << 20) / held)  # Python's objects


def figures(options: Options) -> Iterator[Figure]:
    yield from compare(WORKLOADS, rounds=5)
    yield long_sleep(240 if options.long else 40)


if __name__ == "__main__":
    for figure in compare(sys.argv[1:] or WORKLOADS, rounds=1):
        print(describe(figure), flush=True)
