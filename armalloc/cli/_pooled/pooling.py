"""Puts a pool, and an observer of it, under a running program."""

import importlib
import os
import sys
import threading
from contextlib import suppress

import numpy as np

import armalloc
from armalloc.cli._pooled.report import Report
from armalloc.numpy import Pool
from armalloc.numpy._observer import Observer
from armalloc.numpy._threads import prepare_new_threads

MOST_OTHERS = 20_000  # arrays in a trace, beside those that are live at the peak


class Pooling:
    """`search_path` and `environment` are as they were before the program began."""

    def __init__(
        self, options: dict[str, str], search_path: list[str], environment: dict[str, str]
    ) -> None:
        self._options, self._environment = options, environment
        self._pool = Pool(int(options["limit"]) if "limit" in options else None)
        self._pool.install(all_threads=True)
        self._observer = None
        traces = "trace" in options or "plot" in options
        if traces:  # now, since the program may change `sys.path`, and exit is late for imports
            importlib.import_module("armalloc.planning")
        if "quiet" in options and not traces:
            return
        libraries = _library_folders(search_path)
        own = _own_files(options, search_path)
        self._observer = observer = Observer(own, ("<", *libraries), MOST_OTHERS * traces)
        observer.install()
        prepare_new_threads(observer.install)
        if threading.current_thread() is threading.main_thread():
            observer.follow_this_thread()
        os.register_at_fork(after_in_child=observer.stop)

    def finish(self) -> None:
        if self._observer is None:
            return
        self._observer.stop()
        options = self._options
        report = Report(self._observer, self._pool.stats().peak_managed_bytes, options["home"])
        for stream in (sys.stdout, sys.stderr):  # so that the report comes last
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        if "quiet" not in options:
            report.write(options.get("limit"))
        if "trace" in options or "plot" in options:
            report.save(options.get("trace"), options.get("plot"), self._environment)


def _library_folders(search_path: list[str]) -> list[str]:
    """The standard library, NumPy, armalloc, and wherever packages are installed."""
    folders = [os.path.dirname(module.__file__ or "") for module in (os, np, armalloc)]
    for folder in search_path:
        with suppress(OSError):
            if any(name.endswith(".dist-info") for name in os.listdir(folder)):
                folders.append(folder)
    return [os.path.join(folder, "") for folder in folders]


def _own_files(options: dict[str, str], search_path: list[str]) -> tuple[str, ...]:
    """The program itself is the user's code, even if it is installed."""
    if "script" in options:
        return options["script"], "<stdin>"
    package = options["module"].partition(".")[0]
    return tuple(os.path.join(path, package + end) for path in search_path for end in ("/", ".py"))
