"""What commands tell the terminal and the shell."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from armalloc._text import printable

SUCCESS = 0
NO_FIT = 1  # also a plan that is not valid
BAD_INPUT = 2
INTERRUPTED = 130  # as a shell reports SIGINT
BROKEN_PIPE = 141  # and SIGPIPE

_ERASE_LINE = "\r\x1b[K"
_REDRAW_SECONDS = 0.1


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def complain(message: str) -> None:
    if sys.stderr:
        with suppress(OSError):
            print(f"armalloc: {printable(message)}", file=sys.stderr)


@contextmanager
def status_line(text: Callable[[], str]) -> Iterator[None]:
    """On a terminal, show the seconds that the block has run and `text()`; erase them after."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    started, done = time.monotonic(), threading.Event()

    def draw() -> None:
        with suppress(OSError):
            while not done.wait(_REDRAW_SECONDS):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                line = f"{time.monotonic() - started:.1f} s  {text()}"
                print(_ERASE_LINE + line[: width - 3], end="", file=sys.stderr, flush=True)
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
