"""PyOpenCL libraries in fresh processes: with `opencl.install()`, `run` and neither."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench._opencl_programs import LIBRARIES
from bench.dropin_programs import BYTECODE
from bench.harness import Figure, Options, in_turns, opencl_queue

OWN_BYTES = 8 << 20  # armalloc's modules, and the probes of the driver


def run_once(*arguments: str) -> Any:
    command = [sys.executable, *arguments]
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(BYTECODE), "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, env=environment, check=True, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str, rounds: int) -> Iterator[Figure]:
    program = "-m", "bench._opencl_programs", name
    lines = (*program, "--install"), ("-m", "armalloc", "run", *program), program
    # The turn that warms up also fills the driver's cache of kernels.
    installed, run, theirs = in_turns(*(partial(run_once, *line) for line in lines), rounds=rounds)
    if len({each["result"] for each in installed + run + theirs}) > 1:
        raise AssertionError(f"the results of {name} differ")
    for way, ours in ("install()", installed), ("armalloc run", run):
        for key, title, unit in (
            ("resident", "peak resident", "B"),
            ("seconds", "CPU time", "s"),
            ("wall", "time", "s"),
        ):
            pooled, plain = ([each[key] for each in runs] for runs in (ours, theirs))
            bound = 1 + OWN_BYTES / statistics.median(plain) if unit == "B" else 1.05
            yield Figure(f"{name}, {way}, {title}", unit, pooled, "no pool", plain, bound)


def figures(options: Options) -> Iterator[Figure]:
    opencl_queue()  # for its error
    for name, library in LIBRARIES.items():
        if importlib.util.find_spec(library):
            yield from compare(name, rounds=9 if options.long else 3)
        else:
            print(f"  not run: {name}; `pip install {library}`")
