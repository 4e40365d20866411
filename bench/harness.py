"""What all benchmarks share: a measured comparison, and fair timing."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Unavailable(Exception):
    """This machine lacks what a benchmark needs. The message says how to get it."""


@dataclass(frozen=True)
class Options:
    traces: Path | None = None
    minimalloc: Path | None = None
    long: bool = False
    models: Path | None = None
    functions: Path | None = None
    side: int = 4096

    def trace_files(self, folder: str) -> list[Path]:
        files = sorted((self.traces / folder).glob("*.csv")) if self.traces else []
        if not files:
            raise Unavailable(f"needs --traces DIR with public traces in DIR/{folder}")
        return files


@dataclass(frozen=True)
class Figure:
    """armalloc's samples beside a peer's, or a bound's, from the same run. Lower is better."""

    name: str
    unit: str  # "s", "B", or the name of what is counted
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    at_most: float | None = None  # the target for `score`

    @property
    def score(self) -> float:
        """Our median over the peer's; without a peer, our median."""
        ours = statistics.median(self.ours)
        return ours / statistics.median(self.theirs) if self.theirs else ours

    @property
    def met(self) -> bool | None:
        return None if self.at_most is None else self.score <= self.at_most


def timer(statement: str | Callable[[], object], number: int, **names: Any) -> Callable[[], float]:
    """Return a function that measures the seconds of one `statement`, over `number` runs."""
    loop = timeit.Timer(statement, globals=names)
    return lambda: loop.timeit(number) / number


def in_turns(*contenders: Callable[[], float], rounds: int = 15) -> list[list[float]]:
    """Warm each contender up, then sample them in turn, so that drift touches all alike."""
    samples = [[measure() for measure in contenders] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*samples[1:], strict=True)]


def opencl_queue() -> Any:
    """A queue on the device that PYOPENCL_CTX picks."""
    import pyopencl as cl

    from armalloc.opencl._driver.device import new_queue

    try:
        return new_queue(cl.create_some_context(interactive=False))
    except (cl.Error, RuntimeError) as error:
        raise Unavailable(f"needs an OpenCL device ({error})") from error
