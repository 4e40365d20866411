"""Copies between the host and a caller's buffer, which may be an import of any kind."""

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from armalloc.errors import StateError
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import Device


def read_buffer(
    queue: cl.CommandQueue,
    buffer: cl.Buffer,
    offset: int,
    target: NDArray[np.uint8],
    wait: bool = True,
) -> cl.Event:
    if detour := _detour(queue, buffer, target.size):
        Device.of(queue).copy(queue, (buffer, offset), (detour, 0), target.size)
        buffer, offset = detour, 0
        queue.finish()  # the queue may run commands out of order
    return cl.enqueue_copy(queue, target, buffer, src_offset=offset, is_blocking=wait)


def write_buffer(
    queue: cl.CommandQueue,
    buffer: cl.Buffer,
    offset: int,
    source: NDArray[np.uint8],
    wait: bool = True,
) -> cl.Event | None:
    """Other queues see the bytes once `queue` has finished. Without `wait`, keep the event."""
    if detour := _detour(queue, buffer, source.size):
        cl.enqueue_copy(queue, detour, source)
        queue.finish()
        Device.of(queue).copy(queue, (detour, 0), (buffer, offset), source.size)
        return None
    return cl.enqueue_copy(queue, buffer, source, dst_offset=offset, is_blocking=wait)


def _detour(queue: cl.CommandQueue, buffer: cl.Buffer, size: int) -> cl.Buffer | None:
    """A plain buffer to go through, where only kernels may touch an Arm import.

    No query tells an import from another buffer, so on such a driver all take the detour.
    """
    if extensions.ARM_IMPORT not in queue.device.extensions:
        return None
    dma_buf = getattr(getattr(buffer, "_armalloc_storage", None), "dma_buf", None)
    if dma_buf is not None and dma_buf.protected:
        raise StateError("the host may not touch a protected dma-buf")
    device = Device.of(queue)
    return None if device.transfers_arm_imports else device.new_buffer(size)
