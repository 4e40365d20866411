"""Ends a program that would wait for ever for a thread that died of ``--limit``."""

import os
import sys
import threading

from armalloc.cli._pooled.output import flush_streams, tell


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
