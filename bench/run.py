"""What `armalloc run` costs: its report beside the bare pool, and the command beside `python`."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from armalloc.cli._pooled.pooling import Pooling
from bench import _workloads
from bench.harness import Figure, Options, in_turns


def program_seconds(install: Callable[[], None], program: _workloads.Program) -> float:
    install()
    start = time.process_time()
    program()
    return time.process_time() - start


def process_seconds(bytecode: str, *arguments: str) -> float:
    """With bytecode cached in the folder given, as it is for installed packages."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        check=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def reports() -> Iterator[Figure]:
    """In one process and without the imports, which would water the cost down."""
    pooling = Pooling({"script": _workloads.__file__}, sys.path, {})
    for name, prepare in _workloads.WORKLOADS.items():
        program = prepare()
        observed, bare = (
            partial(program_seconds, allocator.install, program)
            for allocator in (pooling._observer, pooling._pool)
        )
        ours, theirs = in_turns(observed, bare)
        yield Figure(f"{name}, CPU with the report", "s", ours, "the pool", theirs, 1.05)


def commands(bytecode: str) -> Iterator[Figure]:
    def compare(*program: str, rounds: int) -> list[list[float]]:
        lines = ("-m", "armalloc", "run", *program), program
        measures = (partial(process_seconds, bytecode, *line) for line in lines)
        return in_turns(*measures, rounds=rounds)

    Path(bytecode, "idle.py").write_text("import numpy")
    ours, theirs = compare(os.path.join(bytecode, "idle.py"), rounds=5)
    yield Figure("CPU to start, import NumPy and end", "s", ours, "python", theirs)
    pairs = [compare("-m", "bench._workloads", name, rounds=1) for name in _workloads.WORKLOADS]
    ours, theirs = (
        [statistics.geometric_mean(seconds for (seconds,) in column)]
        for column in zip(*pairs, strict=True)
    )
    yield Figure("CPU of the whole process, geometric mean", "s", ours, "python", theirs)


def figures(options: Options) -> Iterator[Figure]:
    yield from reports()
    with tempfile.TemporaryDirectory() as bytecode:
        yield from commands(bytecode)
