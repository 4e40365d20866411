"""Puts pools under a running program, records it, and reports when it ends."""

import importlib
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from armalloc._native.termination import call_in_main_thread
from armalloc._profile.figures import Figures
from armalloc._profile.recording import Recording, classify_files
from armalloc._profile.resident import resident_bytes
from armalloc._recorder.numpy_observer import on_refusal
from armalloc._recorder.trimming import set_numpy_pool
from armalloc.cli._pooled import children, output
from armalloc.cli._pooled.refusals import end_when_a_thread_is_refused
from armalloc.numpy import Pool
from armalloc.numpy._scope import set_default_pool

MOST_OTHERS = 20_000  # arrays in a trace, beside those that are live at the peak
_MOST_EARLY_REPORTS = 16  # of a child, so that a loop of refusals takes bounded room
_FILE_OPTIONS: tuple[str, ...] = "json", "trace", "plot"


class Pooling:
    """`search_path` and `environment` are as they were before the program began.

    `own_imports` gives a context in which the program's modules hide none of the standard ones.
    """

    def __init__(
        self,
        options: dict[str, str],
        search_path: list[str],
        environment: dict[str, str],
        own_imports: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._options, self._environment, self._own_imports = options, environment, own_imports
        self._limit = int(options["limit"]) if "limit" in options else None
        self._paths = {name: options[name] for name in _FILE_OPTIONS if name in options}
        self._pool = Pool(self._limit)
        set_default_pool(self._pool)
        if self._limit is not None:
            end_when_a_thread_is_refused()
        self._recording: Recording | None = None
        self._child: children.Child | None = None
        self._finishing = threading.RLock()
        self._afterwards: list[Callable[[], None]] = []
        if "records" not in options:
            return
        classify_files(_own_files(options, search_path), search_path)
        if options["main"] == str(os.getpid()):
            if self._paths:  # now, since a module may refuse to load as Python exits
                importlib.import_module("armalloc.planning")
            traces = bool(self._paths.keys() - {"json"})
            self._recording = Recording(options["home"], MOST_OTHERS * traces)
        elif options["unforked"] != str(os.getpid()) or not children.is_helper():
            self._start_as_child()
        os.register_at_fork(after_in_child=self._after_fork)

    def add_devices(self) -> None:
        from armalloc.opencl import install
        from armalloc.opencl._driver.observer import observe

        install()
        set_numpy_pool(self._pool)
        if "records" in self._options:
            observe(False)

    def _start_as_child(self) -> None:
        self._child = children.Child(self._options["children"])
        self._recording = Recording(self._options["home"])
        on_refusal(lambda: call_in_main_thread(self._report_early))

    def _report_early(self) -> None:
        """joblib kills its workers when a task fails, so a refusal cannot wait for their end."""
        child, recording = self._child, self._recording
        if child and recording and child.reports < _MOST_EARLY_REPORTS:
            with suppress(MemoryError), self._own_imports():
                child.report(self._figures(recording))

    def _after_fork(self) -> None:
        self._finishing, self._afterwards = threading.RLock(), []
        if self._recording is not None:
            self._recording.stop()
            # Freeing its records would make the child copy their pages.
            self._inherited, self._recording = self._recording, None
        if "children" in self._options:
            self._start_as_child()

    def finish(self) -> None:
        if self._recording is not None and self._child is None:
            output.flush_streams()  # so that the report comes last
        self.finish_and_then(lambda: None)

    def finish_and_then(self, action: Callable[[], None]) -> None:
        """A signal may call this while it runs. Then its action waits for the report."""
        with self._finishing:
            self._afterwards.append(action)
            if len(self._afterwards) > 1:
                return
            recording, self._recording = self._recording, None
            try:
                if recording is not None:
                    recording.stop()
                    with self._own_imports():
                        self._report(recording)
            finally:
                while self._afterwards:
                    self._afterwards.pop()()

    def _figures(self, recording: Recording) -> Figures:
        options = self._options
        figures = recording.figures(resident_bytes()[1])
        figures["host"]["peak_held_bytes"] = self._pool.stats().peak_managed_bytes
        figures["limit"] = self._limit
        figures["rank"] = int(options["rank"]) if "rank" in options else None
        return figures

    def _report(self, recording: Recording) -> None:
        options, figures = self._options, self._figures(recording)
        if self._child is not None:
            self._child.report(figures)
            self._child.end_program_if_a_task_is_lost(recording.host, int(options["main"]))
            return
        if "children" in options:
            figures |= children.collect(options["children"])
        if "quiet" not in options:
            output.tell_report(figures)
        if self._paths:
            output.save(recording, figures, self._paths, self._environment)


def _own_files(options: dict[str, str], search_path: list[str]) -> tuple[str, ...]:
    """The program itself is the user's code, even if it is installed."""
    if "module" not in options:
        return (options["script"],) if "script" in options else ()
    package = options["module"].partition(".")[0]
    return tuple(os.path.join(path, package + end) for path in search_path for end in ("/", ".py"))
