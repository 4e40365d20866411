"""How a caller's memory enters OpenCL."""

import weakref
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from armalloc._checks import round_up
from armalloc.errors import MemoryImportError, OutOfMemoryError
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._foreign import borrow, host_array
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import address_of
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import READ_WRITE, Device, Place
from armalloc.opencl._memory import mechanisms
from armalloc.opencl._memory.dma_bufs import dma_buf_storage
from armalloc.opencl._memory.registered import DriverMemory, registered_around
from armalloc.opencl._memory.storages import (
    ClStorage,
    DeviceStorage,
)

# By cl_mem, so that a sub-buffer that a user cut from a region shares that region's maps.
region_storages: "dict[int, weakref.ref[ClStorage]]" = {}


def import_storage(
    queue: cl.CommandQueue, memory: Any, size: int, alignment: int, writable: bool
) -> ClStorage:
    """Return a storage that uses `memory` in place, or raise MemoryImportError with the reason."""
    try:
        return _import(queue, memory, size, alignment, writable)
    except (OutOfMemoryError, cl.Error) as error:
        # No status is reliable: Mali's driver refuses an unfit import as out of memory.
        raise MemoryImportError(f"the driver refused it: {error}") from None


def _import(
    queue: cl.CommandQueue, memory: Any, size: int, alignment: int, writable: bool
) -> ClStorage:
    device = Device.of(queue)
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
            return dma_buf_storage(queue, memory, size, _flags(writable))
    if not size:
        return DeviceStorage(queue, device.new_buffer(1), 0)

    array = host_array(memory, writable)
    return _import_array(queue, device, array, size, alignment, writable)


def _import_array(
    queue: cl.CommandQueue,
    device: Device,
    array: NDArray[Any],
    size: int,
    alignment: int,
    writable: bool,
) -> ClStorage:
    registered = registered_around(address_of(array), size)
    if isinstance(registered, DriverMemory) and registered.storage.device.context == device.context:
        return registered.part(queue, borrow(array, size, alignment, writable))
    importer = mechanisms.for_imports(device)
    if importer is None:
        borrow(array, size, 1, writable)  # a fault of the memory's own is the better reason
        raise MemoryImportError(
            "this driver would copy it behind the host pointer; use memory from loaded.empty()"
        )
    terms = importer.terms(device)
    host_bytes = borrow(array, size, max(alignment, terms.alignment), writable)
    owner = _owner_of(array)
    if size % terms.size_multiple:
        # The upkeep of a cache line could undo a write to a neighbour in that line.
        is_padded = registered is not None or _is_padded_by_a_pool(owner, terms.size_multiple)
        if not is_padded or _end_of(owner) != host_bytes.address + size:
            raise MemoryImportError(
                f"this driver shares only multiples of {terms.size_multiple} bytes; "
                "use memory from loaded.empty()"
            )
        host_bytes = HostBytes(host_bytes.address, round_up(size, terms.size_multiple), host_bytes)
    storage = importer.over(queue, host_bytes, _flags(writable))
    if storage.needs_handover and not (writable or _is_writable(owner)):
        # It would have to be mapped, and a map writes to memory that the driver has copied.
        raise MemoryImportError("it is read-only, and this driver may write to what it imports")
    storage.size = size
    return storage


def _flags(writable: bool) -> int:
    return READ_WRITE if writable else int(cl.mem_flags.READ_ONLY)


def _owner_of(array: NDArray[Any]) -> object:
    """The array that owns the data, or else the object that lends it to NumPy."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if array.base is None else array.base


def _is_padded_by_a_pool(owner: object, multiple: int) -> bool:
    """A NumPy pool puts nothing between an array's end and the next multiple of 128."""
    handler_of = np._core.multiarray.get_handler_name  # type: ignore[attr-defined]
    return multiple <= 128 and isinstance(owner, np.ndarray) and handler_of(owner) == "armalloc"


def _end_of(owner: object) -> int | None:
    if isinstance(owner, np.ndarray):
        return address_of(owner) + owner.nbytes
    return owner.address + owner.size if isinstance(owner, HostBytes) else None


def _is_writable(owner: Any) -> bool:
    """Whether its pages are, whatever the flag of an array over them says."""
    if isinstance(owner, np.ndarray):
        return bool(owner.flags.owndata)
    try:
        return not memoryview(owner).readonly
    except TypeError:
        return False


def place_of(array: NDArray[Any], device: Device) -> Place | None:
    """The buffer and offset from which `device` can copy `array` without the host, if any."""
    address = address_of(array)
    registered = registered_around(address, array.nbytes) if array.flags.c_contiguous else None
    if not isinstance(registered, DriverMemory) or registered.storage.needs_handover:
        return None
    is_ours = registered.storage.device.context == device.context
    return (registered.storage.buffer, registered.origin_of(address)) if is_ours else None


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
    if start < 0 or start + size > buffer.size:
        raise MemoryImportError(f"it reaches outside its buffer of {buffer.size:,} bytes")
    if buffer.context != queue.context:
        raise MemoryImportError("it belongs to another OpenCL context")
    if writable and buffer.flags & cl.mem_flags.READ_ONLY:
        raise MemoryImportError("it is read-only; pass a buffer that kernels may write")
    root, origin = root_of(buffer)
    if (origin + start) % alignment:
        raise MemoryImportError(f"it is misaligned; start it at a multiple of {alignment} bytes")
    # Where it is a region's, that region knows how the host may reach it.
    source: ClStorage | None = getattr(buffer, "_armalloc_storage", None)
    if source is None and (region := region_storages.get(root.int_ptr)):
        source = region()
    if source is not None:
        storage = source.part(queue, origin + start, size)
        _ = source.factory  # one for all its parts, whose order of death may matter
    else:
        whole = extensions.wrap_buffer(root.int_ptr)
        storage = DeviceStorage(queue, whole, size, origin=origin + start)
    if root is not buffer:
        storage.factory.adopt(buffer, origin + start, size)
    storage.owner = memory, source
    return storage
