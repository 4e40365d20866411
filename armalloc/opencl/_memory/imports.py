"""Chooses, by extension string and probe, how a caller's memory enters OpenCL."""

from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from armalloc.errors import MemoryImportError
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._foreign import borrow, host_array
from armalloc.memory._host_bytes import PAGE_SIZE, HostBytes, owner_of
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import READ_WRITE, Device, HostLocated
from armalloc.opencl._memory.dma_bufs import dma_buf_storage
from armalloc.opencl._memory.storages import (
    ArmHostStorage,
    ClStorage,
    CoherentStorage,
    DeviceStorage,
    HostPointerStorage,
)


def import_storage(
    queue: cl.CommandQueue, memory: Any, size: int, alignment: int, writable: bool
) -> ClStorage:
    """Return a storage that uses `memory` in place, or raise MemoryImportError with the reason."""
    device = Device.of(queue)
    flags = READ_WRITE if writable else int(cl.mem_flags.READ_ONLY)
    alignment = max(alignment, device.alignment)
    if size > device.max_buffer_size:
        raise MemoryImportError(f"the device's largest buffer has {device.max_buffer_size:,} bytes")
    if isinstance(memory, (cl.MemoryObjectHolder, pyopencl.array.Array)) and size:
        return import_buffer(queue, memory, size, alignment, writable)
    if isinstance(memory, DmaBuf):
        if memory.size < size:
            raise MemoryImportError(f"it has {memory.size:,} bytes, and {size:,} are needed")
        if size:
            if memory.offset % alignment:
                raise MemoryImportError(f"its offset is no multiple of {alignment} bytes")
            return dma_buf_storage(queue, memory, size, flags)
    if not size:
        return DeviceStorage(queue, device.new_buffer(1), 0)

    array = host_array(memory, writable)
    if located := host_located(array, device):
        host_bytes = borrow(array, size, alignment, writable)
        origin = host_bytes.address - located.address
        return CoherentStorage(queue, located.buffer, size, origin=origin, host_bytes=host_bytes)
    if extensions.ARM_HOST not in device.extensions:
        if device.host_pointer_alignment is None:
            borrow(array, size, 1, writable)  # a fault of the memory's own is the better reason
            raise MemoryImportError(
                "this driver would copy it behind the host pointer; "
                "use memory from loaded.empty() or from a ClAllocator with placement='host'"
            )
        alignment = max(alignment, device.host_pointer_alignment)
    return host_storage(queue, borrow(array, size, alignment, writable), flags)


def host_located(array: np.ndarray[Any, Any], device: Device) -> HostLocated | None:
    """The driver's own shared buffer that `array` lies in, if there is one."""
    base: object = array
    while isinstance(base, (np.ndarray, HostBytes, memoryview)):
        if isinstance(base, HostBytes):
            base = owner_of(base)
        else:
            base = base.obj if isinstance(base, memoryview) else base.base
    ours = isinstance(base, HostLocated) and base.buffer.context == device.context
    return base if ours else None  # type: ignore[return-value]


def host_storage(
    queue: cl.CommandQueue, host_bytes: HostBytes, flags: int = READ_WRITE
) -> ClStorage:
    """Put a buffer over `host_bytes`. It is right on every driver, though some will copy."""
    device = Device.of(queue)
    if extensions.ARM_HOST not in device.extensions:
        return HostPointerStorage(queue, host_bytes, flags)
    try:
        buffer = extensions.arm_import_host(
            device.context, flags, host_bytes.address, host_bytes.size
        )
    except MemoryImportError as error:
        if not host_bytes.address % PAGE_SIZE:
            raise
        raise MemoryImportError(
            f"{error}, as it does if memory shares a page with another import; "
            f"align it to {PAGE_SIZE} bytes"
        ) from None
    return ArmHostStorage(queue, buffer, host_bytes.size, host_bytes=host_bytes, backing=host_bytes)


def root_of(buffer: Any) -> tuple[cl.MemoryObjectHolder, int]:
    """The buffer that `buffer` is part of, or itself, and where in it `buffer` begins."""
    parent = buffer.associated_memobject
    return (buffer, 0) if parent is None else (parent, buffer.offset)


def import_buffer(
    queue: cl.CommandQueue, memory: Any, size: int, alignment: int, writable: bool
) -> ClStorage:
    """Return a storage over an OpenCL buffer or a pyopencl Array, and keep that alive."""
    if isinstance(memory, pyopencl.array.Array):
        buffer, start, available = memory.base_data, memory.offset, memory.nbytes
        if not memory.flags.c_contiguous:
            raise MemoryImportError("it is strided; pass an Array that is contiguous in C order")
    else:
        buffer, start, available = memory, 0, memory.size
    if available < size:
        raise MemoryImportError(f"it has {available:,} bytes, and {size:,} are needed")
    if not isinstance(buffer, cl.MemoryObjectHolder) or buffer.type != cl.mem_object_type.BUFFER:
        raise MemoryImportError("it is not backed by an OpenCL buffer")
    if buffer.context != queue.context:
        raise MemoryImportError("it belongs to another OpenCL context")
    if writable and buffer.flags & cl.mem_flags.READ_ONLY:
        raise MemoryImportError("it is read-only; pass a buffer that kernels may write")
    root, origin = root_of(buffer)
    if (origin + start) % alignment:
        raise MemoryImportError(f"it is misaligned; start it at a multiple of {alignment} bytes")
    # Where it is a region's, that region knows how the host may reach it.
    source: ClStorage | None = getattr(buffer, "_armalloc_storage", None)
    if source is not None:
        storage = source.part(queue, origin + start, size)
    else:
        whole = extensions.wrap_buffer(root.int_ptr)
        storage = DeviceStorage(queue, whole, size, origin=origin + start)
    storage.owner = memory
    return storage
