"""What `armalloc run` costs: its report beside the bare pools, and the command beside `python`."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import armalloc.opencl
from armalloc._profile.recording import Recording, classify_files
from armalloc.numpy import Pool
from bench import _opencl_programs, _workloads
from bench.dropin_programs import BYTECODE
from bench.harness import Figure, Options, in_turns, opencl_queue


def program_seconds(program: _workloads.Program, is_recorded: bool) -> float:
    recording = Recording(os.getcwd()) if is_recorded else None
    start = time.process_time()
    program()
    seconds = time.process_time() - start
    if recording is not None:
        recording.stop()
    return seconds


def report_cost(name: str, program: _workloads.Program, rounds: int) -> Figure:
    """In one process and without the imports, which would water the cost down."""
    measures = (partial(program_seconds, program, is_recorded) for is_recorded in (True, False))
    ours, theirs = in_turns(*measures, rounds=rounds)
    return Figure(f"{name}, CPU with the report", "s", ours, "the pool", theirs)


def reports(rounds: int) -> Iterator[Figure]:
    classify_files((), sys.path)
    Pool().install(all_threads=True)
    costs = []
    for name, prepare in _workloads.WORKLOADS.items():
        costs.append(report_cost(name, prepare(), rounds))
        yield costs[-1]
    mean = statistics.geometric_mean(cost.score for cost in costs)
    yield Figure("CPU with the report, geometric mean", "%", [100 * mean], "the pool", [100], 1.05)


def device_report() -> Figure:
    opencl_queue()  # for its error
    armalloc.opencl.install()
    cost = report_cost("PyOpenCL's arithmetic", _opencl_programs.arithmetic(), rounds=100)
    return Figure(cost.name, cost.unit, cost.ours, cost.peer, cost.theirs, 1.05)


def process_seconds(*arguments: str) -> float:
    """With bytecode cached, as it is for installed packages."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(BYTECODE), "PYTHONDONTWRITEBYTECODE": ""}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=environment | {"OPENBLAS_NUM_THREADS": "1"},  # its idle threads spin
        capture_output=True,
        check=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def commands() -> Iterator[Figure]:
    def compare(*program: str, rounds: int) -> list[list[float]]:
        lines = ("-m", "armalloc", "run", *program), program
        return in_turns(*(partial(process_seconds, *line) for line in lines), rounds=rounds)

    ours, theirs = compare("-c", "import numpy", rounds=9)
    yield Figure("CPU to start, import NumPy and end", "s", ours, "python", theirs)
    pairs = [compare("-m", "bench._workloads", name, rounds=1) for name in _workloads.WORKLOADS]
    ours, theirs = (
        [statistics.geometric_mean(seconds for (seconds,) in column)]
        for column in zip(*pairs, strict=True)
    )
    yield Figure("CPU of the whole process, geometric mean", "s", ours, "python", theirs)


def figures(options: Options) -> Iterator[Figure]:
    yield from commands()
    yield from reports(rounds=15 if options.long else 5)
    yield device_report()
