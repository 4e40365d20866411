"""Host memory that was made to be shared, registered so that an array's address finds it."""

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
from armalloc.opencl._memory.storages import ClStorage, MappedStorage

# On a driver that slows down as overlapping sub-buffers pile up, and must keep them all.
_MOST_PLACES = 128

_lock = threading.RLock()  # guards the two names below
# By address. Dead memory stays listed until a sweep, so that a finalizer need take no lock.
_listed: "list[tuple[int, weakref.ref[RegisteredMemory]]]" = []
_sweep_at = 64

_address = operator.itemgetter(0)


class RegisteredMemory:
    """Ordinary pages, in which each array has the rest of its last cache line to itself.

    It is listed for as long as it lives. Live ranges do not overlap.
    """

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address = address
        self.size = size
        self._owner = owner
        _list(self)

    def host_bytes(self, size: int) -> HostBytes:
        """Its first `size` bytes, which keep it alive."""
        return HostBytes(self.address, size, self)


def _list(memory: RegisteredMemory) -> None:
    global _sweep_at
    with _lock:
        if len(_listed) >= _sweep_at:
            _listed[:] = [entry for entry in _listed if entry[1]() is not None]
            _sweep_at = 2 * len(_listed) + 64
        # Those that start within it are dead, and would hide it from a search.
        low = bisect.bisect_left(_listed, memory.address, key=_address)
        high = bisect.bisect_left(_listed, memory.address + memory.size, key=_address)
        _listed[low:high] = [(memory.address, weakref.ref(memory))]


def registered_around(address: int, size: int) -> RegisteredMemory | None:
    with _lock:
        index = bisect.bisect_right(_listed, address, key=_address)
        memory = _listed[index - 1][1]() if index else None
    return memory if memory and address + size <= memory.address + memory.size else None


class DriverMemory(RegisteredMemory):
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
        """A storage over `host_bytes`, which lie within this memory."""
        if self._is_pooled and tracks_overlaps(self.storage.device.context):
            place = host_bytes.address, host_bytes.size
            if place not in self._places and len(self._places) >= _MOST_PLACES:
                raise MemoryImportError(
                    f"{_MOST_PLACES} other places in its region have been imported, "
                    "and more would slow this driver's kernels down"
                )
            self._places.add(place)
            _ = self.storage.factory  # one for all its parts, whose order of death matters here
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


class NonCoherentMemory(DriverMemory):
    """A driver's own buffer, in which the two sides see each other's writes only by way of maps.

    The host uses its arrays at any time, but for those that the device has. The buffer holds many,
    so it cannot stay mapped. Each is mapped for a moment as it passes between host and device.
    """

    storage: MappedStorage

    def __init__(self, storage: ClStorage, is_pooled: bool = False) -> None:
        self._lock = threading.RLock()  # a part's finalizer may run under it
        self._on_device: dict[int, tuple[int, int]] = {}  # the bytes of the buffer, by part
        super().__init__(storage, is_pooled)

    def _new_part(self, queue: cl.CommandQueue, origin: int, host_bytes: HostBytes) -> ClStorage:
        buffer, size = self.storage.buffer, host_bytes.size
        part = NonCoherentStorage(queue, buffer, size, origin=origin, host_bytes=host_bytes)
        part.maps, part.is_shared, part.memory = self.storage.maps, True, self
        return part

    def give_to_device(self, part: "NonCoherentStorage") -> None:
        """Let kernels see what the host wrote there. It may be repeated."""
        start, end = part.origin, part.origin + part.size
        with self._lock:
            self._on_device.pop(id(part), None)
            # Where the device has another part, the host's bytes are stale, and would undo results.
            in_use = [(a, b) for a, b in self._on_device.copy().values() if a < end and start < b]
            for low, high in gaps(start, end, in_use):
                announce_host_writes(part.device.queue, part.window(), low - start, high - start)
            self._on_device[id(part)] = start, end

    def take_from_device(self, part: "NonCoherentStorage") -> None:
        """Let the host see what kernels wrote there. They must have ended."""
        self._on_device.pop(id(part), None)
        fetch_device_writes(part.device.queue, part.window())

    def abandon(self, part: "NonCoherentStorage") -> None:
        """Forget that the device has it, whatever kernels still run."""
        self._on_device.pop(id(part), None)


class PersistentlyMappedMemory(NonCoherentMemory):
    """One array, which is mapped whenever the device does not have it, as OpenCL asks."""

    def __init__(self, storage: MappedStorage) -> None:
        self._users: set[int] = set()  # the lock guards this and the next
        self._is_mapped = False
        super().__init__(storage)
        self._map(keep_contents=False)

    def _new_part(self, queue: cl.CommandQueue, origin: int, host_bytes: HostBytes) -> ClStorage:
        if host_bytes.size != self.size:
            raise MemoryImportError(
                "it is part of an array from empty(), which this driver shares only as a whole"
            )
        return super()._new_part(queue, origin, host_bytes)

    def give_to_device(self, part: "NonCoherentStorage") -> None:
        with self._lock:
            if not self._users:
                self._map(keep_contents=True)
                self._is_mapped = False
                self.storage.maps.leave(id(self))
            self._users.add(id(part))

    def take_from_device(self, part: "NonCoherentStorage") -> None:
        with self._lock:
            was_in_use = id(part) in self._users
            self._users.discard(id(part))
            if not self._users:
                self._map(keep_contents=not was_in_use)

    def abandon(self, part: "NonCoherentStorage") -> None:
        if id(part) in self._users:
            with contextlib.suppress(ArmallocError):  # the next `give_to_device` maps it
                self.take_from_device(part)

    def _map(self, keep_contents: bool) -> None:
        """After a map has failed, the host goes on writing, and the next map would lose that."""
        if self._is_mapped:
            return
        array = bytes_over(self.storage.host_bytes)
        saved = array.copy() if keep_contents else None
        self.storage.maps.enter(self.storage.buffer, 0, id(self))
        if saved is not None:
            array[:] = saved
        self._is_mapped = True


class NonCoherentStorage(MappedStorage):
    """An array in a NonCoherentMemory, imported."""

    excludes_owner = True
    is_mapped_for_owner = False
    memory: NonCoherentMemory

    def window(self) -> cl.Buffer:
        buffer: cl.Buffer = self.view(0, TensorInfo(self.size, np.uint8)).buffer
        return buffer

    def take_from_owner(self) -> None:
        self.memory.give_to_device(self)

    def give_to_owner(self, queue: cl.CommandQueue) -> None:
        self._finish_or_abandon(queue)
        self.memory.take_from_device(self)

    def abandon(self) -> None:
        self.memory.abandon(self)

    @finalizer
    def __del__(
        self, reap: Callable[[], None] = reap, is_exiting: Callable[[], bool] = is_finalizing
    ) -> None:
        try:
            if not is_exiting() and hasattr(self, "memory"):  # Ctrl-C may cut its making short
                self.abandon()
        finally:
            super().__del__(reap)
