"""Linux dma-bufs: where a tensor lies in one, and how the host reaches it."""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from armalloc._checks import Uncopyable, checked_count, round_up
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError, TraceError
from armalloc.memory._host_bytes import PAGE_SIZE, Lease
from armalloc.memory._storage import HostStorage, HostView, MappableView

# From linux/dma-buf.h.
_DMA_BUF_IOCTL_SYNC = 0x40086200
_SYNC_READ, _SYNC_WRITE, _SYNC_END = 1, 2, 4
# What cameras, codecs and displays usually pad a row to, in bytes.
_ROW_ALIGNMENTS = (16, 32, 64, 128, 256)


class DmaBuf(Uncopyable):
    """The `size` bytes from `offset` of a Linux dma-buf, in which a tensor lies.

    Pass it as an input or output of a run, or to `import_memory`. `row_stride` is the bytes from
    one index of the tensor's first axis to the next. Without it, rows follow one another. It keeps
    a duplicate of `fd`, so the caller may close its own.

    Before Linux 5.3, dma-bufs of one length cannot be told apart. Outputs are then copied, and an
    import serves only that very object.
    """

    def __init__(
        self,
        fd: int,
        size: int,
        protected: bool = False,
        *,
        offset: int = 0,
        row_stride: int | None = None,
    ) -> None:
        self._size = checked_count(size, "a DmaBuf's size")
        self._offset = checked_count(offset, "a DmaBuf's offset")
        self._row_stride = (
            None if row_stride is None else checked_count(row_stride, "a DmaBuf's row_stride")
        )
        if protected not in (False, True):
            raise TraceError(
                f"a DmaBuf's third argument is `protected`, which is True or False, not "
                f"{protected!r}; pass offset= and row_stride= by name"
            )
        self._protected = bool(protected)
        try:
            self._fd = os.dup(fd)
        except (OSError, TypeError, OverflowError) as error:
            raise TraceError(f"{fd!r} is not an open file descriptor ({error})") from None
        self._lease = Lease(os.close, self._fd)
        status = os.fstat(self._fd)
        self._whole_size = status.st_size or _size_by_seeking(self._fd)
        if self._whole_size < self._offset + self._size:
            self._lease.end()
            where = f" from offset {self._offset:,}" if self._offset else ""
            raise TraceError(
                f"descriptor {fd} has {self._whole_size:,} bytes, not {self._size:,}{where}"
            )
        # Two DmaBufs of one `_space` may have the same memory, and two of one `_identity` do.
        # Before Linux 5.3 all dma-bufs share an inode, of size 0, so there the two differ.
        self._space: Hashable = (status.st_dev, status.st_ino)
        self._identity: Hashable = self._space
        self._inode = status.st_ino
        if not status.st_size:
            self._space, self._identity = (self._space, self._whole_size), object()
        self._writable = fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        self._mapping: NDArray[np.uint8] | None = None

    @property
    def fd(self) -> int:
        """The duplicate, which is closed when this object dies."""
        return self._fd

    @property
    def size(self) -> int:
        """The bytes, from `offset`, in which the tensor lies."""
        return self._size

    @property
    def protected(self) -> bool:
        """Whether only devices may touch it, and not the host."""
        return self._protected

    @property
    def offset(self) -> int:
        """Where the tensor starts in the dma-buf, in bytes."""
        return self._offset

    @property
    def row_stride(self) -> int | None:
        """The bytes from one row to the next, or None where rows follow one another."""
        return self._row_stride

    def __repr__(self) -> str:
        text = f"DmaBuf(fd={self._fd}, size={self._size}, protected={self._protected}"
        if self._offset:
            text += f", offset={self._offset}"
        if self._row_stride is not None:
            text += f", row_stride={self._row_stride}"
        return text + ")"

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise StateError(
            "a DmaBuf is no array; call tensor.import_memory(dma_buf), "
            "and use `with tensor.mapped() as array`"
        )

    def _span(self, info: TensorInfo) -> int:
        """The bytes from the tensor's first to its last. Raise if it does not fit."""
        span = info.nbytes
        if span and self._row_stride is not None:
            if not info.shape:
                raise MemoryImportError("a scalar has no rows; pass no row_stride")
            row = span // info.shape[0]
            if self._row_stride < row:
                raise MemoryImportError(
                    f"it has {row:,} bytes for each index of its first axis, "
                    f"more than the row_stride of {self._row_stride:,}"
                    + ("; drop its leading axis of 1" if info.shape[0] == 1 else "")
                )
            span = (info.shape[0] - 1) * self._row_stride + row
        if self._size < span:
            raise MemoryImportError(f"it needs {span:,} bytes, and the DmaBuf has {self._size:,}")
        return span

    def _require_dense(self, info: TensorInfo) -> None:
        """Layers and kernels know no strides, so padded rows cannot be used in place."""
        if self._span(info) != info.nbytes:
            raise MemoryImportError(
                f"its rows are padded to {self._row_stride:,} bytes; "
                "to use it in place, give the tensor rows of that length"
            )

    def _require_stated_padding(self, info: TensorInfo) -> None:
        """Padded rows that are read as dense shear a picture. Only the size can betray them."""
        span = self._span(info)
        if not span or sum(length > 1 for length in info.shape) < 2:
            return
        # The last row may be padded too, or not. The stride of a lone row explains no padding.
        stride = self._row_stride if info.shape[0] > 1 else None
        full = info.shape[0] * stride if stride else span
        if self._size <= full:
            return
        is_whole_pages = any(
            self._size in (round_up(n, PAGE_SIZE), n + -(self._offset + n) % PAGE_SIZE)
            for n in (span, full)
        )
        rows = next(length for length in info.shape if length > 1)
        fits_padding = any(self._size == rows * round_up(span // rows, n) for n in _ROW_ALIGNMENTS)
        if is_whole_pages and (stride or not fits_padding):
            return
        advice = "make them its first axis, and pass their row_stride"
        raise MemoryImportError(
            f"the DmaBuf's size is {self._size:,} bytes, and the tensor's rows take {full:,}. If "
            f"they are padded to more, {'correct the row_stride' if stride else advice}. "
            f"If not, pass a size of {full:,}"
        )

    def _admit_import(self, info: TensorInfo) -> None:
        """The checks of a tensor's import, which never copies."""
        self._require_dense(info)
        self._require_stated_padding(info)

    def _bytes(self) -> NDArray[np.uint8]:
        """Its `size` bytes, mapped for the host once. Bracket each access with `_sync`."""
        if self._protected:
            raise StateError("the host may not touch a protected dma-buf")
        if self._mapping is None:
            access = mmap.ACCESS_WRITE if self._writable else mmap.ACCESS_READ
            end = self._offset + self._size  # from 0, since some exporters ignore a map's offset
            try:
                pages = mmap.mmap(self._fd, end, access=access) if end else bytearray()
            except OSError as error:
                raise MemoryImportError(f"the host cannot map {self!r} ({error})") from None
            self._mapping = np.frombuffer(pages, np.uint8)[self._offset :]
        return self._mapping

    @contextlib.contextmanager
    def _on_host(self, info: TensorInfo, write: bool) -> Iterator[NDArray[Any]]:
        """The tensor, with its rows' stride, for the host to copy."""
        pages: Any = self._bytes()
        strides = np.ndarray(info.shape, info.dtype, pages).strides
        if info.nbytes and self._row_stride is not None:
            strides = (self._row_stride, *strides[1:])
        try:
            self._sync(end=False, write=write)
            yield np.ndarray(info.shape, info.dtype, pages, strides=strides)
        finally:
            self._sync(end=True, write=write)

    def _sync(self, end: bool, write: bool = True) -> None:
        """Tell the exporter that the host begins or ends its access, so that caches agree.

        The beginning waits for the fences that other devices have put on the dma-buf.
        """
        flags = _SYNC_READ | _SYNC_WRITE * (write and self._writable) | _SYNC_END * end
        while True:
            try:
                fcntl.ioctl(self._fd, _DMA_BUF_IOCTL_SYNC, struct.pack("Q", flags))
                return
            except OSError as error:
                if error.errno == errno.ENOTTY:  # plain shared memory has no caches to keep
                    return
                if error.errno not in (errno.EINTR, errno.EAGAIN):
                    raise


def _size_by_seeking(fd: int) -> int:
    try:
        return os.lseek(fd, 0, os.SEEK_END)
    except OSError:
        return 0


class _DmaBufView(HostView):
    dma_buf: DmaBuf

    def _open(self, queue: Any, read: bool) -> None:
        self.dma_buf._sync(end=False)

    def _close(self, queue: Any, written: bool) -> None:
        self.dma_buf._sync(end=True)


class DmaBufStorage(HostStorage):
    dma_buf: DmaBuf

    def view(self, offset: int, info: TensorInfo) -> MappableView:
        view = _DmaBufView(self.host_bytes, offset, info)
        view.dma_buf = self.dma_buf
        return view
