"""Gives new threads an allocator. NumPy keeps its own in a context variable, which they lack."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any

_prepare: Callable[[], object] | None = None


def prepare_new_threads(prepare: Callable[[], object]) -> None:
    """Call `prepare` first in each `threading.Thread` that starts from now on.

    It takes the place of the function given before.
    """
    global _prepare
    previous, _prepare = _prepare, prepare
    if previous is not None:
        return
    # The one public hook, `threading.setprofile`, belongs to profilers. This method also covers
    # subclasses that replace `run`, and adds no frame to a thread's traceback.
    kind: Any = threading.Thread
    bootstrap = kind._bootstrap_inner

    def prepare_and_bootstrap(thread: threading.Thread) -> None:
        assert _prepare is not None
        context = getattr(thread, "_context", None)  # in which it runs, from Python 3.14
        # `start` would wait for ever for a thread that failed here.
        with contextlib.suppress(RuntimeError, MemoryError):
            _prepare()
            if isinstance(context, contextvars.Context):
                context.run(_prepare)
        bootstrap(thread)

    kind._bootstrap_inner = prepare_and_bootstrap
