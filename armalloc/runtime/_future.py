"""The future of a submitted run, which Ctrl-C cannot leave locked."""

import threading
from concurrent.futures import Future
from typing import Any

from armalloc._threads import replace_condition


class RunFuture(Future[dict[str, Any]]):
    def __init__(self) -> None:
        super().__init__()
        replace_condition(self, "_condition")
        self._ended = ended = threading.Lock()
        ended.acquire()
        self.add_done_callback(lambda _: ended.release())

    def wait(self, seconds: float) -> None:
        """Until it is done, or for `seconds`. `concurrent.futures.wait` takes locks in Python."""
        if self._ended.acquire(timeout=seconds):
            self._ended.release()
