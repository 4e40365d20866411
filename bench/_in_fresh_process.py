"""Runs one workload, and prints what it cost. Only `--pool` loads armalloc."""

import json
import resource
import sys
import time
from pathlib import Path

from bench._workloads import WORKLOADS


def peak_resident() -> int:
    """Unlike `ru_maxrss`, this does not start at the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) << 10


def main(workload: str, *options: str) -> None:
    program = WORKLOADS[workload]()
    if pooled := "--pool" in options:
        import armalloc.numpy

        pool = armalloc.numpy.Pool()
        pool.install(all_threads=True)
    faults, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.process_time()
    result = program()
    costs = {
        "seconds": time.process_time() - seconds,
        "faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults,
        "resident": peak_resident(),
        "result": result,
    }
    if pooled:
        costs |= {"held": pool.stats().peak_managed_bytes, "live": pool.stats().peak_active_bytes}
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
