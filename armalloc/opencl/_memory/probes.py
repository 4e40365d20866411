"""Experiments that show what a driver does with a storage's bytes. They overwrite those bytes."""

from collections.abc import Callable

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from armalloc.memory._host_bytes import PAGE_SIZE, HostBytes
from armalloc.memory._storage import bytes_over
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._driver.status import device_allocation
from armalloc.opencl._memory.maps import announce_host_writes, fetch_device_writes
from armalloc.opencl._memory.storages import ClStorage

# Stays in the host's cache, so that a device that cannot see that cache fails.
SMALL = 16 << 10
# More than a host's cache holds, so that some of what the host writes reaches the memory.
LARGE = 16 << 20


def _host_side(storage: ClStorage) -> NDArray[np.uint8]:
    assert storage.host_bytes is not None
    return bytes_over(storage.host_bytes)


def _round_trips(
    storage: ClStorage, after_writing: Callable[[], None], before_reading: Callable[[], None]
) -> bool:
    """Whether a kernel copies what the host wrote, and the host then sees that copy."""
    host, device, buffer = _host_side(storage), storage.device, storage.buffer
    half = host.size // 2
    for value in (1, 2):  # a driver that copies does so at the first use, and not again
        host[:half], host[half:] = value, 0
        after_writing()
        device.copy_by_kernel(device.queue, (buffer, 0), (buffer, half), half)
        finish(device.queue)
        before_reading()
        if (host != value).any():
            return False
    return True


def is_coherent(storage: ClStorage) -> bool:
    """Whether a kernel and the host see each other's writes, with no map between them."""
    return _round_trips(storage, lambda: None, lambda: None)


def works_with_brief_maps(storage: ClStorage) -> bool:
    """Whether they do once a map has come and gone between them, with no access while it lasts."""
    queue, buffer = storage.device.queue, storage.buffer
    return _round_trips(
        storage,
        lambda: announce_host_writes(queue, buffer, 0, buffer.size),
        lambda: fetch_device_writes(queue, buffer),
    )


def maps_the_memory_itself(storage: ClStorage) -> bool:
    """Whether a mapping is the very memory that kernels use. The storage must be LARGE.

    Timing cannot tell, since the upkeep of caches grows with size, as a copy does. But a driver
    that copies never writes back a mapping that was for reading. So the host writes to one, which
    OpenCL leaves undefined, and a kernel looks for any trace of that.
    """
    device, buffer = storage.device, storage.buffer
    samples = np.empty(buffer.size // PAGE_SIZE, np.uint8)
    gathered = device.new_buffer(samples.size)

    def seen_after(flags: int, write: Callable[[NDArray[np.uint8]], object]) -> NDArray[np.uint8]:
        mapping = DriverMap(device.queue, buffer, buffer.size, 0, flags)
        try:
            write(bytes_over(HostBytes(mapping.address, buffer.size)))
        finally:
            mapping.unmap()
        device.copy_by_kernel(device.queue, (buffer, 0), (gathered, 0), samples.size, PAGE_SIZE)
        with device_allocation(samples.size):
            cl.enqueue_copy(device.queue, samples, gathered)
        return samples

    if not seen_after(cl.map_flags.WRITE, lambda mapped: mapped.fill(1)).all():
        return False
    try:
        # By a system call, which fails where a store to read-only pages would crash.
        with open("/dev/zero", "rb", buffering=0) as zeros:
            return not seen_after(cl.map_flags.READ, lambda m: zeros.readinto(m.data)).all()
    except OSError:
        return False


def shows_device_writes(storage: ClStorage) -> bool:
    """Whether the host sees the device change this very storage. The change is undone."""
    first, queue = _host_side(storage)[:1], storage.device.queue
    before, seen = first.copy(), []
    with device_allocation(storage.size):
        for value in (~before, before):
            cl.enqueue_fill_buffer(queue, storage.buffer, value, storage.origin, 1)
            queue.finish()
            seen.append(first[0] == value[0])
    return all(seen)
