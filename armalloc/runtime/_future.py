"""The future of a submitted run, which Ctrl-C cannot leave locked."""

import threading
from concurrent.futures import Future
from typing import Any

from armalloc._threads import replace_condition
from armalloc.runtime._mutex import Mutex


class RunFuture(Future[dict[str, Any]]):
    def __init__(self, layer_lock: Mutex | None) -> None:
        super().__init__()
        self._layer_lock = layer_lock
        replace_condition(self, "_condition")
        self._ended = ended = threading.Lock()
        ended.acquire()
        self.add_done_callback(lambda _: ended.release())

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # a traceback has this frame, which would close a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._layer_lock is None or self.done():
            return super().exception(timeout)
        # If a layer is the caller, the run may need the layer lock.
        return self._layer_lock.call_released(super().exception, timeout)

    def wait(self, seconds: float) -> None:
        """Until it is done, or for `seconds`. `concurrent.futures.wait` takes locks in Python."""
        if self._ended.acquire(timeout=seconds):
            self._ended.release()
