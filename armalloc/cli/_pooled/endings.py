"""Gets a report out of a program that ends without `atexit`.

This is loaded by its path as Python starts, so it may import only what is built in.
"""

import _signal  # type: ignore[import-not-found]
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import NoReturn

_SIGNALS = _signal.SIGTERM, _signal.SIGHUP
_SECONDS_TO_REPORT = 30


class _Handler(int):
    """It equals `SIG_DFL`, so a program that asks finds the signal unhandled, as under `python`."""

    handle: "Callable[[int], None]"

    def __call__(self, number: int, _frame: object) -> None:
        self.handle(number)


class Endings:
    """Calls `finish`, with what must follow it, before a fatal signal and before `os._exit`."""

    def __init__(
        self, finish: "Callable[[Callable[[], None]], None]", termination: "ModuleType"
    ) -> None:
        self._finish, self._termination = finish, termination
        self._handler = _Handler(_signal.SIG_DFL)
        self._handler.handle = self._finish_and_die
        self.handle_signals()
        exit_now = os._exit

        def _exit(status: int) -> "NoReturn":
            try:
                finish(lambda: None)
            finally:
                exit_now(status)

        _exit.__module__, _exit.__qualname__ = "os", "_exit"  # so that it still pickles
        os._exit = _exit

    def handle_signals(self) -> None:
        """Those that the program does not. Only the main thread may call it."""
        for number in _SIGNALS if os.getpid() != 1 else ():  # a container's first ignores them
            if self._termination.has_default_action(number):
                _signal.signal(number, self._handler)  # `signal` would make a plain 0 of it
                self._termination.set_deadline_for(number)

    def leave_signals(self) -> None:
        for number in _SIGNALS:
            if _signal.getsignal(number) is self._handler:
                _signal.signal(number, _signal.SIG_DFL)

    def _finish_and_die(self, number: int) -> None:
        def die() -> None:
            _signal.signal(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)

        self._termination.extend_deadline(_SECONDS_TO_REPORT)
        self._finish(die)
