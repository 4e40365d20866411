"""The driver's maps of a buffer. OpenCL forbids two that overlap, so views share them."""

import threading
from dataclasses import dataclass

import pyopencl as cl

from armalloc.errors import ArmallocError
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.fence import flush


def gaps(start: int, end: int, covered: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The parts of [start, end) that lie in none of the half-open ranges, which all touch it."""
    missing = []
    for low, high in [*sorted(covered), (end, end)]:
        if start < low:
            missing.append((start, low))
        start = max(start, high)
    return missing


def announce_host_writes(queue: cl.CommandQueue, part: cl.Buffer) -> None:
    """Have the driver flush what the host wrote to shared memory that was not mapped.

    OpenCL does not promise that those writes survive the map, so a probe must have shown it.
    """
    DriverMap(queue, part, part.size, 0, cl.map_flags.WRITE_INVALIDATE_REGION).unmap()
    queue.finish()


def fetch_device_writes(queue: cl.CommandQueue, part: cl.Buffer) -> None:
    """Have the driver bring the host's side of shared memory up to date, and leave it unmapped."""
    DriverMap(queue, part, part.size, 0, cl.map_flags.READ).unmap()
    queue.finish()


@dataclass(eq=False)
class Span:
    """Bytes [start, end) of the buffer, and the driver's mapping of them."""

    start: int
    end: int
    mapping: DriverMap
    users: set[int]


class Maps:
    """The maps of one buffer, which starts at `address` on the host.

    `queue` must be one on which nothing waits for long, as the lock is held over its waits.
    """

    def __init__(self, queue: cl.CommandQueue, address: int) -> None:
        self._address = address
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
                for span in list(self._spans):
                    if span.start < end and start < span.end and span.mapping.address:
                        span.users.add(user)
                        held.append((span.start, span.end))
                for low, high in gaps(start, end, held):
                    mapping = DriverMap(self._queue, part, high - low, low - start)
                    if mapping.address != self._address + low:
                        raise ArmallocError(
                            "the driver has moved memory that it kept in one place until now; "
                            "use placement='device', and report it with `armalloc devices --check`"
                        )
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
                flush(self._queue)
