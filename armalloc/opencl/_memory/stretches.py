"""Stretches of host memory that were made to be shared, found again by an array's address."""

import bisect
import contextlib
import operator
import threading
import weakref
from collections.abc import Callable
from sys import is_finalizing

import numpy as np
import pyopencl as cl

from armalloc._native.finalizer import finalizer
from armalloc._tensor_info import TensorInfo
from armalloc.errors import ArmallocError, MemoryImportError
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import bytes_over
from armalloc.opencl._driver.deferred_release import keep_until_idle, reap
from armalloc.opencl._driver.interception import Tracker
from armalloc.opencl._driver.quirks import tracks_overlaps
from armalloc.opencl._memory.maps import announce_host_writes, fetch_device_writes, gaps
from armalloc.opencl._memory.storages import ClStorage, ClView, MappedStorage

# On a driver that slows down as overlapping sub-buffers pile up, and must keep them all.
_MOST_PLACES = 128

_lock = threading.RLock()  # guards the two names below
# By address. A dead stretch stays listed until a sweep, so that its death need take no lock.
_listed: "list[tuple[int, weakref.ref[Stretch]]]" = []
_sweep_at = 64

_address = operator.itemgetter(0)


class Stretch:
    """Ordinary pages, in which each array has the rest of its last cache line to itself.

    It is listed for as long as it lives. Live stretches do not overlap.
    """

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address = address
        self.size = size
        self._owner = owner
        _list(self)

    def host_bytes(self, size: int) -> HostBytes:
        """Its first `size` bytes, which keep it alive."""
        return HostBytes(self.address, size, self)


def _list(stretch: Stretch) -> None:
    global _sweep_at
    with _lock:
        if len(_listed) >= _sweep_at:
            _listed[:] = [entry for entry in _listed if entry[1]() is not None]
            _sweep_at = 2 * len(_listed) + 64
        # Those that start within it are dead, and would hide it from a search.
        low = bisect.bisect_left(_listed, stretch.address, key=_address)
        high = bisect.bisect_left(_listed, stretch.address + stretch.size, key=_address)
        _listed[low:high] = [(stretch.address, weakref.ref(stretch))]


def stretch_around(address: int, size: int) -> Stretch | None:
    with _lock:
        index = bisect.bisect_right(_listed, address, key=_address)
        stretch = _listed[index - 1][1]() if index else None
    return stretch if stretch and address + size <= stretch.address + stretch.size else None


class DriverStretch(Stretch):
    """A driver's own buffer, which kernels and the host use with no map between them.

    `is_pooled` says that an array's bytes go to another array when it dies.
    """

    def __init__(self, storage: ClStorage, is_pooled: bool = False) -> None:
        assert storage.host_bytes is not None
        self.storage = storage
        self._is_pooled = is_pooled
        self._places: set[tuple[int, int]] = set()
        super().__init__(storage.host_bytes.address, storage.size)

    def origin_of(self, address: int) -> int:
        """Where `address` lies in the storage's buffer."""
        return self.storage.origin + address - self.address

    def part(self, queue: cl.CommandQueue, host_bytes: HostBytes) -> ClStorage:
        """A storage over `host_bytes`, which lie within this stretch."""
        if self._is_pooled and tracks_overlaps(self.storage.device.context):
            place = host_bytes.address, host_bytes.size
            if place not in self._places and len(self._places) >= _MOST_PLACES:
                raise MemoryImportError(
                    f"{_MOST_PLACES} other places in its stretch of memory have been imported, "
                    "and more would slow this driver's kernels down"
                )
            self._places.add(place)
            _ = self.storage.cutter  # one for all its parts, whose order of death matters here
        part = self._new_part(queue, self.origin_of(host_bytes.address), host_bytes)
        part.owner = self, _KeptUntilIdle(part.tracker, host_bytes) if self._is_pooled else None
        return part

    def _new_part(self, queue: cl.CommandQueue, origin: int, host_bytes: HostBytes) -> ClStorage:
        part = self.storage.part(queue, origin, host_bytes.size)
        part.host_bytes = host_bytes
        return part


class _KeptUntilIdle:
    """The buffer outlives its kernels by itself, but an array's place in a pool does not."""

    def __init__(self, tracker: Tracker, host_bytes: HostBytes) -> None:
        self._tracker, self._kept = tracker, [host_bytes]

    @finalizer
    def __del__(self, keep: Callable[..., None] = keep_until_idle) -> None:  # globals go at exit
        with contextlib.suppress(ArmallocError):  # then it is kept for good
            keep(self._tracker.queues(), self._kept)


class HandedStretch(DriverStretch):
    """A driver's own buffer, in which the two sides see each other's writes only by way of maps.

    The host uses its arrays at any time, but for those that are lent to the device. With many in
    one stretch, it cannot stay mapped, so each is mapped for a moment when it changes hands.
    """

    storage: MappedStorage

    def __init__(self, storage: ClStorage, is_pooled: bool = False) -> None:
        self._lock = threading.RLock()  # a part may die, and give up its loan, under it
        self._loans: dict[int, tuple[int, int]] = {}  # the bytes of the buffer, by part
        super().__init__(storage, is_pooled)

    def _new_part(self, queue: cl.CommandQueue, origin: int, host_bytes: HostBytes) -> ClStorage:
        buffer, size = self.storage.buffer, host_bytes.size
        part = LentStorage(queue, buffer, size, origin=origin, host_bytes=host_bytes)
        part.maps, part.is_shared, part.stretch = self.storage.maps, True, self
        return part

    def lend(self, part: "LentStorage") -> None:
        """Let kernels see what the host wrote there. It may be repeated."""
        start, end = part.origin, part.origin + part.size
        with self._lock:
            self._loans.pop(id(part), None)
            # Where another part is lent, the host's side is out of date, and would undo results.
            lent = [(a, b) for a, b in self._loans.copy().values() if a < end and start < b]
            for low, high in gaps(start, end, lent):
                announce_host_writes(part.device.queue, part.window(), low - start, high - start)
            self._loans[id(part)] = start, end

    def take_back(self, part: "LentStorage") -> None:
        """Let the host see what kernels wrote there. They must have ended."""
        self._loans.pop(id(part), None)
        fetch_device_writes(part.device.queue, part.window())

    def give_up(self, part: "LentStorage") -> None:
        """End the loan, if there is one, whatever kernels still run."""
        self._loans.pop(id(part), None)


class HeldStretch(HandedStretch):
    """One array, which is mapped whenever it is not lent, as OpenCL asks."""

    def __init__(self, storage: MappedStorage) -> None:
        self._borrowers: set[int] = set()  # the lock guards this and the next
        self._is_held = False
        super().__init__(storage)
        self._hold(keep_contents=False)

    def _new_part(self, queue: cl.CommandQueue, origin: int, host_bytes: HostBytes) -> ClStorage:
        if host_bytes.size != self.size:
            raise MemoryImportError(
                "it is part of an array from empty(), which this driver shares only as a whole"
            )
        return super()._new_part(queue, origin, host_bytes)

    def lend(self, part: "LentStorage") -> None:
        with self._lock:
            if not self._borrowers:
                self._hold(keep_contents=True)
                self._is_held = False
                self.storage.maps.leave(id(self))
            self._borrowers.add(id(part))

    def take_back(self, part: "LentStorage") -> None:
        with self._lock:
            was_lent = id(part) in self._borrowers
            self._borrowers.discard(id(part))
            if not self._borrowers:
                self._hold(keep_contents=not was_lent)

    def give_up(self, part: "LentStorage") -> None:
        if id(part) in self._borrowers:
            with contextlib.suppress(ArmallocError):  # the next loan maps it
                self.take_back(part)

    def _hold(self, keep_contents: bool) -> None:
        """After a map has failed, the host goes on writing, and the next map would lose that."""
        if self._is_held:
            return
        array = bytes_over(self.storage.host_bytes)
        saved = array.copy() if keep_contents else None
        self.storage.maps.enter(self.storage.buffer, 0, id(self))
        if saved is not None:
            array[:] = saved
        self._is_held = True


class LentStorage(MappedStorage):
    """An array in a HandedStretch, imported."""

    excludes_owner = True
    stretch: HandedStretch

    def window(self) -> cl.Buffer:
        buffer: cl.Buffer = self.view(0, TensorInfo(self.size, np.uint8)).buffer
        return buffer

    def claim(self) -> None:
        self.stretch.lend(self)

    def take_from_owner(self, view: ClView, queue: cl.CommandQueue) -> None:
        self.stretch.lend(self)

    def give_to_owner(self, view: ClView, queue: cl.CommandQueue) -> None:
        self._finish_or_abandon(queue)
        self.stretch.take_back(self)

    def publish(self, view: ClView, queue: cl.CommandQueue) -> None:
        self.give_to_owner(view, queue)

    def abandon(self) -> None:
        self.stretch.give_up(self)

    @finalizer
    def __del__(
        self, reap: Callable[[], None] = reap, is_exiting: Callable[[], bool] = is_finalizing
    ) -> None:
        try:
            if not is_exiting() and hasattr(self, "stretch"):  # Ctrl-C may cut its making short
                self.abandon()
        finally:
            super().__del__(reap)
