"""The driver's maps of a buffer. OpenCL forbids two that overlap, so views share them."""

import threading
from dataclasses import dataclass

import pyopencl as cl

from armalloc.opencl._driver.driver_map import DriverMap


@dataclass(eq=False)
class Span:
    """Bytes [start, end) of the buffer, and the driver's mapping of them."""

    start: int
    end: int
    mapping: DriverMap
    users: set[int]


class Maps:
    """`queue` must be one on which nothing waits for long, as the lock is held over its waits."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._spans: list[Span] = []  # disjoint
        self._lock = threading.RLock()  # a view may die, and leave, under it

    def enter(self, part: cl.Buffer, start: int, user: int) -> None:
        """Map what is not yet mapped of `part`, which lies at `start`.

        It maps the part, since no kernel may use any sub-buffer of a mapped parent.
        """
        end, held, mapping = start + part.size, [], None
        with self._lock:
            try:
                for span in sorted(self._spans, key=lambda span: span.start):
                    if span.start < end and start < span.end and span.mapping.address:
                        span.users.add(user)
                        held.append(span)
                gap_starts = [start, *(span.end for span in held)]
                gap_ends = [*(span.start for span in held), end]
                for low, high in zip(gap_starts, gap_ends, strict=True):
                    if low < high:
                        mapping = DriverMap(self._queue, part, high - low, low - start)
                        self._spans.append(Span(low, high, mapping, {user}))
            except BaseException:
                if mapping is not None and not any(s.mapping is mapping for s in self._spans):
                    mapping.unmap()  # a traceback would keep it
                self.leave(user)
                raise

    def leave(self, user: int, wait: bool = True) -> None:
        """Unmap what nobody uses any more. If the driver fails, the next call tries again."""
        with self._lock:
            for span in list(self._spans):
                span.users.discard(user)
            for span in list(self._spans):
                if not span.users:
                    span.mapping.unmap()
            self._spans = [span for span in self._spans if span.mapping.address]
            if wait:
                self._queue.finish()
            else:
                self._queue.flush()
