"""Poison and guard bytes in device memory, for `debug=True`."""

import pyopencl as cl

from armalloc._dropin.debug import GUARD_PATTERN, POISON_PATTERN, DebugInfo
from armalloc.opencl._driver.device import new_private_queue
from armalloc.opencl._driver.sub_buffers import SubBufferFactory

_LONGEST_FILL = 1 << 30  # NVIDIA's driver hangs in a fill of many GiB with a one-byte pattern


class Guards:
    """Works on a queue of its own, so that it never waits for the program's commands."""

    def __init__(self, queue: cl.CommandQueue, debug_info: DebugInfo) -> None:
        self._queue = new_private_queue(queue.context, queue.device)
        self._debug_info = debug_info
        # For each key, a sub-buffer of the block and its guard, and the debug entry.
        self._armed: dict[int, tuple[cl.Buffer, tuple[int, str]]] = {}

    def arm(self, key: int, factory: SubBufferFactory, offset: int, size: int) -> None:
        buffer = factory.create_or_share(offset, size + len(GUARD_PATTERN))
        self._fill(buffer, POISON_PATTERN, 0, size)
        self._fill(buffer, GUARD_PATTERN[:1], size, buffer.size)
        self._armed[key] = buffer, self._debug_info.add(key, size)

    def disarm(self, key: int) -> None:
        """Check and poison a block that no queue can touch any more."""
        if armed := self._armed.pop(key, None):
            buffer, entry = armed
            overrun = self._is_overrun(buffer, entry[0])
            self._fill(buffer, POISON_PATTERN, 0, entry[0])
            if overrun:
                self._debug_info.report(entry, warn=True)

    def inspect(self) -> None:
        for key, armed in self._armed.copy().items():
            buffer, entry = armed
            # Another thread may have freed and reused the block during the read.
            if self._is_overrun(buffer, entry[0]) and self._armed.get(key) is armed:
                self._debug_info.report(entry, warn=False)

    def _fill(self, buffer: cl.Buffer, pattern: bytes, start: int, end: int) -> None:
        for low in range(start, end, _LONGEST_FILL):
            size = min(end - low, _LONGEST_FILL)
            cl.enqueue_fill_buffer(self._queue, buffer, pattern, low, size).wait()

    def _is_overrun(self, buffer: cl.Buffer, size: int) -> bool:
        guard = bytearray(len(GUARD_PATTERN))
        cl.enqueue_copy(self._queue, guard, buffer, src_offset=size)
        return guard != GUARD_PATTERN
