"""How children hand their figures to the main process: as rows of JSON in one file, the mailbox.

The file has no name, so it goes however the program ends. Children reach it through /proc.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress

from armalloc._profile.figures import Figures
from armalloc._recorder.lines import place_of
from armalloc._recorder.recorder import Recorder
from armalloc.cli._pooled.output import tell

_HELPERS = ("resource_tracker import main", "forkserver import main")


def is_helper() -> bool:
    """Whether Python started as a server of multiprocessing or joblib, which outlives a program."""
    return any(helper in word for helper in _HELPERS for word in sys.orig_argv)


class Child:
    """It signs in without figures, so the main process can count those that never report."""

    def __init__(self, mailbox: str) -> None:
        self._mailbox, self._key = mailbox, (time.monotonic_ns(), os.getpid())
        self.reports = 0
        self._write(None)

    def report(self, figures: Figures) -> None:
        """The latest counts."""
        self.reports += 1
        self._write(figures)

    def _write(self, figures: Figures | None) -> None:
        # One write, so that no other child's gets in between. The main process may have ended.
        with suppress(OSError), open(_path_of(self._mailbox), "ab", buffering=0) as file:
            file.write(f"\n{json.dumps([*self._key, figures])}".encode())

    def end_program_if_a_task_is_lost(self, recorder: Recorder, main: int) -> None:
        """A pool of processes waits for ever for a task that its worker had no room to receive."""
        (_, library, _), _ = recorder.last_refusal()
        file, _, function = place_of(library) or ("", 0, "")
        if file.endswith("/multiprocessing/queues.py") and function == "get":
            with suppress(OSError):
                _path_of(self._mailbox)  # for its error, if the program has ended
                os.kill(main, signal.SIGTERM)


def _path_of(mailbox: str) -> str:
    """The name is checked, since another file or process may have taken the same number."""
    path, _, name = mailbox.partition(" ")
    if os.readlink(path) != name:
        raise FileNotFoundError(path)
    return path


def collect(mailbox: str) -> Figures:
    """The children's figures, oldest first."""
    latest = {}
    try:
        with open(_path_of(mailbox), "rb") as file:
            for row in file:
                with suppress(ValueError):  # a child was killed as it wrote
                    start, pid, figures = json.loads(row)
                    latest[start, pid] = figures
    except OSError:
        tell("armalloc: the program closed the file for its children's figures, so they are lost")
        return {}
    children = [latest[key] for key in sorted(latest) if latest[key] is not None]
    return {"children": children, "children_unreported": len(latest) - len(children)}
