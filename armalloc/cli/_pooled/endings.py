"""Gets a report out of a program that ends without `atexit`, or would never end."""

import _signal  # type: ignore[import-not-found]
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from armalloc._native import termination
from armalloc.cli._pooled.output import flush_streams, tell

_SIGNALS = signal.SIGTERM, signal.SIGHUP
_SECONDS_TO_REPORT = 30


class _Handler(int):
    """It equals `SIG_DFL`, so a program that asks finds the signal unhandled, as under `python`."""

    finish: Callable[[Callable[[], None]], None]

    def __call__(self, number: int, _frame: object) -> None:
        def die() -> None:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

        termination.extend_deadline(_SECONDS_TO_REPORT)
        self.finish(die)


class Endings:
    """Calls `finish`, with what must follow it, before a fatal signal and before `os._exit`."""

    def __init__(self, finish: Callable[[Callable[[], None]], None]) -> None:
        self._handler = _Handler(signal.SIG_DFL)
        self._handler.finish = finish
        self._handled: list[int] = []
        if threading.current_thread() is threading.main_thread():
            self._handle_signals()
        else:
            termination.call_in_main_thread(self._handle_signals)
        exit_now = os._exit

        @functools.wraps(exit_now)
        def finish_and_exit(status: int) -> NoReturn:
            try:
                finish(lambda: None)
            finally:
                exit_now(status)

        os._exit = finish_and_exit

    def _handle_signals(self) -> None:
        for number in _SIGNALS if os.getpid() != 1 else ():  # a container's first ignores them
            if termination.has_default_action(number):
                _signal.signal(number, self._handler)  # `signal` would make a plain 0 of it
                termination.set_deadline_for(number)
                self._handled.append(number)

    def leave_signals(self) -> None:
        for number in self._handled:
            if signal.getsignal(number) == signal.SIG_DFL:  # else the program has taken it over
                signal.signal(number, signal.SIG_DFL)


def end_when_a_thread_is_refused() -> None:
    """Libraries such as `multiprocessing` wait for ever for a thread of theirs that has died."""
    show = threading.excepthook

    def show_and_end(failure: threading.ExceptHookArgs) -> None:
        show(failure)
        if issubclass(failure.exc_type, MemoryError):
            flush_streams()
            tell("armalloc: a thread died of --limit, so the program ends here")
            try:
                _end_workers()
            finally:
                os._exit(1)

    threading.excepthook = show_and_end


def _end_workers() -> None:
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return
    process.BaseProcess.start = lambda _: threading.Event().wait()  # a pool would replace them
    workers = process.active_children()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(1)
