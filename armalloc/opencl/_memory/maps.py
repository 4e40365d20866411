"""The driver's maps of a buffer. OpenCL forbids two that overlap, so views share them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from sys import is_finalizing
from typing import Any, NamedTuple

import pyopencl as cl

from armalloc.errors import ArmallocError, StateError
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.fence import flush


def gaps(start: int, end: int, covered: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The parts of [start, end) that lie in none of the half-open ranges, which all touch it."""
    missing = []
    for low, high in [*sorted(covered), (end, end)]:
        if start < low:
            missing.append((start, low))
        start = max(start, high)
    return missing


def is_held_for_ever(lock: Any, is_exiting: Callable[[], bool] = is_finalizing) -> bool:
    """Whether a daemon thread died with it at exit, when open maps are still being closed."""
    return is_exiting() and not lock.acquire(blocking=False)


def announce_host_writes(queue: cl.CommandQueue, part: cl.Buffer, start: int, end: int) -> None:
    """Have the driver flush what the host wrote to shared memory that was not mapped.

    OpenCL does not promise that those writes survive the map, so a probe must have shown it.
    """
    DriverMap(queue, part, end - start, start, cl.map_flags.WRITE_INVALIDATE_REGION).unmap()
    queue.finish()


def fetch_device_writes(queue: cl.CommandQueue, part: cl.Buffer) -> None:
    """Have the driver bring the host's side of shared memory up to date, and leave it unmapped."""
    DriverMap(queue, part, part.size, 0, cl.map_flags.READ).unmap()
    queue.finish()


class Claim(NamedTuple):
    """A thread's request to map `part`, which lies at `start` of the buffer."""

    part: cl.Buffer
    start: int
    thread: int


@dataclass(eq=False)
class Span:
    """Bytes [start, end) of the buffer, and the driver's mapping of them."""

    start: int
    end: int
    mapping: DriverMap
    maker: int  # the user through whose part it was mapped
    users: dict[int, Claim]

    def needs_remap(self) -> bool:
        """Its maker has left, and its mapping would keep kernels from the rest of that part.

        While another thread uses it, it stays: a new mapping could lose that thread's writes.
        """
        threads = {claim.thread for claim in self.users.values()}
        return self.maker not in self.users and threads == {threading.get_ident()}


class Maps:
    """The maps of one buffer, which starts at `address` on the host.

    `queue` must be one on which nothing waits for long, as the lock is held over its waits.
    """

    def __init__(self, queue: cl.CommandQueue, address: int) -> None:
        self._address = address
        self._queue = queue
        self._spans: list[Span] = []  # disjoint
        self._displaced: set[int] = set()  # users whose span was unmapped, and not yet replaced
        self._lock = threading.RLock()  # a view may die, and leave, under it

    def enter(self, part: cl.Buffer, start: int, user: int) -> None:
        """Map what is not yet mapped of `part`, which lies at `start`.

        It maps the part, since no kernel may use any sub-buffer of a mapped parent.
        """
        # A handle of our own, since a view's refers to the storage, and so to this object.
        claim = Claim(wrap_buffer(part.int_ptr), start, threading.get_ident())
        with self._lock:
            try:
                self._cover(user, claim)
            except BaseException:
                self.leave(user)
                raise

    def leave(self, user: int, wait: bool = True, remap: bool = False) -> None:
        """Unmap what nobody uses any more. If the driver fails, the next call tries again.

        With `remap`, which needs `wait`, those who shared its mappings get mappings of their own.
        """
        if is_held_for_ever(self._lock):
            return
        with self._lock:
            moving: dict[int, Claim] = {}
            for span in list(self._spans):
                if span.users.pop(user, None) and remap and span.needs_remap():
                    moving |= span.users
                    self._displaced.update(span.users)
                    span.users.clear()
            was_displaced = user in self._displaced
            self._displaced.discard(user)
            for span in list(self._spans):
                if not span.users:
                    span.mapping.unmap()
            self._spans = [span for span in self._spans if span.mapping.address]
            if not wait:
                flush(self._queue)
                return
            for other, claim in moving.items():
                self._cover(other, claim)
                self._displaced.discard(other)
            self._queue.finish()
        if was_displaced:
            raise StateError(
                "this map was lost when the unmap of one that overlaps it failed, "
                "so kernels may not see what was written since; map it and write again"
            )

    def _cover(self, user: int, claim: Claim) -> None:
        start, end, held = claim.start, claim.start + claim.part.size, []
        for span in list(self._spans):
            if span.start < end and start < span.end and span.mapping.address:
                span.users[user] = claim
                held.append((span.start, span.end))
        mapping = None
        try:
            for low, high in gaps(start, end, held):
                mapping = DriverMap(self._queue, claim.part, high - low, low - start)
                if mapping.address != self._address + low:
                    raise ArmallocError(
                        "the driver has moved memory that it kept in one place until now; "
                        "use placement='device', and report it with `armalloc devices --check`"
                    )
                self._spans.append(Span(low, high, mapping, user, {user: claim}))
        except BaseException:
            if mapping is not None and not any(span.mapping is mapping for span in self._spans):
                mapping.unmap()  # a traceback would keep it
            raise
