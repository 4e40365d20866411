"""The allocator of OpenCL regions."""

import contextlib
import gc
from typing import Any, Literal, cast

import pyopencl as cl

from armalloc._checks import round_up
from armalloc.errors import MemoryImportError, OutOfMemoryError, StateError, TraceError
from armalloc.memory._allocators import IAllocator, checked_address
from armalloc.memory._host_bytes import PAGE_SIZE, HostBytes, Lease, new_host_bytes, owner_of
from armalloc.memory._storage import Storage
from armalloc.opencl._driver.deferred_release import reap
from armalloc.opencl._driver.device import Device, HostLocated, own_handle
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._memory.imports import import_buffer, import_storage
from armalloc.opencl._memory.storages import (
    ClStorage,
    CoherentStorage,
    DeviceStorage,
    HostPointerStorage,
)

# By cl_mem. None once a region has taken the storage over.
_allocations: dict[int, ClStorage | None] = {}


class ClAllocator(IAllocator):
    """OpenCL memory: behind a host pointer ("host"), or on the device ("device").

    "auto" is "host" where the device shares the host's memory, and "device" elsewhere.
    """

    def __init__(
        self, queue: cl.CommandQueue, placement: Literal["auto", "host", "device"] = "auto"
    ) -> None:
        if placement not in ("auto", "host", "device"):
            raise TraceError(f"placement must be 'auto', 'host' or 'device', not {placement!r}")
        self._queue = own_handle(queue)
        self._device = Device.of(queue)
        if placement == "auto":
            shares = self._device.claims_host_memory and self._device.host_pointer_alignment
            placement = "host" if shares else "device"
        self._placement = placement

    @property
    def queue(self) -> cl.CommandQueue:
        return self._queue

    @property
    def placement(self) -> Literal["host", "device"]:
        return self._placement

    @property
    def zero_copy(self) -> bool:
        """Whether its regions map without a copy, as a probe of the driver found."""
        device = self._device
        shares = self._placement == "host"
        return shares and (device.locates_on_host or device.host_pointer_alignment is not None)

    @property
    def alignment(self) -> int:
        return self._device.alignment

    @property
    def max_region_size(self) -> int:
        return self._device.max_buffer_size

    def allocate(self, size: int, alignment: int = 0) -> int:
        size, alignment = self._checked_request(size, alignment)
        storage = self._new_storage(max(size, 1), alignment)
        _allocations[storage.buffer.int_ptr] = storage
        return storage.buffer.int_ptr

    def free(self, handle: int) -> None:
        try:
            del _allocations[handle]
        except KeyError:
            raise StateError(f"{handle!r} is no live allocation; free each cl_mem once") from None

    def _new_storage(self, size: int, alignment: int) -> ClStorage:
        with contextlib.suppress(OutOfMemoryError):
            return self._new_placed(size, alignment)
        gc.collect()
        reap()
        return self._new_placed(size, alignment)

    def _new_placed(self, size: int, alignment: int) -> ClStorage:
        queue, device = self._queue, self._device
        if self._placement == "device":
            return DeviceStorage(queue, device.new_buffer(size), size)
        if device.locates_on_host:
            return self._new_host_located(size, alignment)
        # Whole pages are what every driver that can share a host pointer accepts.
        return self._committed(
            HostPointerStorage(queue, new_host_bytes(size, max(alignment, PAGE_SIZE)))
        )

    def _committed(self, storage: ClStorage) -> ClStorage:
        """Report exhaustion now, rather than at the first kernel."""
        if not storage.zero_copy:
            self._device.commit(storage.buffer)
        return storage

    def _new_host_located(self, size: int, alignment: int) -> ClStorage:
        spare = alignment - self.alignment  # the driver picks the address
        whole = self._device.new_host_located_bytes(size + spare)
        origin = round_up(whole.address, alignment) - whole.address
        if origin > spare:
            raise MemoryImportError(f"the driver's host memory is not aligned to {self.alignment}")
        host_bytes = HostBytes(whole.address + origin, size, whole)
        buffer = cast(HostLocated, owner_of(whole)).buffer
        return CoherentStorage(self._queue, buffer, size, origin=origin, host_bytes=host_bytes)

    def _adopt(self, handle: int, lease: Lease, size: int, alignment: int) -> Storage:
        storage = _allocations.get(handle)
        try:
            if storage is None:  # a subclass made the cl_mem itself
                buffer = wrap_buffer(checked_address(handle, 1, self))
                storage = import_buffer(self._queue, buffer, size, self.alignment, writable=True)
            elif storage.size < size:
                raise MemoryImportError(f"it has {storage.size:,} bytes, and {size:,} are needed")
        except MemoryImportError as error:
            who = f"{type(self).__name__}.allocate"
            raise MemoryImportError(f"{who} returned an unfit buffer: {error}") from None
        if handle in _allocations:
            _allocations[handle] = None
        storage.size = size
        storage.release = lease.end
        return storage

    def _import(self, memory: Any, size: int, alignment: int, writable: bool = True) -> ClStorage:
        storage = import_storage(self._queue, memory, size, alignment, writable)
        storage.claim()
        return storage
