"""The host's copy of a buffer that it cannot reach."""

import threading
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from armalloc.errors import StateError
from armalloc.memory._host_bytes import PAGE_SIZE, HostBytes, new_host_bytes
from armalloc.memory._storage import bytes_over
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver.device import Device
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._memory.maps import gaps, is_held_for_ever

# Pinned memory transfers fastest, but is taken all at once. So a large buffer gets it only if the
# first view that is mapped is a fair share of it. Ordinary pages are taken as they are touched.
_ALWAYS_PINNED = 64 << 20
_PINNED_SHARE = 16

_by_buffer: "WeakValues[tuple[int, int], Staging]" = WeakValues()


class _Window(NamedTuple):
    """Bytes [start, end) of the buffer, which a view has mapped."""

    start: int
    end: int
    is_fetched: bool  # else some of the copy is garbage until the view's user has written it


class Staging:
    """One copy for all views of a buffer, so that those that overlap see each other's writes.

    Where a view is mapped, the copy is ahead of the buffer. Elsewhere it is out of date.
    """

    @staticmethod
    def of(device: Device, buffer: cl.Buffer) -> "Staging":
        return _by_buffer.setdefault((buffer.int_ptr, buffer.size), Staging(device, buffer.size))

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._size = size
        self._lock = threading.RLock()  # guards the two fields below
        self._copy: HostBytes | None = None
        self._windows: dict[int, _Window] = {}  # by user

    def host_bytes(self, start: int, size: int) -> HostBytes:
        with self._lock:
            if self._copy is None:
                if self._size <= max(_ALWAYS_PINNED, _PINNED_SHARE * size):
                    self._copy = self._device.new_pinned_bytes(self._size)
                else:
                    self._copy = new_host_bytes(self._size, PAGE_SIZE)
            return HostBytes(self._copy.address + start, size, self._copy)

    def enter(
        self, queue: cl.CommandQueue, part: cl.Buffer, start: int, user: int, read: bool
    ) -> None:
        """If `read`, fetch what no one has mapped of `part`, which lies at `start`."""
        end = start + part.size
        with self._lock:
            others = self._overlapping(start, end)
            missing = gaps(start, end, [(other.start, other.end) for other in others])
            if read:
                self.require_fetched(start, end)
                for low, high in missing:
                    cl.enqueue_copy(queue, self._array(low, high), part, src_offset=low - start)
            is_fetched = read or (not missing and all(other.is_fetched for other in others))
            self._windows[user] = _Window(start, end, is_fetched)

    def require_fetched(self, start: int, end: int) -> None:
        if not all(window.is_fetched for window in self._overlapping(start, end)):
            raise StateError(
                "this memory cannot be mapped for reading while it is mapped with 'discard', "
                "which did not copy it from the device; end that block first, or give it 'w'"
            )

    def leave(
        self, queue: cl.CommandQueue, part: cl.Buffer, start: int, user: int, written: bool
    ) -> None:
        if is_held_for_ever(self._lock):
            return
        with self._lock:
            try:
                if written:
                    cl.enqueue_copy(queue, part, self._array(start, start + part.size))
            finally:
                self.forget(user)
        if written:
            finish(queue)  # a blocking write may return before other queues can see it

    def forget(self, user: int) -> None:
        """It takes no lock, since a view may die on any thread at any time."""
        self._windows.pop(user, None)

    def _overlapping(self, start: int, end: int) -> list[_Window]:
        return [w for w in self._windows.copy().values() if w.start < end and start < w.end]

    def _array(self, start: int, end: int) -> NDArray[np.uint8]:
        return bytes_over(self.host_bytes(start, end - start))
