"""A network's own memory on an OpenCL device, and the memory that it imports there."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.memory._storage import bytes_over
from armalloc.opencl._memory.staging import Staging
from armalloc.opencl._memory.storages import ClStorage, ClView
from armalloc.runtime._backends.base import Bytes, Import
from armalloc.runtime._backends.cl_arrays import DeviceMemory


class ViewMemory(DeviceMemory):
    """A view of a storage, which nothing else maps while a run has it."""

    def __init__(self, view: ClView) -> None:
        super().__init__(view.buffer, None)
        self.zero_copy = view.storage.zero_copy
        self._view = view
        self._queues: dict[int, cl.CommandQueue] = {}  # that have used it, by id

    def prepare(self, queue: cl.CommandQueue) -> None:
        if id(queue) not in self._queues:
            self._view.storage.tracker.add(queue)
            self._queues[id(queue)] = queue
        self.unmap(queue)
        self.queue = queue

    def whole_view(self) -> ClView:
        return self._view

    def map(self, queue: cl.CommandQueue) -> NDArray[Any]:
        if not self.zero_copy:
            return self.staged
        self.is_mapped = True
        array: NDArray[Any] = self._view.map(queue)
        return array

    def unmap(self, queue: cl.CommandQueue) -> None:
        if self.is_mapped:
            while self._view.maps:
                self._view.unmap(queue)
            self._view.bind(queue)  # which repeats an unmap that the driver failed
            self.is_mapped = False

    @contextlib.contextmanager
    def mapped(self, queue: cl.CommandQueue, write: bool) -> Iterator[NDArray[Any]]:
        """Zero-copy memory, either to read or to overwrite."""
        self.is_mapped = True
        with self._view.mapped(queue, read=not write, write=write) as array:
            yield array
        self.is_mapped = False

    @cached_property
    def staged(self) -> Bytes:
        """Its place in the staging buffer that all views of its storage share.

        The runtime makes its own transfers, since a map would move all of it for a small shape.
        """
        view, storage = self._view, self._view.storage
        if not view.info.nbytes:
            return np.empty(0, np.uint8)
        self._staging = Staging.of(storage.device, storage.buffer)
        return bytes_over(self._staging.host_bytes(storage.origin + view.offset, view.info.nbytes))


class ClImport(Import):
    """Unless it is coherent, OpenCL has it from the first run's start to the last run's end."""

    def __init__(self, storage: ClStorage, info: TensorInfo) -> None:
        self._storage, self._view = storage, storage.view(0, info)
        self.memory, self.nbytes = ViewMemory(self._view), info.nbytes
        self.needs_handover = storage.needs_handover
        self._lock = threading.RLock()  # guards the three fields below
        self._is_kept = False
        self._runs: set[int] = set()  # by queue
        self.is_with_owner = storage.excludes_owner

    def begin(self, queue: cl.CommandQueue) -> None:
        with self._lock:
            if self.is_with_owner:
                self._view.take_from_owner(queue)
                self.is_with_owner = False
            self._runs.add(id(queue))

    def end(self, queue: cl.CommandQueue, idle: bool, written: bool) -> None:
        with self._lock:
            self._runs.discard(id(queue))
            if idle and (written or self._is_kept or self._storage.excludes_owner):
                self._give_to_owner(queue)
            elif self._storage.excludes_owner and not self._runs:
                self.is_with_owner = True
                self._storage.abandon()

    def keep(self) -> None:
        with self._lock:
            self._is_kept = True
            if self.needs_handover:
                self._give_to_owner(self._storage.device.queue)

    def release_waiter(self) -> Callable[[], None]:
        return self._storage.release_waiter()

    def _give_to_owner(self, queue: cl.CommandQueue) -> None:
        if not self._runs:
            self.is_with_owner = True  # first, so that the next run repairs a hand-over that fails
            self._view.give_to_owner(queue)
