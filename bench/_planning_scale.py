"""How planning copes with size: time, memory, and how soon a search stops."""

import _thread
import multiprocessing
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from armalloc.errors import TraceError
from armalloc.planning import Trace, plan, plan_blobs, read_trace, validate
from bench.harness import Figure, in_turns, timer


def all_alive(count: int = 200_000) -> Iterator[Figure]:
    random = np.random.default_rng(0)
    lower, length, size = random.integers(1, count, (3, count))
    trace = Trace(lower, count + length, size, alignment=random.choice([16, 64, 256], count))
    offsets = plan(trace).offsets
    for name, call in {
        "plan": lambda: plan(trace),
        "plan_blobs": lambda: plan_blobs(trace),
        "validate": lambda: validate(trace, offsets),
    }.items():
        (seconds,) = in_turns(timer(call, 1), rounds=3)
        yield Figure(f"{name}, {count:,} buffers all alive", "s", seconds, at_most=5)


def tenfold(trace: Trace) -> Iterator[Figure]:
    """Ten copies of a trace, each starting halfway through the last, so that all are linked."""
    shift = np.repeat(np.arange(10) * (trace.upper.max() // 2), len(trace))
    lower, upper, size = (np.tile(column, 10) for column in (trace.lower, trace.upper, trace.size))
    large = Trace(lower + shift, upper + shift, size)
    ours, theirs = in_turns(timer(lambda: plan(large), 1), timer(lambda: plan(trace), 1), rounds=3)
    name = f"quick plan, {len(large):,} buffers"
    yield Figure(name, "s", ours, f"{len(trace):,} buffers", theirs, 25)
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        resident = fresh.apply(planning_peak, (large,))
    yield Figure(f"{name}, whole process", "B", [resident], "1 GiB", [1 << 30], 1)
    yield from stopping(trace)


def planning_peak(trace: Trace) -> int:
    plan(trace)
    return resident_peak()


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def one_long_line() -> Iterator[Figure]:
    name = "refusing a CSV that is one line of 200 MiB"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "line.csv")
        path.write_bytes(b"1," * (100 << 20))
        ours, theirs = in_turns(timer(lambda: refuse(path), 1), timer(path.read_bytes, 1), rounds=3)
        yield Figure(name, "s", ours, "reading its bytes", theirs, 0.1)
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            resident = fresh.apply(refuse, (path,))
        yield Figure(f"{name}, whole process", "B", [resident], "300 MB", [300_000_000], 1)


def refuse(path: Path) -> int:
    """Have a file refused, and return the most memory that this process has held."""
    try:
        read_trace(path)
    except TraceError:
        return resident_peak()
    raise AssertionError("the file was meant to be refused")


def stopping(trace: Trace) -> Iterator[Figure]:
    # Alignments that do not divide each other put the bound out of reach, so the search goes on.
    endless = Trace(trace.lower, trace.upper, trace.size, np.arange(len(trace)) % 5 + 60)

    def overrun(limit: float) -> float:
        return timer(lambda: plan(endless, time_limit=limit), 1)() - limit

    def deafness(delay: float) -> float:
        start = time.perf_counter()
        threading.Timer(delay, _thread.interrupt_main).start()
        try:
            plan(endless, time_limit=60)
        except KeyboardInterrupt:
            return time.perf_counter() - start - delay
        raise AssertionError("the search was meant to outlast the interrupt")

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for name, late in (("past the time limit", overrun), ("to hear Ctrl-C", deafness)):
        seconds = max(late(moment) for moment in (0.01, 0.1, 0.3, 0.6, 1, 1.5))
        yield Figure(f"longest {name}, {len(trace):,} buffers", "s", [seconds], at_most=0.2)
