"""Cuts sub-buffers, and keeps them dying in an order that the driver survives.

NVIDIA's driver (seen in 580) crashes if a sub-buffer is destroyed while a younger one of the same
parent lives, once overlapping ones have been used. It destroys a sub-buffer only after its last
command, so the order of the releases is not enough. There, each sub-buffer keeps the one before it
until the driver reports it destroyed.
"""

import threading
import weakref
from collections.abc import Callable

import pyopencl as cl

from armalloc.opencl._extensions import wrap_buffer
from armalloc.opencl._keeper import Keeper, reap

_NVIDIA = 0x10DE

_shared: "weakref.WeakValueDictionary[int, Cutter]" = weakref.WeakValueDictionary()


def tracks_overlaps(context: cl.Context) -> bool:
    """Whether the driver has that fault. Its launches also slow down as overlaps pile up."""
    return context.devices[0].vendor_id == _NVIDIA


class Cutter:
    @staticmethod
    def of(parent: cl.Buffer) -> "Cutter":
        if not tracks_overlaps(parent.context):
            return Cutter(parent, chained=False)
        return _shared.setdefault(parent.int_ptr, Cutter(parent, chained=True))

    def __init__(self, parent: cl.Buffer, chained: bool) -> None:
        self._parent = parent
        self._chained = chained
        self._lock = threading.RLock()  # guards the three fields below
        self.chain_length = 0
        self._youngest: cl.Buffer | None = None
        self._windows: dict[tuple[int, ...], cl.Buffer] = {}

    def __del__(self, reap: Callable[[], None] = reap) -> None:  # globals may be gone at exit
        if self._chained:
            self._windows.clear()
            self._youngest = None
            reap()

    def cut(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """A new sub-buffer. Drop it and never release it, and let it refer to nothing."""
        with self._lock:
            part = self._parent.get_sub_region(origin, size, flags)
            if self._chained:
                if self._youngest is not None:
                    Keeper(part, self._youngest)
                self._youngest = part
                self.chain_length += 1
            return part

    def cut_sparingly(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
        """As `cut`, but equal requests may share a sub-buffer, rather than lengthen a chain."""
        return (self._cut_once if self._chained else self.cut)(origin, size, flags)

    def window(self, origin: int, size: int) -> cl.Buffer:
        """A handle of the caller's own, to a sub-buffer that equal windows share."""
        return wrap_buffer(self._cut_once(origin, size, 0).int_ptr)

    def _cut_once(self, *window: int) -> cl.Buffer:
        with self._lock:
            if window not in self._windows:
                self._windows[window] = self.cut(*window)
            return self._windows[window]
