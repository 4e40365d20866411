"""How children hand their figures to the main process: one file each, in a folder that it owns."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

from armalloc._profile.figures import Figures
from armalloc._recorder.lines import place_of
from armalloc._recorder.recorder import Recorder

_HELPERS = ("resource_tracker import main", "forkserver import main")


def is_helper() -> bool:
    """Whether Python started as a server of multiprocessing or joblib, which outlives a program."""
    return any(helper in word for helper in _HELPERS for word in sys.orig_argv)


class Child:
    """Its file stays empty until it ends, so the main process can count those that never report."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, f"{time.monotonic_ns():020}-{os.getpid()}")
        self._write("")

    def report(self, figures: Figures) -> None:
        self._write(json.dumps(figures))

    def _write(self, text: str) -> None:
        with suppress(OSError), open(self._path, "w") as file:  # the main process may have ended
            file.write(text)

    def end_program_if_a_task_is_lost(self, recorder: Recorder, main: int) -> None:
        """A pool of processes waits for ever for a task that its worker had no room to receive."""
        (_, library, _), _ = recorder.last_refusal()
        file, _, function = place_of(library) or ("", 0, "")
        was_receiving = file.endswith("/multiprocessing/queues.py") and function == "get"
        if was_receiving and os.path.exists(self._path):
            with suppress(OSError):
                os.kill(main, signal.SIGTERM)


def collect(folder: str) -> Figures:
    """The children's figures, oldest first. It removes the folder."""
    names, children = [], []
    with suppress(OSError):
        names = sorted(os.listdir(folder))
    for name in names:
        with suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            children.append(json.load(file))
    shutil.rmtree(folder, ignore_errors=True)
    return {"children": children, "children_unreported": len(names) - len(children)}
