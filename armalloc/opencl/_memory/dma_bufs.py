"""Dma-bufs in OpenCL: through Arm's import, or as Khronos external memory."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from sys import is_finalizing
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from armalloc._native.finalizer import finalizer
from armalloc.errors import MemoryImportError, OutOfMemoryError
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import address_of, array_over
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.deferred_release import reap
from armalloc.opencl._driver.device import READ_WRITE, Device
from armalloc.opencl._driver.fence import finish, flush
from armalloc.opencl._memory.order import ClQueueOrder, follow_pools
from armalloc.opencl._memory.storages import ArmHostStorage, ClStorage, ClView, DeviceStorage


def dma_buf_extension(queue: cl.CommandQueue, protected: bool) -> str:
    """Return the extension that imports such a dma-buf, or raise MemoryImportError."""
    offered = Device.of(queue).extensions
    if protected:
        if not {extensions.ARM_DMA_BUF, extensions.ARM_PROTECTED} <= offered:
            raise MemoryImportError(f"the driver lacks {extensions.ARM_PROTECTED}")
        if queue.properties & cl.command_queue_properties.PROFILING_ENABLE:
            raise MemoryImportError("protected memory cannot be used on a queue with profiling")
    for extension in (extensions.ARM_DMA_BUF, extensions.KHR_DMA_BUF):
        if extension in offered:
            return extension
    raise MemoryImportError(
        f"the driver imports no dma-buf: it has neither {extensions.ARM_DMA_BUF} "
        f"nor {extensions.KHR_DMA_BUF}"
    )


def dma_buf_storage(
    queue: cl.CommandQueue, dma_buf: DmaBuf, size: int, flags: int, lease: HostBytes | None = None
) -> ClStorage:
    """`lease` is a custom allocator's block, to be kept until the driver has let go of it."""
    if flags == READ_WRITE and not dma_buf._writable:
        raise MemoryImportError("it is read-only; open the dma-buf for writing")
    device = Device.of(queue)
    # Neither extension takes an offset, so an import starts at the dma-buf's first byte.
    origin, end = dma_buf.offset, dma_buf.offset + size
    if end > device.max_buffer_size:
        raise MemoryImportError(f"the device's largest buffer has {device.max_buffer_size:,} bytes")
    if dma_buf_extension(queue, dma_buf.protected) == extensions.KHR_DMA_BUF:
        if lease is None:
            memory = ExternalMemory.shared(device, dma_buf, flags)
        else:
            memory = ExternalMemory(device, dma_buf, end, flags)
        external = ExternalStorage(queue, memory.buffer, size, origin=origin, backing=lease)
        external.memory, external.owner = memory, dma_buf
        return external
    # Where layers may map, read or write it, the driver has to look after the host's caches.
    # Drivers that allow none of those may not know the property.
    consistent = device.transfers_arm_imports and not dma_buf.protected
    buffer = extensions.arm_import_dma_buf(
        device.context, flags, dma_buf.fd, end, dma_buf.protected, consistent
    )
    # Arm does not say who owns the descriptor, so it stays open for as long as the buffer lives.
    backing = dma_buf if lease is None else lease
    storage = ArmDmaBufStorage(queue, buffer, size, origin=origin, backing=backing)
    storage.dma_buf, storage.owner = dma_buf, backing
    return storage


class ArmDmaBufStorage(ArmHostStorage):
    dma_buf: DmaBuf

    def part(self, queue: cl.CommandQueue, origin: int, size: int) -> ClStorage:
        part = ArmDmaBufStorage(queue, self.buffer, size, origin=origin)
        part.dma_buf = self.dma_buf
        return part

    def host_array(self, view: ClView) -> NDArray[Any]:
        mapped = self.dma_buf._bytes()
        address = address_of(mapped) - self.dma_buf.offset + self.origin
        host_bytes = HostBytes(address, self.size, (mapped, self.owner))
        array = array_over(host_bytes, view.info, view.offset)
        array.flags.writeable = self.dma_buf._writable
        return array

    def open(self, view: ClView, queue: cl.CommandQueue, read: bool) -> None:
        finish(queue)
        self.dma_buf._sync(end=False)

    def close(self, view: ClView, queue: cl.CommandQueue, written: bool) -> None:
        self.dma_buf._sync(end=True)


class ExternalMemory:
    """One KHR import. It is acquired for as long as it has a holder."""

    @staticmethod
    def shared(device: Device, dma_buf: DmaBuf, flags: int) -> "ExternalMemory":
        """One import of the whole dma-buf, for all its planes: a second one could miss the
        first one's writes, or undo them when it is released.
        """
        size = min(dma_buf._whole_size, device.max_buffer_size)
        key = (device.context.int_ptr, dma_buf._identity, size, flags)
        found = _imports.get(key)
        return found or _imports.setdefault(key, ExternalMemory(device, dma_buf, size, flags))

    def __init__(self, device: Device, dma_buf: DmaBuf, size: int, flags: int) -> None:
        self.buffer = extensions.khr_import_dma_buf(device.context, flags, dma_buf.fd, size)
        self.holders: set[int] = set()
        self.leaving: set[int] = set()  # holders whose leaving failed must not hold up the others
        self._lock = threading.RLock()  # a holder may die, and leave, under it

    def enter(self, holder: int, queue: cl.CommandQueue) -> None:
        with self._lock:
            self._release_if_unwanted(queue)
            self.leaving.discard(holder)
            if not self.holders:
                extensions.khr_transfer(queue, self.buffer, acquire=True)
            self.holders.add(holder)

    def leave(self, holder: int, queue: cl.CommandQueue) -> None:
        with self._lock:
            self.leaving.add(holder)
            self._release_if_unwanted(queue)
            self.holders.discard(holder)
            self.leaving.discard(holder)

    def _release_if_unwanted(self, queue: cl.CommandQueue) -> None:
        if self.holders and self.holders <= self.leaving:
            extensions.khr_transfer(queue, self.buffer, acquire=False)
            self.holders.clear()
            self.leaving.clear()


_imports: "WeakValues[Hashable, ExternalMemory]" = WeakValues()


class ExternalStorage(DeviceStorage):
    """cl_khr_external_memory. While OpenCL has it, even the host must go through OpenCL."""

    excludes_owner = True
    memory: ExternalMemory | None = None

    def new_order(self) -> ClQueueOrder:
        self._order = super().new_order()  # so that `follow_pools` finds it to the end
        return self._order

    def take_from_owner(self) -> None:
        self._hand_over(ExternalMemory.enter)

    def give_to_owner(self, queue: cl.CommandQueue) -> None:
        if self.is_custom:  # a region, which stays with OpenCL
            finish(queue)
        else:
            self._finish_or_abandon(queue)
            self._hand_over(ExternalMemory.leave)

    def abandon(self) -> None:
        assert self.memory is not None
        self.memory.leaving.add(id(self))

    def _hand_over(self, move: Callable[[ExternalMemory, int, cl.CommandQueue], None]) -> None:
        assert self.memory is not None
        move(self.memory, id(self), self.device.queue)
        self.device.queue.finish()

    @finalizer
    def __del__(self, reap: Callable[[], None] = reap) -> None:
        memory, self.memory = self.memory, None
        try:
            if memory and id(self) in memory.holders and not is_finalizing():
                if self.is_custom:
                    with contextlib.suppress(OutOfMemoryError):  # it must be released regardless
                        follow_pools(self.queue)
                memory.leave(id(self), self.queue)
                flush(self.queue)
        finally:
            del memory
            super().__del__(reap)
