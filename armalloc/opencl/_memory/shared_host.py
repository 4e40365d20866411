"""Host memory that is born shared with a device: single arrays, and regions for a pool."""

import logging
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from armalloc._checks import checked_instance, round_up
from armalloc._native.fork_copies import ForkCopy
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError
from armalloc.memory._host_bytes import PAGE_SIZE, HostBytes, new_host_bytes
from armalloc.memory._storage import array_over
from armalloc.opencl._driver.device import Device, own_handle
from armalloc.opencl._memory import mechanisms, probes
from armalloc.opencl._memory.mechanisms import Importer, Mechanism
from armalloc.opencl._memory.registered import (
    DriverMemory,
    NonCoherentMemory,
    PersistentlyMappedMemory,
    RegisteredMemory,
)
from armalloc.opencl._memory.storages import MappedStorage

_logger = logging.getLogger("armalloc")


def new_shared_array(device: Device, info: TensorInfo) -> NDArray[Any]:
    """An array that imports, if `device` can share at all."""
    mechanism = mechanisms.for_arrays(device) if info.nbytes else None
    if mechanism is None:
        return array_over(new_host_bytes(info.nbytes, PAGE_SIZE), info)
    if isinstance(mechanism, Importer):
        terms = mechanism.terms(device)
        size = round_up(info.nbytes, terms.size_multiple)
        pages = new_host_bytes(size, max(terms.alignment, PAGE_SIZE))
        if size != info.nbytes:
            pages = RegisteredMemory(pages.address, size, pages).host_bytes(info.nbytes)
        return array_over(pages, info)
    try:
        storage = mechanism.allocate(device.queue, info.nbytes, device.alignment)
    except MemoryImportError:
        storage = None
    if storage is None or not storage.zero_copy:
        return array_over(new_host_bytes(info.nbytes, PAGE_SIZE), info)
    if isinstance(storage, MappedStorage) and storage.needs_handover:
        registered: RegisteredMemory = PersistentlyMappedMemory(storage)
    else:
        registered = DriverMemory(storage)
    copied_on_fork = ForkCopy(registered.address, info.nbytes, registered)
    return array_over(HostBytes(registered.address, info.nbytes, copied_on_fork), info)


def new_result_array(device: Device, info: TensorInfo) -> NDArray[Any]:
    """An array for one use. It is shared, unless to make it so costs more than a copy."""
    if device.claims_host_memory or mechanisms.for_imports(device):
        return new_shared_array(device, info)
    return np.empty(info.shape, info.dtype)  # a card's driver takes long to pin pages


class SharedHost:
    """Memory for a pool of NumPy arrays that the device of `queue` uses in place.

    It raises MemoryImportError, with the reason, if the device shares no such memory.

    The pool must start each array at a multiple of `alignment`, and put nothing else before the
    next multiple after its end. An import keeps the array alive for as long as kernels may use it.

    If `takes_ordinary_pages`, any anonymous memory will do. Otherwise only `new_region` gives such
    memory, in which an import finds an array by its address. It is the driver's, is slow to make,
    and must not be remapped, advised or given back in parts.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._device = device = Device.of(own_handle(queue))
        mechanism = mechanisms.for_arrays(device)
        if mechanism is None:
            reasons = "; ".join(f"{m.name}: {m.finding(device)}" for m in mechanisms.MECHANISMS)
            raise MemoryImportError(f"this device shares no memory with the host ({reasons})")
        self._mechanism, self._has_complained = mechanism, False
        self.takes_ordinary_pages = isinstance(mechanism, Importer)
        self.alignment = device.alignment
        if isinstance(mechanism, Importer):
            terms = mechanism.terms(device)
            self.alignment = max(self.alignment, terms.alignment, mechanism.block_alignment)
        elif not device.found("brief maps", lambda: _serves_a_pool(device, mechanism)):
            raise MemoryImportError(
                "this driver shares memory only while it is mapped, as the arrays of a pool "
                "cannot be; use loaded.empty()"
            )
        if self.alignment > PAGE_SIZE:
            raise MemoryImportError(f"it aligns to {self.alignment:,} bytes, which is over a page")

    def new_region(self, size: int) -> HostBytes:
        """Whole pages, which need not be zero. They are valid for as long as the result is kept.

        Raises OutOfMemoryError, or MemoryImportError if the driver will not share these.
        """
        try:
            storage = self._mechanism.allocate(self._device.queue, size, PAGE_SIZE)
        except cl.Error as error:
            raise MemoryImportError(str(error)) from error
        if not storage.zero_copy:
            raise MemoryImportError(f"the driver does not share a region of {size:,} bytes")
        kind = NonCoherentMemory if storage.needs_handover else DriverMemory
        return kind(storage, is_pooled=True).host_bytes(size)

    def complain(self, reason: str) -> None:
        """Say, the first time, that ordinary pages stand in for a region."""
        if not self._has_complained:
            self._has_complained = True
            _logger.warning("some of this pool's arrays are not shared with the device: %s", reason)


def shared_host(queue: cl.CommandQueue) -> SharedHost | None:
    """None, after a warning, if the device can share nothing with a pool."""
    checked_instance(queue, cl.CommandQueue, "shared_with")
    try:
        return SharedHost(queue)
    except MemoryImportError as error:
        _logger.warning("this pool's arrays are not shared with the device: %s", error)
        return None


def _serves_a_pool(device: Device, mechanism: Mechanism) -> bool:
    storage = mechanism.allocate(device.queue, probes.SMALL, device.alignment)
    return not storage.needs_handover or probes.works_with_brief_maps(storage)
