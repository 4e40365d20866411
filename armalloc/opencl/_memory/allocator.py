"""The allocator of OpenCL regions."""

import contextlib
import gc
import weakref
from functools import partial
from typing import Any, Literal

import pyopencl as cl

from armalloc._checks import round_up
from armalloc.errors import MemoryImportError, OutOfMemoryError, StateError, TraceError
from armalloc.memory._allocators import IAllocator, checked_address
from armalloc.memory._host_bytes import CACHE_LINE, Lease
from armalloc.memory._storage import Storage
from armalloc.opencl._driver.deferred_release import drop_when_idle, reap
from armalloc.opencl._driver.device import Device, own_handle
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._memory import mechanisms
from armalloc.opencl._memory.imports import import_buffer, import_storage, region_storages
from armalloc.opencl._memory.registered import DriverMemory
from armalloc.opencl._memory.storages import ClStorage, DeviceStorage

# By cl_mem, until `free`. A subclass may put that off, and hand one out for region after region.
_allocations: dict[int, ClStorage] = {}


class ClAllocator(IAllocator):
    """An allocator of OpenCL memory, for the device of `queue`.

    `placement` is "host" or "device". "auto" is "host" where the device's memory is the host's and
    the driver shares it, and "device" elsewhere.
    """

    def __init__(
        self, queue: cl.CommandQueue, placement: Literal["auto", "host", "device"] = "auto"
    ) -> None:
        if placement not in ("auto", "host", "device"):
            raise TraceError(f"placement must be 'auto', 'host' or 'device', not {placement!r}")
        self._queue = own_handle(queue)
        self._device = Device.of(queue)
        if placement == "auto":
            shares = self._device.claims_host_memory and mechanisms.for_regions(self._device)
            placement = "host" if shares else "device"
        self._placement = placement

    @property
    def queue(self) -> cl.CommandQueue:
        """The queue for tensors whose group names none."""
        return self._queue

    @property
    def placement(self) -> Literal["host", "device"]:
        """Where its memory lies: "host" or "device", and never "auto"."""
        return self._placement

    @property
    def zero_copy(self) -> bool:
        """Whether its regions map without a copy, as a probe of the driver found.

        A driver may make exceptions, so each region has a `zero_copy` of its own.
        """
        return self._placement == "host" and mechanisms.for_regions(self._device) is not None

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
        region_storages.pop(handle, None)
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
        if self._placement == "host":
            mechanism = mechanisms.for_regions(device) or mechanisms.HOST_POINTER
            # Some drivers share only whole cache lines. Any may refuse one buffer among many.
            with contextlib.suppress(MemoryImportError):
                storage = mechanism.allocate(queue, round_up(size, CACHE_LINE), alignment)
                if not isinstance(mechanism, mechanisms.Importer) and not storage.needs_handover:
                    # So that an import finds the arrays that a map gives.
                    registered = DriverMemory(storage.part(queue, storage.origin, storage.size))
                    storage.host_bytes = registered.host_bytes(storage.size)
                return storage
        return DeviceStorage(queue, device.new_buffer(size), size)

    def _adopt(self, handle: int, lease: Lease, size: int, alignment: int) -> Storage:
        allocation = _allocations.get(handle)
        try:
            if allocation is None:  # a subclass made the cl_mem itself
                buffer = wrap_buffer(checked_address(handle, 1, self))
                storage = import_buffer(self._queue, buffer, size, self.alignment, writable=True)
                storage.shares_buffer = storage.buffer.int_ptr != handle
            elif (available := allocation.size) < size:
                raise MemoryImportError(f"it has {available:,} bytes, and {size:,} are needed")
            else:
                storage = allocation.twin()
                region_storages[handle] = weakref.ref(storage)
        except MemoryImportError as error:
            who = f"{type(self).__name__}.allocate"
            raise MemoryImportError(f"{who} returned an unfit buffer: {error}") from None
        storage.size = size
        if type(self).free is ClAllocator.free:
            storage.release = lease.end
        else:  # it may free the memory behind the buffer, or hand it out again
            storage.release = partial(drop_when_idle, storage.tracker, [lease])
        return storage

    def _import(self, memory: Any, size: int, alignment: int, writable: bool = True) -> ClStorage:
        storage = import_storage(self._queue, memory, size, alignment, writable)
        storage.take_from_owner()
        storage.factory.expect_busy_death()  # nothing waits for a tensor that is merely dropped
        return storage
