"""What ``armalloc run`` tells and saves when its program has ended."""

import linecache
import os
import sys
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from armalloc._text import printable, rounded_bytes
from armalloc.errors import ArmallocError
from armalloc.numpy._observer import Observer

if TYPE_CHECKING:
    from armalloc.planning import Trace

_PEAK_ROWS = 20
_SOURCE_WIDTH = 60


class Report:
    """Files under `home`, the program's own folder, are named from there."""

    def __init__(self, observer: Observer, peak_held: int, home: str) -> None:
        self._observer, self._peak_held, self._home = observer, peak_held, home
        self._lines = observer.lines()

    def write(self, limit: str | None) -> None:
        observer = self._observer
        sizes = {
            "peak live": observer.peak_bytes,
            "peak held": self._peak_held,
            "live at exit": observer.live_bytes,
        } | ({} if limit is None else {"limit": int(limit)})
        width = len(f"{max(sizes.values()):,}")
        rows = [f"armalloc: NumPy made {_arrays(observer.allocations)} in this process"]
        for name, size in sizes.items():
            rows.append(f"{name:<14}{size:>{width},} bytes  {rounded_bytes(size):>11}")
        if observer.refusals:
            line, size = observer.last_refusal()
            rows.append(
                f"refused {_arrays(observer.refusals)}; "
                f"the last, of {size:,} bytes, at {self._name(line)}"
            )
        if observer.missed:
            rows.append(f"there was no memory to count {_arrays(observer.missed)}")
        _tell(*rows, *self._peak_rows())

    def save(self, csv: str | None, picture: str | None, environment: dict[str, str]) -> None:
        try:
            trace = self._trace()
            if csv is not None:
                trace.save(csv)
            if picture is not None:
                _draw(trace, picture, environment)
        except (ArmallocError, OSError, MemoryError) as error:
            _tell(f"armalloc: error: {str(error) or 'out of memory'}")
            return
        if len(trace) < self._observer.allocations:
            _tell(
                f"armalloc: saved {len(trace):,} of {_arrays(self._observer.allocations)}: "
                "those that were live at the peak, and the largest of the others"
            )

    def _peak_rows(self) -> list[str]:
        shares = sorted(self._observer.at_peak(), key=lambda share: -share[1])
        if not shares:
            return []
        listed, rest = shares[:_PEAK_ROWS], shares[_PEAK_ROWS:]
        table = [
            (size, count, self._name(line), self._source(line)) for line, size, count in listed
        ]
        if rest:
            _, sizes, counts = zip(*rest, strict=True)
            table.append((sum(sizes), sum(counts), f"in {len(rest):,} more", ""))
        cells = [(f"{size:,} bytes", _arrays(count), *text) for size, count, *text in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return ["", "live at the peak:"] + [
            f"  {size:>{widths[0]}}  {count:<{widths[1]}}  {name:<{widths[2]}}  {source}".rstrip()
            for size, count, name, source in cells
        ]

    def _name(self, line: int) -> str:
        file, number, in_worker = self._lines[line]
        if file is None:
            return f"({number})"
        if os.path.isabs(file):
            file = os.path.normpath(file)
            for spelling in (file, os.path.realpath(file)):
                if spelling.startswith(self._home):
                    file = spelling.removeprefix(self._home)
                    break
        return printable(f"{file}:{number}") + " (workers)" * in_worker

    def _source(self, line: int) -> str:
        file, number, _ = self._lines[line]
        text = linecache.getline(file, int(number)).strip() if file else ""
        return text if len(text) <= _SOURCE_WIDTH else text[: _SOURCE_WIDTH - 3] + "..."

    def _trace(self) -> "Trace":
        from armalloc.planning import Trace

        rows = sorted(self._observer.lifetimes())
        lower, upper, sizes, lines = ([row[column] for row in rows] for column in range(4))
        names = {line: self._name(line) for line in set(lines)}
        ids, seen = [], Counter[str]()
        for name in map(names.__getitem__, lines):
            seen[name] += 1
            ids.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
        # Renumbered, so that the arrays that were left out leave no empty stretches of time.
        times = {tick: time for time, tick in enumerate(sorted({*lower, *upper}))}
        return Trace([times[t] for t in lower], [times[t] for t in upper], sizes, ids=ids)


def _draw(trace: "Trace", picture: str, environment: dict[str, str]) -> None:
    """In a new process: this one can start no threads now, and its matplotlib is the program's."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        trace.save(csv := os.path.join(folder, "trace.csv"))
        command = [sys.executable, "-m", "armalloc", "plan", csv, "--plot", picture]
        subprocess.call(command, stdout=subprocess.DEVNULL, cwd=folder, env=environment)


def _arrays(count: int) -> str:
    return f"{count:,} array{'s' * (count != 1)}"


def _tell(*rows: str) -> None:
    """Write to the process's standard error, whatever the program has made of `sys.stderr`."""
    if sys.__stderr__ is None:
        return
    with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stream:
        stream.writelines(printable(row) + "\n" for row in rows)
