"""OpenCL regions in a custom allocator's memory."""

import time
import weakref
from collections.abc import Callable

import pyopencl as cl

from armalloc._checks import round_up
from armalloc.errors import MemoryImportError, OutOfMemoryError
from armalloc.memory._allocators import MemorySource, reporting_exhaustion
from armalloc.memory._custom import CustomAllocatorWrapper, ICustomAllocator, source_of
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._host_bytes import CACHE_LINE, PAGE_SIZE, HostBytes, Lease, lease_of, owner_of
from armalloc.opencl._driver.deferred_release import DESTRUCTION_SECONDS
from armalloc.opencl._driver.device import READ_WRITE
from armalloc.opencl._driver.extensions import ARM_DMA_BUF
from armalloc.opencl._memory import mechanisms
from armalloc.opencl._memory.allocator import ClAllocator
from armalloc.opencl._memory.dma_bufs import dma_buf_extension, dma_buf_storage
from armalloc.opencl._memory.storages import ClStorage

_SOURCES = (MemorySource.MALLOC, MemorySource.DMA_BUF, MemorySource.DMA_BUF_PROTECTED)


class ClCustomAllocatorWrapper(ClAllocator):
    """Makes a custom allocator an IAllocator whose regions are OpenCL buffers over its blocks."""

    def __init__(self, custom: ICustomAllocator, queue: cl.CommandQueue) -> None:
        super().__init__(queue, "host")
        self._custom = custom
        self._source = source_of(custom, _SOURCES)
        # No WeakKeyDictionary: without the GIL, that hides a lease while it is still being ended.
        self._release_waiters: dict[weakref.ref[Lease], Callable[[], None]] = {}
        if self._source is MemorySource.MALLOC:
            self._importer = mechanisms.for_imports(self._device) or mechanisms.HOST_POINTER
            self._divisible = self._importer.divisible
            return
        try:
            self._divisible = dma_buf_extension(self._queue, self._protected) != ARM_DMA_BUF
        except MemoryImportError as error:
            raise MemoryImportError(
                f"{type(custom).__name__} has the unsupported memory_source {self._source}: {error}"
            ) from None

    @property
    def zero_copy(self) -> bool:
        if self._source is MemorySource.MALLOC:
            return self._importer.sharing(self._device) is not None
        return dma_buf_extension(self._queue, self._protected) == ARM_DMA_BUF

    @property
    def _protected(self) -> bool:
        return self._source is MemorySource.DMA_BUF_PROTECTED

    def _new_storage(self, size: int, alignment: int) -> ClStorage:
        size = round_up(size, CACHE_LINE)
        if self._source is not MemorySource.MALLOC:
            alignment = max(alignment, PAGE_SIZE)
        elif terms := self._importer.sharing(self._device):
            alignment = max(alignment, terms.alignment, self._importer.block_alignment)
        try:
            return self._over(self._new_host_bytes(size, alignment), size)
        except (MemoryImportError, OutOfMemoryError) as error:
            # Without its frames, which would keep the block from being freed.
            error.__context__ = None
            raise error.with_traceback(None) from error.__cause__

    def _new_host_bytes(self, size: int, alignment: int) -> HostBytes:
        """A block that calls the custom `free` when it dies. A dma-buf is its owner."""
        if self._source is MemorySource.MALLOC:
            host_bytes = (
                CustomAllocatorWrapper(self._custom)
                .make_region(size, alignment)
                ._storage.host_bytes
            )
            assert host_bytes is not None
            return host_bytes
        with reporting_exhaustion(self._custom, size):
            fd = self._custom.allocate(size, alignment)
        if fd is None or fd == -1:
            raise OutOfMemoryError(f"{type(self._custom).__name__} has no {size:,} bytes")
        lease = Lease(self._custom.free, fd)
        try:
            return HostBytes(0, 0, DmaBuf(fd, size, self._protected), lease)
        except BaseException:
            lease.end()
            raise

    def _over(self, host_bytes: HostBytes, size: int) -> ClStorage:
        dma_buf = owner_of(host_bytes)
        if isinstance(dma_buf, DmaBuf):
            storage = dma_buf_storage(self._queue, dma_buf, size, READ_WRITE, host_bytes)
            storage.take_from_owner()
        else:
            storage = self._importer.over_own(self._queue, host_bytes)
        storage.is_custom = True
        self._release_waiters[weakref.ref(lease_of(host_bytes), self._release_waiters.pop)] = (
            storage.release_waiter()
        )
        return storage

    def _await_releases(self) -> None:
        """Wait until the blocks that nothing refers to have been freed. Queues must be idle."""
        for lease, wait_for_release in self._release_waiters.copy().items():
            wait_for_release()
            # Without the GIL, the thread that made the lease may still be ending it.
            deadline = time.monotonic() + DESTRUCTION_SECONDS
            while (
                lease() is None and lease in self._release_waiters and time.monotonic() < deadline
            ):
                time.sleep(1e-4)
