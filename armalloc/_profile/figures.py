"""What a recorder has seen, as the plain data that ``--json`` saves."""

import linecache
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from armalloc._recorder.lines import place_of
from armalloc._recorder.recorder import Recorder

Figures = dict[str, Any]
Origin = tuple[int, int, bool]

_MOST_LINES = 100  # of the user's. One more entry sums up the rest.
_MOST_LIBRARY_LINES = 5  # under each


def memory_figures(recorder: Recorder, home: str, started: float) -> Figures:
    """Files under `home`, the program's own folder, are named from there.

    A file that was edited after the time `started` is not quoted: its lines may have moved.
    """
    shares: dict[tuple[int, bool], list[tuple[int, int, int]]] = defaultdict(list)
    for (user, library, in_worker), size, count in recorder.at_peak():
        shares[user, in_worker].append((size, count, library))
    ranked = sorted(shares.items(), key=lambda item: -sum(part[0] for part in item[1]))
    lines = []
    for (user, in_worker), parts in ranked[:_MOST_LINES]:
        called = [part for part in sorted(parts, reverse=True) if place_of(part[2])]
        libraries = [_library_line(part[2]) | _sum([part]) for part in called[:_MOST_LIBRARY_LINES]]
        line = {"line": name_of((user, 0, in_worker), home), "source": _source(user, started)}
        lines.append(line | _sum(parts) | {"library_lines": libraries})
    if rest := ranked[_MOST_LINES:]:
        line = {"line": f"(in {len(rest):,} more)", "source": ""}
        parts = [part for _, each in rest for part in each]
        lines.append(line | _sum(parts) | {"library_lines": []})
    totals = recorder.totals()
    origin, size = recorder.last_refusal()
    refusal = {"line": name_of(origin, home), "bytes": size} if totals["refusals"] else None
    return totals | {"last_refusal": refusal, "lines": lines}


def name_of(origin: Origin, home: str) -> str:
    """The user's line, such as "solver.py:12"."""
    user, _, in_worker = origin
    place = place_of(user)
    if place is None:
        return "(others)" if user else "(outside your code)"
    file = _cell_name(place[0]) or place[0]
    if os.path.isabs(file):
        spellings = os.path.normpath(file), os.path.realpath(file)
        file = next((each for each in spellings if each.startswith(home)), spellings[0])
    return f"{file.removeprefix(home)}:{place[1]}" + " (workers)" * in_worker


def _sum(parts: list[tuple[int, int, int]]) -> Figures:
    return {"bytes": sum(part[0] for part in parts), "count": sum(part[1] for part in parts)}


def _cell_name(file: str) -> str | None:
    """Such as "In[3]", for the file of a cell of IPython or Jupyter."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell.compile.format_code_name(file) if shell else None
    return str(label[1]) if label else None


def _source(line: int, started: float) -> str:
    place = place_of(line)
    if place is None:
        return ""
    file, number, _ = place
    if file == "<string>" and sys.argv[:1] == ["-c"] and "-c" in sys.orig_argv[:-1]:
        code = sys.orig_argv[sys.orig_argv.index("-c") + 1]
        return "".join(code.split("\n")[number - 1 : number]).strip()
    with suppress(OSError, ValueError):
        if started < os.path.getmtime(file) <= time.time():
            return "(the file has changed)"
    linecache.checkcache(file)  # it may have been edited and reloaded since an earlier report
    return linecache.getline(file, number).strip()


def _library_line(line: int) -> Figures:
    """Its file is named from the folder that it was imported from."""
    file, number, function = place_of(line) or ("", 0, "")
    folders = [os.path.join(folder, "") for folder in sys.path if isinstance(folder, str)]
    folder = max((each for each in folders if file.startswith(each)), key=len, default="")
    return {"line": f"{file.removeprefix(folder)}:{number}", "function": function}
