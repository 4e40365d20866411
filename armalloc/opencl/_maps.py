"""The driver's maps of a buffer. OpenCL forbids two that overlap, so views share them."""

import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from sys import is_finalizing

import pyopencl as cl

from armalloc.errors import ArmallocError
from armalloc.opencl._driver import loader
from armalloc.opencl._extensions import check, wrap_buffer

_WAITS = (c_uint, c_void_p, c_void_p)
_map = CFUNCTYPE(
    c_void_p, c_void_p, c_void_p, c_uint, c_uint64, c_size_t, c_size_t, *_WAITS, POINTER(c_int)
)(("clEnqueueMapBuffer", loader))
_unmap = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, *_WAITS)(
    ("clEnqueueUnmapMemObject", loader)
)
_READ_AND_WRITE = int(cl.map_flags.READ | cl.map_flags.WRITE)


class Mapping:
    """A completed map. pyopencl's own aborts the process if the unmap at its death fails."""

    address = 0  # while nothing is mapped

    def __init__(self, queue: cl.CommandQueue, buffer: cl.Buffer, size: int, offset: int = 0):
        self._queue, self._buffer, status = queue, wrap_buffer(buffer.int_ptr), c_int()
        arguments = (queue.int_ptr, buffer.int_ptr, True, _READ_AND_WRITE, offset, size)
        self.address = _map(*arguments, 0, None, None, byref(status)) or 0
        check(status.value, "clEnqueueMapBuffer", ArmallocError)

    def unmap(self) -> None:
        """Enqueue the unmap, unless that is done."""
        if self.address:
            status = _unmap(self._queue.int_ptr, self._buffer.int_ptr, self.address, 0, None, None)
            check(status, "clEnqueueUnmapMemObject", ArmallocError)
            self.address = 0

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if self.address and not is_finalizing():
            self.unmap()
            self._queue.flush()


@dataclass(eq=False)
class Span:
    """Bytes [start, end) of the buffer, and the driver's mapping of them."""

    start: int
    end: int
    mapping: Mapping
    users: int = 1


class Maps:
    """`queue` must be one on which nothing waits for long, as the lock is held over its waits."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._spans: list[Span] = []  # disjoint
        self._lock = threading.RLock()  # a view may die, and leave, under it

    def enter(self, part: cl.Buffer, start: int) -> list[Span]:
        """Map what is not yet mapped of `part`, which lies at `start`. Pass the result to `leave`.

        It maps the part, since no kernel may use any sub-buffer of a mapped parent.
        """
        end, held = start + part.size, []
        with self._lock:
            try:
                for span in sorted(self._spans, key=lambda span: span.start):
                    if span.start < end and start < span.end and span.mapping.address:
                        span.users += 1
                        held.append(span)
                gap_starts = [start, *(span.end for span in held)]
                gap_ends = [*(span.start for span in held), end]
                for low, high in zip(gap_starts, gap_ends, strict=True):
                    if low < high:
                        mapping = Mapping(self._queue, part, high - low, low - start)
                        held.append(Span(low, high, mapping))
                        self._spans.append(held[-1])
            except BaseException:
                self.leave(held)
                raise
        return held

    def leave(self, held: list[Span], wait: bool = True) -> None:
        """Unmap what nobody uses any more. If the driver fails, the next call tries again."""
        with self._lock:
            while held:
                held.pop().users -= 1
            for span in list(self._spans):
                if not span.users:
                    span.mapping.unmap()
            self._spans = [span for span in self._spans if span.mapping.address]
            if wait:
                self._queue.finish()
            else:
                self._queue.flush()
