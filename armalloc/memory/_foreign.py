"""Memory that belongs to the caller: arrays, buffers, DLPack objects and dma-bufs."""

import errno
import fcntl
import mmap
import os
import struct
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._checks import Uncopyable, checked_count
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError, TraceError
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import HostStorage, HostView, MappableView, address_of

# From linux/dma-buf.h.
_DMA_BUF_IOCTL_SYNC = 0x40086200
_SYNC_READ, _SYNC_WRITE, _SYNC_END = 1, 2, 4


def host_array(memory: Any) -> NDArray[Any]:
    """Return an array that shares `memory`, and keeps it from being freed or resized."""
    if isinstance(memory, np.ndarray):
        return np.asarray(memory)
    try:
        if hasattr(memory, "__dlpack__"):
            return np.from_dlpack(memory)
        return np.asarray(memoryview(memory))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise MemoryImportError(
            f"a {type(memory).__name__} gives no host memory ({error}); "
            "pass an array, or a buffer-protocol or DLPack object"
        ) from None


def borrow(memory: Any, size: int | None, alignment: int, writable: bool = True) -> HostBytes:
    """Return a block over the first `size` bytes of `memory`, or say why there can be none."""
    array = host_array(memory)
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


class DmaBuf(Uncopyable):
    """The first `size` bytes of a Linux dma-buf.

    It keeps a duplicate of `fd`, so the caller may close its own at any time.
    """

    def __init__(self, fd: int, size: int, protected: bool = False) -> None:
        self._size = checked_count(size, "a DmaBuf's size")
        self._protected = bool(protected)
        try:
            self._fd = os.dup(fd)
        except (OSError, TypeError, OverflowError) as error:
            raise TraceError(f"{fd!r} is not an open file descriptor ({error})") from None
        close = weakref.finalize(self, os.close, self._fd)
        close.atexit = False
        status = os.fstat(self._fd)
        if status.st_size < self._size:
            close()
            raise TraceError(f"descriptor {fd} has {status.st_size:,} bytes, not {self._size:,}")
        self._identity = (status.st_dev, status.st_ino)
        self._writable = fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        self._mapping: NDArray[np.uint8] | None = None

    @property
    def fd(self) -> int:
        """The duplicate, which is closed when this object dies."""
        return self._fd

    @property
    def size(self) -> int:
        return self._size

    @property
    def protected(self) -> bool:
        return self._protected

    def __repr__(self) -> str:
        return f"DmaBuf(fd={self._fd}, size={self._size}, protected={self._protected})"

    def _bytes(self) -> NDArray[np.uint8]:
        """Map it for the host, once. Bracket each access with `_sync`."""
        if self._protected:
            raise StateError("the host may not touch a protected dma-buf")
        if self._mapping is None:
            access = mmap.ACCESS_WRITE if self._writable else mmap.ACCESS_READ
            try:
                pages = (
                    mmap.mmap(self._fd, self._size, access=access) if self._size else bytearray()
                )
            except OSError as error:
                raise MemoryImportError(f"the host cannot map {self!r} ({error})") from None
            self._mapping = np.frombuffer(pages, np.uint8)
        return self._mapping

    def _sync(self, end: bool) -> None:
        """Tell the exporter that the host begins or ends its access, so that caches agree."""
        flags = _SYNC_READ | _SYNC_WRITE * self._writable | _SYNC_END * end
        try:
            fcntl.ioctl(self._fd, _DMA_BUF_IOCTL_SYNC, struct.pack("Q", flags))
        except OSError as error:
            if error.errno != errno.ENOTTY:  # plain shared memory has no caches to keep
                raise


class _DmaBufView(HostView):
    dma_buf: DmaBuf

    def _open(self, queue: Any, read: bool) -> None:
        self.dma_buf._sync(end=False)

    def _close(self, queue: Any, written: bool) -> None:
        self.dma_buf._sync(end=True)


class _DmaBufStorage(HostStorage):
    dma_buf: DmaBuf

    def view(self, offset: int, info: TensorInfo) -> MappableView:
        view = _DmaBufView(self.host_bytes, offset, info)
        view.dma_buf = self.dma_buf
        return view


def import_on_host(memory: Any, size: int, alignment: int, writable: bool) -> HostStorage:
    if not isinstance(memory, DmaBuf):
        return HostStorage(borrow(memory, size, alignment, writable))
    if memory.protected:
        raise MemoryImportError("the host may not touch a protected dma-buf")
    storage = _DmaBufStorage(borrow(memory._bytes(), size, alignment, writable))
    storage.dma_buf = memory
    return storage
