"""What ``armalloc run`` tells and saves when its program has ended."""

import json
import os
import select
import sys
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from armalloc._profile.figures import Figures, name_of
from armalloc._profile.recording import Recording
from armalloc._profile.text import MOST_ROWS, counted, describe
from armalloc._text import printable
from armalloc.errors import ArmallocError

if TYPE_CHECKING:
    from armalloc.planning import Trace


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def tell(text: str) -> None:
    """Write to the process's standard error at one go, whatever has become of `sys.stderr`."""
    if sys.__stderr__ is None:
        return
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stream:
        # Otherwise the program closed it, and a file that it opened later has taken the number.
        if os.get_inheritable(2):
            stream.write(text + "\n")


def tell_report(figures: Figures) -> None:
    """A rank's is cut to what a pipe passes on whole, so that no other's gets in between."""
    for rows in range(MOST_ROWS, 0, -1):
        text = describe(figures, rows)
        if figures["rank"] is None or len(text.encode(errors="replace")) < select.PIPE_BUF:
            break
    tell(text)


def save(
    recording: Recording, figures: Figures, paths: dict[str, str], environment: dict[str, str]
) -> None:
    """`paths` are by option. One that fails does not stop the others."""
    from armalloc.planning._disk import write_whole

    trace = _trace(recording) if paths.keys() - {"json"} else None
    for option, path in paths.items():
        try:
            if option == "json" or trace is None:
                write_whole(path, json.dumps(figures, indent=2).encode() + b"\n")
            elif option == "trace":
                trace.save(path)
            else:
                _draw(trace, path, environment)
        except (ArmallocError, OSError, MemoryError) as error:
            tell(printable(f"armalloc: error: {str(error) or 'out of memory'}"))
    if trace is not None and len(trace) < (made := figures["host"]["allocations"]):
        tell(
            f"armalloc: saved {len(trace):,} of {counted(made, 'array')}: "
            "those that were live at the peak, and the largest of the others"
        )


def _trace(recording: Recording) -> "Trace":
    from armalloc.planning import Trace

    rows = sorted(recording.host.lifetimes())
    names = {origin: printable(name_of(origin, recording.home)) for origin in {r[3] for r in rows}}
    ids, seen = [], Counter[str]()
    for name in (names[row[3]] for row in rows):
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    # Renumbered, so that the arrays that were left out leave no gaps in time.
    ticks = sorted({tick for row in rows for tick in row[:2]})
    times = {tick: time for time, tick in enumerate(ticks)}
    lower, upper = [times[row[0]] for row in rows], [times[row[1]] for row in rows]
    return Trace(lower, upper, [row[2] for row in rows], ids=ids)


def _draw(trace: "Trace", picture: str, environment: dict[str, str]) -> None:
    """In a new process: this one can start no threads now, and its matplotlib is the program's."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        trace.save(csv := os.path.join(folder, "trace.csv"))
        command = [sys.executable, "-m", "armalloc", "plan", csv, "--plot", picture]
        subprocess.call(command, stdout=subprocess.DEVNULL, cwd=folder, env=environment)
