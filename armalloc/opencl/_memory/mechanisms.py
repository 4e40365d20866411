"""The ways in which a device may share memory with the host, in the order of preference.

A driver's word only makes a mechanism worth a probe; the probe decides. A device for which none
works gets the last resort: its own memory, with staging on the host.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import pyopencl as cl

from armalloc._checks import round_up
from armalloc.errors import ArmallocError, MemoryImportError, OutOfMemoryError
from armalloc.memory._host_bytes import CACHE_LINE, PAGE_SIZE, HostBytes, new_host_bytes
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import READ_WRITE, Device
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.status import device_allocation
from armalloc.opencl._memory import probes
from armalloc.opencl._memory.storages import (
    ArmHostStorage,
    ClStorage,
    CoherentStorage,
    MappedStorage,
)

STAGING = "device memory with staging"  # the name of the last resort

_COPIES = "the driver copies"


class Sharing(NamedTuple):
    """The terms on which a mechanism shares, as its probe found them."""

    coherent: bool  # kernels and the host see each other's writes, with no map between them
    alignment: int = 1  # of the address of what it imports
    size_multiple: int = 1  # of the size of what it imports


class Mechanism(ABC):
    name: str
    extension: str | None = None  # that the driver must list
    divisible = True  # whether its memory may be cut at offsets, and the parts used at once

    def sharing(self, device: Device) -> Sharing | None:
        """None where this mechanism does not share with `device`."""
        finding = self.finding(device)
        return finding if isinstance(finding, Sharing) else None

    def terms(self, device: Device) -> Sharing:
        """As `sharing`, for a mechanism that was chosen for `device`."""
        sharing = self.sharing(device)
        assert sharing is not None
        return sharing

    def finding(self, device: Device) -> Sharing | str:
        """How it shares with `device`, or why it does not."""
        if self.extension is not None and self.extension not in device.extensions:
            return f"the driver lacks {self.extension}"
        return device.found(self.name, lambda: self._investigate(device))

    @abstractmethod
    def allocate(self, queue: cl.CommandQueue, size: int, alignment: int) -> ClStorage:
        """New memory. MemoryImportError says that the driver will not give it in this way."""

    @abstractmethod
    def _probe(self, device: Device) -> Sharing:
        """Raise MemoryImportError, with the reason, if it does not share."""

    def _investigate(self, device: Device) -> Sharing | str:
        device.build_kernel()  # a driver that builds none is broken, whatever it shares
        try:
            with contextlib.suppress(OutOfMemoryError):
                return self._probe(device)
        except (MemoryImportError, cl.Error) as error:
            return str(error).splitlines()[0]
        # Drivers refuse with that status too. If the device is really full, this raises.
        device.new_buffer(min(probes.LARGE, device.max_buffer_size))
        try:
            return self._probe(device)
        except (MemoryImportError, OutOfMemoryError, cl.Error) as error:
            return str(error).splitlines()[0]

    def _mark(self, storage: MappedStorage, shares: bool = True) -> MappedStorage:
        """Tell a new storage what the probe found."""
        sharing = self.sharing(storage.device) if shares else None
        storage.is_shared = sharing is not None
        # A GPU's driver may keep caches, or copy some buffers, though the probe's was coherent.
        storage.needs_handover = not (sharing and sharing.coherent and storage.device.is_host_cpu)
        return storage

    def _verify(self, storage: ClStorage) -> ClStorage:
        """Find out whether this very storage, which is new and ours, shares as the probe's did."""
        if isinstance(storage, MappedStorage) and storage.needs_handover:
            sharing = self.sharing(storage.device)
            if storage.is_shared and sharing and sharing.coherent:
                storage.is_shared = probes.shows_device_writes(storage)
            if not storage.is_shared:  # report exhaustion now, rather than at the first kernel
                storage.device.commit(storage.buffer)
        return storage


def _maps_in_place(device: Device, new_storage: Callable[[int], ClStorage]) -> bool:
    """Only unified memory is asked: behind a bus, pages that migrate would pass for shared."""
    size = min(probes.LARGE, device.max_buffer_size)
    return device.claims_host_memory and probes.maps_the_memory_itself(new_storage(size))


class Importer(Mechanism):
    """A mechanism that puts a buffer over ordinary pages, whoever owns them."""

    block_alignment = 1  # that keeps two imports out of each other's way

    @abstractmethod
    def over(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> ClStorage:
        """A storage over `host_bytes`, which it keeps. Their contents are not touched."""

    def over_own(self, queue: cl.CommandQueue, host_bytes: HostBytes) -> ClStorage:
        """As `over`, for memory that nothing else uses yet."""
        return self._verify(self.over(queue, host_bytes, READ_WRITE))

    def allocate(self, queue: cl.CommandQueue, size: int, alignment: int) -> ClStorage:
        # Whole pages are what every driver that imports at all accepts.
        return self.over_own(queue, new_host_bytes(size, max(alignment, PAGE_SIZE)))

    @abstractmethod
    def _unprobed(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> ClStorage: ...

    def _probe(self, device: Device) -> Sharing:
        def new_storage(size: int, alignment: int) -> ClStorage:
            # Aligned to this much and no more, on pages of its own.
            spare = new_host_bytes(size + alignment + PAGE_SIZE, max(2 * alignment, PAGE_SIZE))
            host_bytes = HostBytes(spare.address + alignment, size, spare)
            return self._unprobed(device.queue, host_bytes, READ_WRITE)

        def is_coherent_if_accepted(size: int, alignment: int) -> bool:
            try:
                storage = new_storage(size, alignment)
            except (ArmallocError, cl.Error):
                return False
            return probes.is_coherent(storage)

        page = max(device.alignment, PAGE_SIZE)
        if probes.is_coherent(new_storage(probes.SMALL, page)):
            any_start = is_coherent_if_accepted(probes.SMALL, device.alignment)
            any_size = is_coherent_if_accepted(probes.SMALL + 2, page)
            alignment = device.alignment if any_start else page
            return Sharing(True, alignment, 1 if any_size else CACHE_LINE)
        if self.divisible and _maps_in_place(device, lambda size: new_storage(size, page)):
            return Sharing(False, page, CACHE_LINE)
        raise MemoryImportError(_COPIES)


class HostPointer(Importer):
    """It is right on every driver: where it does not share, maps copy."""

    name = "CL_MEM_USE_HOST_PTR"
    _flags = int(cl.mem_flags.USE_HOST_PTR)

    def over(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> ClStorage:
        storage = self._unprobed(queue, host_bytes, flags)
        terms = self.sharing(storage.device)
        fits = terms is not None and not (
            host_bytes.address % terms.alignment or host_bytes.size % terms.size_multiple
        )
        return self._mark(storage, fits)

    def _unprobed(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> MappedStorage:
        return _over_pointer(queue, host_bytes, flags | self._flags)


def _over_pointer(queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> MappedStorage:
    pointer: Any = host_bytes
    with device_allocation(host_bytes.size):
        buffer = cl.Buffer(queue.context, flags, hostbuf=pointer)
    return MappedStorage(queue, buffer, host_bytes.size, host_bytes=host_bytes, backing=host_bytes)


class ForcedHostMemory(HostPointer):
    """Keeps the driver of an Intel card from moving a host pointer's bytes to the card."""

    name = "CL_MEM_FORCE_HOST_MEMORY_INTEL"
    extension = extensions.INTEL_FORCE_HOST
    _flags = HostPointer._flags | extensions.MEM_FORCE_HOST_MEMORY_INTEL


class ArmImport(Importer):
    """The driver keeps the caches in step around each kernel, and may refuse a map."""

    name = "clImportMemoryARM"
    extension = extensions.ARM_HOST
    divisible = False
    block_alignment = PAGE_SIZE

    def over(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> ClStorage:
        try:
            return self._unprobed(queue, host_bytes, flags)
        except MemoryImportError as error:
            if not host_bytes.address % PAGE_SIZE:
                raise
            raise MemoryImportError(
                f"{error}, as it does if memory shares a page with another import; "
                f"align it to {PAGE_SIZE} bytes"
            ) from None

    def _unprobed(self, queue: cl.CommandQueue, host_bytes: HostBytes, flags: int) -> ClStorage:
        size = host_bytes.size
        buffer = extensions.arm_import_host(queue.context, flags, host_bytes.address, size)
        return ArmHostStorage(queue, buffer, size, host_bytes=host_bytes, backing=host_bytes)


class DriverMemory(Mechanism):
    """A mechanism whose memory the driver provides, at an address of its choice."""

    @abstractmethod
    def _unprobed(self, queue: cl.CommandQueue, size: int) -> ClStorage: ...

    def _new(self, queue: cl.CommandQueue, size: int) -> ClStorage:
        storage = self._unprobed(queue, size)
        return self._verify(self._mark(storage)) if isinstance(storage, MappedStorage) else storage

    def allocate(self, queue: cl.CommandQueue, size: int, alignment: int) -> ClStorage:
        device = Device.of(queue)
        spare = max(alignment - device.alignment, 0)
        if size + spare > device.max_buffer_size:
            raise OutOfMemoryError(
                f"{size + spare:,} bytes exceed the device's largest buffer, "
                f"{device.max_buffer_size:,} bytes"
            )
        storage = self._new(queue, size + spare)
        whole = _aligned_bytes_of(storage)
        storage.origin = round_up(whole.address, alignment) - whole.address
        storage.host_bytes = HostBytes(whole.address + storage.origin, size, whole)
        storage.size = size
        return storage

    def _probe(self, device: Device) -> Sharing:
        if not device.claims_host_memory:
            raise MemoryImportError("the device has memory of its own")
        # First, since only then may the host touch the memory while it is not mapped.
        if not _maps_in_place(device, lambda size: self._unprobed(device.queue, size)):
            raise MemoryImportError(_COPIES)
        storage = self._unprobed(device.queue, probes.SMALL)
        address, offset = _aligned_bytes_of(storage).address, device.alignment
        with device_allocation(offset):
            part = storage.buffer.get_sub_region(offset, offset)
        if _lasting_address(device, part) != address + offset:
            raise MemoryImportError("the driver copies to map a sub-buffer")
        return Sharing(probes.is_coherent(storage))


def _aligned_bytes_of(storage: ClStorage) -> HostBytes:
    assert storage.host_bytes is not None
    if storage.host_bytes.address % storage.device.alignment:
        raise MemoryImportError(f"the driver's memory is not aligned to {storage.device.alignment}")
    return storage.host_bytes


def _mapped_address(device: Device, buffer: cl.Buffer) -> int:
    mapping = DriverMap(device.queue, buffer, buffer.size)
    address = mapping.address
    mapping.unmap()
    device.queue.finish()
    return address


def _lasting_address(device: Device, buffer: cl.Buffer) -> int:
    """Where `buffer` maps. Arrays outlive their unmap, so it must stay there, which OpenCL does
    not promise.
    """
    address = _mapped_address(device, buffer)
    reader, writer = os.pipe()
    try:
        for end in (address, address + buffer.size - 1):
            byte: Any = HostBytes(end, 1)
            os.write(writer, byte)  # which fails where a load would crash
    except OSError:
        raise MemoryImportError("a mapping vanishes when it is unmapped") from None
    finally:
        os.close(reader)
        os.close(writer)
    if _mapped_address(device, buffer) != address:
        raise MemoryImportError("a mapping moves from one map to the next")
    return address


class HostLocatedBuffer(DriverMemory):
    """NVIDIA's. Its address lasts, and a map of a sub-buffer would copy, so it is never mapped."""

    name = "clCreateBufferNV"
    extension = extensions.NV_CREATE_BUFFER

    def _unprobed(self, queue: cl.CommandQueue, size: int) -> ClStorage:
        device = Device.of(queue)
        buffer = extensions.nv_host_buffer(device.context, size)
        host_bytes = HostBytes(_mapped_address(device, buffer), size, (buffer, device.context))
        return CoherentStorage(queue, buffer, size, host_bytes=host_bytes)

    def _probe(self, device: Device) -> Sharing:
        if not probes.is_coherent(self._unprobed(device.queue, probes.SMALL)):
            raise MemoryImportError(_COPIES)
        return Sharing(True)


class BufferOverSvm(DriverMemory):
    """Shared virtual memory keeps its address, and a buffer over it has the same storage."""

    name = "a buffer over SVM"

    def _unprobed(self, queue: cl.CommandQueue, size: int) -> ClStorage:
        device = Device.of(queue)
        flags: Any = READ_WRITE
        if device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER:
            flags |= cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
        with device_allocation(size):
            svm = cl.SVMAllocation(device.context, size, device.alignment, flags)
        return _over_pointer(
            queue, HostBytes(svm.svm_ptr, size, svm), READ_WRITE | HostPointer._flags
        )

    def _probe(self, device: Device) -> Sharing:
        if not device.svm_capabilities:
            raise MemoryImportError("the driver has no SVM")
        return super()._probe(device)


class AllocatedHostPointer(DriverMemory):
    name = "CL_MEM_ALLOC_HOST_PTR"

    def _unprobed(self, queue: cl.CommandQueue, size: int) -> ClStorage:
        device = Device.of(queue)
        with device_allocation(size):
            buffer = cl.Buffer(device.context, READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        host_bytes = HostBytes(_lasting_address(device, buffer), size, (buffer, device.context))
        return MappedStorage(queue, buffer, size, host_bytes=host_bytes)


HOST_POINTER = HostPointer()
MECHANISMS = (
    HostLocatedBuffer(),
    HOST_POINTER,
    BufferOverSvm(),
    AllocatedHostPointer(),
    ForcedHostMemory(),
    ArmImport(),
)


def for_regions(device: Device) -> Mechanism | None:
    """The mechanism behind a ClAllocator's host placement. Pools cut regions at offsets."""
    for mechanism in MECHANISMS:
        if mechanism.divisible and mechanism.sharing(device):
            return mechanism
    return None


def for_imports(device: Device) -> Importer | None:
    """The mechanism by which kernels use memory that is already there."""
    for mechanism in MECHANISMS:
        if isinstance(mechanism, Importer) and mechanism.sharing(device):
            return mechanism
    return None


def for_arrays(device: Device) -> Mechanism | None:
    """The mechanism behind NumPy arrays that are born shared.

    The host uses those without a map, and slices them, for which ordinary pages are best.
    """
    return for_imports(device) or for_regions(device)
