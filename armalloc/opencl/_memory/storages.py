"""The kinds of OpenCL memory. They differ in how the host reaches their bytes."""

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from armalloc._checks import round_up
from armalloc._native.finalizer import finalizer
from armalloc._tensor_info import TensorInfo
from armalloc.errors import OutOfMemoryError, StateError
from armalloc.memory._host_bytes import CACHE_LINE, HostBytes
from armalloc.memory._storage import MappableView, Storage, array_over, bytes_over
from armalloc.opencl._driver.deferred_release import DeferredRelease, keep_until_idle, reap
from armalloc.opencl._driver.device import Device
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._driver.interception import track
from armalloc.opencl._driver.status import device_allocation
from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._memory.maps import Maps
from armalloc.opencl._memory.order import ClQueueOrder
from armalloc.opencl._memory.staging import Staging


def _refuse_release() -> NoReturn:
    raise StateError(
        "this buffer belongs to a region, which frees it; drop your references instead"
    )


class ClStorage(Storage):
    """`size` bytes at `origin` of a buffer that is no sub-buffer.

    `backing` is kept until the driver destroys that buffer, which waits for every queue and every
    sub-buffer. `release` is called when this object dies.
    """

    release: Callable[[], object] | None = None
    owner: object = None  # a caller's object, kept as long as this one
    is_custom = False  # whether its backing is a block of a user's allocator
    is_planned = False  # whether it is a region of a planned pool
    shares_buffer = False  # whether a user's allocator made it of a part of a larger buffer
    # Whether kernels and the owner of imported memory need `take_from_owner` and `give_to_owner`.
    needs_handover = True
    excludes_owner = False  # whether imported memory is out of its owner's reach until given back
    is_mapped_for_owner = False  # whether it passes to its owner by a map, and back by an unmap

    def __init__(
        self,
        queue: cl.CommandQueue,
        buffer: cl.Buffer,
        size: int,
        *,
        origin: int = 0,
        host_bytes: HostBytes | None = None,
        backing: object = None,
    ) -> None:
        self.queue = queue
        self.device = Device.of(queue)
        self.buffer = buffer
        self.size = size
        self.origin = origin
        self.host_bytes = host_bytes
        self.view_alignment = self.device.alignment
        try:
            self.tracker = track(buffer)
            self._deferred_release = (
                None if backing is None else DeferredRelease(buffer, backing, self.tracker)
            )
        except BaseException:
            if backing is not None:
                buffer.release()  # before the backing can go
            raise
        self.tracker.add(queue)

    @finalizer
    def __del__(self, reap: Callable[[], None] = reap) -> None:  # globals may be gone at exit
        # Released first: once the buffer is gone, the driver may give its handle to another thread.
        try:
            if self.release:
                self.release()
        finally:
            # The rest stays for views, which the collector may finalize later.
            self.__dict__.pop("factory", None)
            self.__dict__.pop("buffer", None)
            reap()

    @cached_property
    def factory(self) -> SubBufferFactory:
        return SubBufferFactory.of(self.buffer, [])

    def twin(self) -> "ClStorage":
        """The same memory, reached in the same way, in an object with a life of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def release_waiter(self) -> Callable[[], None]:
        """Return a function to call once all references have been dropped.

        It waits until the backing has been let go, unless a view is held or a queue is busy.
        """
        storage, deferred = weakref.ref(self), self._deferred_release

        def wait_for_release() -> None:
            if deferred and storage() is None:
                deferred.wait()

        return wait_for_release

    def view(self, offset: int, info: TensorInfo) -> "ClView":
        return ClView(self, offset, info)

    def whole_view(self) -> "ClView":
        """Its buffer is no sub-buffer, where padding alone would make it one: users cut it."""
        is_all = self.origin == 0 and self.buffer.size == round_up(self.size, CACHE_LINE)
        return ClView(self, 0, TensorInfo(self.size, np.uint8), is_all)

    @abstractmethod
    def part(self, queue: cl.CommandQueue, origin: int, size: int) -> "ClStorage":
        """Another storage, at `origin` of the same buffer. The caller keeps this one alive."""

    def _host_part(self, origin: int, size: int) -> HostBytes:
        assert self.host_bytes is not None
        return HostBytes(self.host_bytes.address + origin - self.origin, size, self.host_bytes)

    def new_order(self) -> ClQueueOrder:
        return ClQueueOrder(self.queue)

    def host_array(self, view: "ClView") -> NDArray[Any]:
        """An array that stays valid memory after `close`, unlike a driver's mapping."""
        assert self.host_bytes is not None
        return array_over(self.host_bytes, view.info, view.offset)

    @abstractmethod
    def open(self, view: "ClView", queue: cl.CommandQueue, read: bool) -> None:
        """Wait for `queue`, and make `view.host` current."""

    @abstractmethod
    def close(self, view: "ClView", queue: cl.CommandQueue, written: bool) -> None:
        """Publish `view.host` to every queue."""

    def require_readable(self, view: "ClView") -> None:
        """Raise if `view`, which is open and was not read, holds garbage."""

    def forget(self, view: "ClView") -> None:
        """`view` dies while it is open. This must not wait for a queue."""

    def take_from_owner(self) -> None:
        """Give imported memory to kernels, if it `excludes_owner`."""

    def give_to_owner(self, queue: cl.CommandQueue) -> None:
        """Wait for `queue`, and leave its results in the imported memory."""
        finish(queue)

    def abandon(self) -> None:
        """Its user is done with it, but could not give it to its owner."""

    def _finish_or_abandon(self, queue: cl.CommandQueue) -> None:
        try:
            finish(queue)
        except BaseException:
            self.abandon()
            raise


class ClView(MappableView):
    def __init__(
        self, storage: ClStorage, offset: int, info: TensorInfo, is_all: bool = False
    ) -> None:
        super().__init__(info)
        self._close_failed = False
        self._unfinished: list[cl.CommandQueue] = []  # left over from a wait that was cut short
        self.storage = storage
        self.offset = offset
        self.wait_for_release = storage.release_waiter() if storage.is_custom else None
        self._arrays: dict[int, pyopencl.array.Array] = {}
        if not info.nbytes:
            return
        if is_all or info.nbytes == storage.buffer.size:
            self.buffer = wrap_buffer(storage.buffer.int_ptr)
        else:
            with device_allocation(info.nbytes):
                self.buffer = storage.factory.window(storage.origin + offset, info.nbytes)
        self.buffer._armalloc_storage = storage
        # The wrapper is handed out again and again, and would crash the driver once released.
        self.buffer.release = _refuse_release

    @finalizer
    def __del__(self) -> None:
        if self.buffer is not None and (self.maps or self._close_failed):
            self.storage.forget(self)

    def bind(self, queue: cl.CommandQueue | None) -> pyopencl.array.Array:
        queue = queue or self.storage.queue
        if self._close_failed and not self.maps:  # the driver may still have it mapped
            self._close(queue, written=False)
        array = self._arrays.get(queue.int_ptr)
        if array is None:
            self.storage.tracker.add(queue)
            array = pyopencl.array.Array(queue, self.info.shape, self.info.dtype, data=self.buffer)
            if len(self._arrays) >= 64:  # each keeps its queue alive
                self._arrays.clear()
            self._arrays[queue.int_ptr] = array
        self.queue, self.cl_array = queue, array
        return array

    def renew(self) -> bool:
        # The event of a transfer waits for it when it is dropped, and keeps the GIL meanwhile.
        events = (event for array in self._arrays.values() for event in array.events)
        transfers: list[object] = [event for event in events if isinstance(event, cl.NannyEvent)]
        if transfers:
            keep_until_idle(self.storage.tracker.queues(), transfers)
        self._arrays.clear()
        self.cl_array = None
        return super().renew()

    def take_from_owner(self, queue: cl.CommandQueue) -> None:
        """Let kernels use imported memory. This and `give_to_owner` serve tensors and networks.

        Both may be repeated, so either can follow one that failed.
        """
        if not self.storage.is_mapped_for_owner:
            self.storage.take_from_owner()
        elif self.maps:
            self.unmap(queue)
        else:
            self.storage.close(self, queue, written=False)

    def give_to_owner(self, queue: cl.CommandQueue) -> None:
        """Wait for `queue`, and let the owner of imported memory use it directly."""
        if not self.storage.is_mapped_for_owner:
            self.storage.give_to_owner(queue)
        elif not self.maps:
            self.map(queue)

    def dismiss(self) -> Callable[[], None]:
        if self.info.nbytes and not self.maps:
            self._show_results()
        return self.storage.release_waiter()

    def _show_results(self) -> None:
        """Give the memory to its owner, but leave no map, since someone may hold the buffer."""
        queue, was_mapped = self.storage.queue, self.maps
        self._await_other_queues(queue)
        self.give_to_owner(queue)
        if self.maps and not was_mapped:
            self.unmap(queue)

    def prepare_reimport(self, memory: Any) -> None:
        storage = self.storage
        if not (self.info.nbytes and storage.needs_handover and storage.host_bytes):
            return
        # A second buffer over these bytes would start from the host's side of them.
        ours = bytes_over(storage.host_bytes)
        may_be_ours = not isinstance(memory, np.ndarray) or np.may_share_memory(memory, ours)
        if may_be_ours and not storage.excludes_owner:
            self._show_results()

    def _new_host_array(self) -> NDArray[Any]:
        if not self.info.nbytes:
            return np.empty(self.info.shape, self.info.dtype)
        return self.storage.host_array(self)

    def _open(self, queue: cl.CommandQueue | None, read: bool) -> None:
        if self.info.nbytes:
            queue = self._checked(queue)
            with device_allocation(self.info.nbytes):
                self._await_other_queues(queue)
                self.storage.open(self, queue, read)

    def _await_other_queues(self, queue: cl.CommandQueue) -> None:
        """Wait for each other queue that has used these bytes since the host last had them."""
        self._unfinished += self.storage.tracker.take_recent(self.buffer)
        while self._unfinished:
            if self._unfinished[-1] != queue:
                finish(self._unfinished[-1])
            self._unfinished.pop()

    def _close(self, queue: cl.CommandQueue | None, written: bool) -> None:
        if self.info.nbytes:
            self._close_failed = True
            with device_allocation(self.info.nbytes):
                self.storage.close(self, self._checked(queue), written)
            self._close_failed = False

    def _require_readable(self) -> None:
        if self.info.nbytes:
            self.storage.require_readable(self)

    def _checked(self, queue: cl.CommandQueue | None) -> cl.CommandQueue:
        if queue is None:
            return self.storage.queue
        if not isinstance(queue, cl.CommandQueue) or queue.context != self.storage.device.context:
            raise StateError(f"{queue!r} is no queue of the context that this memory belongs to")
        self.storage.tracker.add(queue)
        return queue


class DeviceStorage(ClStorage):
    """Device memory. The host works on a copy, which all views of the buffer share."""

    @property
    def zero_copy(self) -> bool:
        return False

    @cached_property
    def staging(self) -> Staging:
        return Staging.of(self.device, self.buffer)

    @finalizer
    def __del__(self, reap: Callable[[], None] = reap) -> None:
        self.__dict__.pop("staging", None)  # before the driver can give the handle out again
        super().__del__(reap)

    def part(self, queue: cl.CommandQueue, origin: int, size: int) -> ClStorage:
        return DeviceStorage(queue, self.buffer, size, origin=origin)

    def host_array(self, view: ClView) -> NDArray[Any]:
        start, size = self.origin + view.offset, view.info.nbytes
        with device_allocation(size):
            return array_over(self.staging.host_bytes(start, size), view.info)

    def open(self, view: ClView, queue: cl.CommandQueue, read: bool) -> None:
        finish(queue)
        self.staging.enter(queue, view.buffer, self.origin + view.offset, id(view), read)

    def require_readable(self, view: ClView) -> None:
        start = self.origin + view.offset
        self.staging.require_fetched(start, start + view.info.nbytes)

    def close(self, view: ClView, queue: cl.CommandQueue, written: bool) -> None:
        if staging := self.__dict__.get("staging"):  # the collector may have finalized this first
            staging.leave(queue, view.buffer, self.origin + view.offset, id(view), written)

    def forget(self, view: ClView) -> None:
        if staging := self.__dict__.get("staging"):
            staging.forget(id(view))


class MappedStorage(ClStorage):
    """Host memory that the host reaches through the driver's maps, which may copy."""

    host_bytes: HostBytes
    is_shared = False
    is_mapped_for_owner = True

    def __init__(self, queue: cl.CommandQueue, buffer: cl.Buffer, size: int, **where: Any) -> None:
        super().__init__(queue, buffer, size, **where)
        self.maps = Maps(self.device.queue, self.host_bytes.address - self.origin)

    @property
    def zero_copy(self) -> bool:
        return self.is_shared

    def part(self, queue: cl.CommandQueue, origin: int, size: int) -> ClStorage:
        host_bytes = self._host_part(origin, size)
        part = MappedStorage(queue, self.buffer, size, origin=origin, host_bytes=host_bytes)
        part.maps, part.is_shared = self.maps, self.is_shared
        part.needs_handover = self.needs_handover
        return part

    def open(self, view: ClView, queue: cl.CommandQueue, read: bool) -> None:
        finish(queue)
        self.maps.enter(view.buffer, self.origin + view.offset, id(view))

    def close(self, view: ClView, queue: cl.CommandQueue, written: bool) -> None:
        # In a plan, no kernel uses a tensor while one that overlaps it is mapped.
        self.maps.leave(id(view), remap=not self.is_planned)

    def forget(self, view: ClView) -> None:
        with contextlib.suppress(OutOfMemoryError):  # it is tried again
            self.maps.leave(id(view), wait=False)


class CoherentStorage(ClStorage):
    """Host memory that kernels use directly, and on which a map would copy or fail."""

    host_bytes: HostBytes
    needs_handover = False

    def part(self, queue: cl.CommandQueue, origin: int, size: int) -> ClStorage:
        host_bytes = self._host_part(origin, size)
        return type(self)(queue, self.buffer, size, origin=origin, host_bytes=host_bytes)

    @property
    def zero_copy(self) -> bool:
        return True

    def open(self, view: ClView, queue: cl.CommandQueue, read: bool) -> None:
        finish(queue)

    def close(self, view: ClView, queue: cl.CommandQueue, written: bool) -> None:
        """Kernels already see what the host wrote."""


class ArmHostStorage(CoherentStorage):
    """clImportMemoryARM. No part of one import may be read while another is written."""

    divisible = False
