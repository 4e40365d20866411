"""Memory that belongs to the caller: arrays, buffers, DLPack objects and dma-bufs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.errors import MemoryImportError
from armalloc.memory._dlpack import from_dlpack
from armalloc.memory._dma_buf import DmaBuf, DmaBufStorage
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import HostStorage, address_of


def require_unmasked(array: Any) -> None:
    """Layers and kernels know no masks, so they would take masked elements for data."""
    if type(array) is not np.ndarray and isinstance(array, np.ndarray) and np.ma.is_masked(array):
        raise MemoryImportError(
            "it has masked elements, and its mask would be lost; pass array.filled(value), "
            "or array.data and its mask as two arrays"
        )


def host_array(memory: Any, writable: bool) -> NDArray[Any]:
    """Return an array that shares `memory`, and keeps it from being freed or resized.

    Unless it is to be `writable`, a DLPack producer may give a copy.
    """
    if isinstance(memory, np.ndarray):
        require_unmasked(memory)
        return np.asarray(memory)
    is_dlpack = hasattr(memory, "__dlpack__")
    try:
        return from_dlpack(memory, writable) if is_dlpack else np.asarray(memoryview(memory))
    except MemoryImportError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = type(memory).__name__
        if is_dlpack:
            use = "written in place" if writable else "read by the host"
            raise MemoryImportError(f"this {kind} cannot be {use} ({error})") from None
        raise MemoryImportError(
            f"a {kind} gives no host memory ({error}); "
            "pass an array, or a buffer-protocol or DLPack object"
        ) from None


def require_dtype_or_bytes(memory: Any, dtype: np.dtype[Any]) -> None:
    """Elements of another type would be misread. What has no elements is left to the import."""
    found = getattr(memory, "dtype", None)
    if not isinstance(found, np.dtype):
        try:
            found = host_array(memory, writable=True).dtype
        except MemoryImportError:
            return
        if found.itemsize == 1 and not hasattr(memory, "__dlpack__"):  # such as C's chars
            return
    if found not in (dtype, np.uint8) and not found.hasobject:
        raise MemoryImportError(
            f"the array is of {found}; convert it with astype, or pass "
            "array.view(np.uint8) to use its bytes as they are"
        )


def borrow(memory: Any, size: int | None, alignment: int, writable: bool = True) -> HostBytes:
    """Return a block over the first `size` bytes of `memory`, or say why there can be none."""
    array = host_array(memory, writable)
    size = array.nbytes if size is None else size
    if array.dtype.hasobject:
        raise MemoryImportError("it holds Python objects; pass plain data")
    if array.nbytes < size:
        raise MemoryImportError(f"it has {array.nbytes:,} bytes, and {size:,} are needed")
    if not array.flags.c_contiguous:
        raise MemoryImportError("it is strided; pass memory that is contiguous in C order")
    if writable and not array.flags.writeable:
        raise MemoryImportError("it is read-only; pass writable memory")
    address = address_of(array)
    if size and address % alignment:
        raise MemoryImportError(f"it is misaligned; align it to {alignment} bytes")
    return HostBytes(address, size, array)


def import_on_host(memory: Any, size: int, alignment: int, writable: bool) -> HostStorage:
    if not isinstance(memory, DmaBuf):
        return HostStorage(borrow(memory, size, alignment, writable))
    if memory.protected:
        raise MemoryImportError("the host may not touch a protected dma-buf")
    storage = DmaBufStorage(borrow(memory._bytes(), size, alignment, writable))
    storage.dma_buf = memory
    return storage
