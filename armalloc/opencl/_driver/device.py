"""What a device offers: by its own word, and by probes of what it really does."""

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyopencl as cl

from armalloc._checks import checked_instance
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, OutOfMemoryError, StateError
from armalloc.memory._host_bytes import CACHE_LINE, PAGE_SIZE, HostBytes, new_host_bytes, owner_of
from armalloc.memory._storage import array_over
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.deferred_release import Keeper
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.status import device_allocation, driver_resources

DRIVER_ADVICE = "on Debian, `apt install pocl-opencl-icd` gives a driver"
READ_WRITE = int(cl.mem_flags.READ_WRITE)

_COPY_SOURCE = """
__kernel void copy_bytes(__global const uchar *from, ulong from_offset,
                         __global uchar *to, ulong to_offset) {
    to[to_offset + get_global_id(0)] = from[from_offset + get_global_id(0)];
}
"""
# Small enough to stay in the host's cache, so that a device that cannot see that cache fails.
_PROBE_BYTES = 16 << 10
_ARM_VERSION_WITH_TRANSFERS = 1 << 22 | 1 << 12  # 1.1.0, as cl_version packs it

T = TypeVar("T")
Place = tuple[Any, int]  # a buffer, and an offset in it


class HostLocated(NamedTuple):
    """A buffer that the driver keeps in host memory, and its address there."""

    buffer: cl.Buffer
    address: int


def build_quietly(context: cl.Context, source: str) -> cl.Program:
    """NVIDIA's compiler remarks on every kernel, which pyopencl turns into a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        program = cl.Program(context, source)
        program.build()
    return program


def _keeping(queue: cl.CommandQueue, context: cl.Context) -> cl.CommandQueue:
    """Intel's CPU driver ends a context with its last handle, though a queue in it lives."""
    cast(Any, queue)._armalloc_context = context
    return queue


def new_queue(
    context: cl.Context, device: cl.Device | None = None, properties: Any = 0
) -> cl.CommandQueue:
    """A queue that keeps its context alive. Every queue that armalloc makes is made here."""
    return _keeping(cl.CommandQueue(context, device, properties), context)


def own_handle(queue: cl.CommandQueue) -> cl.CommandQueue:
    """The same queue, through an object that keeps its context alive, and that the end of the
    user's `with` block leaves usable.
    """
    checked_instance(queue, cl.CommandQueue, "queue")
    try:
        context = queue.context
    except cl.LogicError:
        raise StateError(
            "the queue's context is gone: this driver ends it with its last reference, "
            "so keep the Context in a variable"
        ) from None
    return _keeping(cl.CommandQueue.from_int_ptr(queue.int_ptr), context)


def is_out_of_order(queue: cl.CommandQueue) -> bool:
    return bool(queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)


def in_order_queue_like(queue: cl.CommandQueue) -> cl.CommandQueue:
    profiling = queue.properties & cl.command_queue_properties.PROFILING_ENABLE
    return new_queue(queue.context, queue.device, profiling)


def in_order_handle(queue: cl.CommandQueue) -> cl.CommandQueue:
    """`queue`, or if it is out of order, a new queue on its device."""
    queue = own_handle(queue)
    return in_order_queue_like(queue) if is_out_of_order(queue) else queue


def default_queue() -> cl.CommandQueue:
    """A queue on the device that PYOPENCL_CTX picks, or else on the first."""
    try:
        return new_queue(cl.create_some_context(interactive=False))
    except (cl.Error, RuntimeError) as error:
        cause = str(error).partition(". ")[0]
        raise StateError(f"no OpenCL device works ({cause}); {DRIVER_ADVICE}") from error


def wait_on(waiting: cl.CommandQueue, earlier: cl.CommandQueue) -> None:
    """Hold later work on `waiting` back until the work now on `earlier` is done."""
    with driver_resources("resources to order two queues"):
        marker = cl.enqueue_marker(earlier)
        earlier.flush()  # else the other queue may wait for work that was never submitted
        cl.enqueue_barrier(waiting, wait_for=[marker])


_devices: "weakref.WeakValueDictionary[tuple[int, int], Device]" = weakref.WeakValueDictionary()


class Device:
    """One device in one context. `Device.of` shares it for as long as anything uses it."""

    @staticmethod
    def of(queue: cl.CommandQueue) -> "Device":
        key = (queue.context.int_ptr, queue.device.int_ptr)
        return _devices.get(key) or _devices.setdefault(key, Device(queue.context, queue.device))

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.context = context
        self._device = device
        # An import is made for all devices of the context.
        self.extensions = frozenset.intersection(
            *(frozenset(d.extensions.split()) for d in context.devices)
        )
        # A sub-buffer must suit every device that might be given it. The figure is in bits.
        self.alignment = max(CACHE_LINE, *(d.mem_base_addr_align // 8 for d in context.devices))
        largest = min(d.max_mem_alloc_size for d in context.devices)
        self.max_buffer_size = largest - largest % CACHE_LINE  # sizes get rounded up to lines
        self._kernel_lock = threading.Lock()

    @cached_property
    def queue(self) -> cl.CommandQueue:
        """For set-up work, which must not wait behind the user's kernels."""
        return new_queue(self.context, self._device)

    @property
    def claims_host_memory(self) -> bool:
        return bool(self._device.host_unified_memory)

    @cached_property
    def transfers_arm_imports(self) -> bool:
        """Whether map, read, write, copy and fill work on an Arm import."""
        try:
            versions = {item.name: item.version for item in self._device.extensions_with_version}
        except cl.Error:  # a driver from before extensions had versions
            return False
        return versions.get(extensions.ARM_IMPORT, 0) >= _ARM_VERSION_WITH_TRANSFERS

    @cached_property
    def _copy_kernel(self) -> cl.Kernel:
        return cl.Kernel(build_quietly(self.context, _COPY_SOURCE), "copy_bytes")

    def copy(self, queue: cl.CommandQueue, source: Place, target: Place, size: int) -> None:
        if not size:
            return
        if extensions.ARM_IMPORT in self.extensions and not self.transfers_arm_imports:
            self.copy_by_kernel(queue, source, target, size)
            return
        (source_buffer, start), (target_buffer, to) = source, target
        with device_allocation(size):
            cl.enqueue_copy(
                queue,
                target_buffer,
                source_buffer,
                byte_count=size,
                src_offset=start,
                dst_offset=to,
            )

    def copy_by_kernel(
        self, queue: cl.CommandQueue, source: Place, target: Place, size: int
    ) -> None:
        with self._kernel_lock, device_allocation(size):
            arguments = (source[0], np.uint64(source[1]), target[0], np.uint64(target[1]))
            self._copy_kernel(queue, (size,), None, *arguments)

    def new_buffer(self, size: int) -> cl.Buffer:
        """Device memory, touched, so that a lazy driver reports exhaustion here."""
        with device_allocation(size):
            buffer = cl.Buffer(self.context, READ_WRITE, size)
            cl.enqueue_fill_buffer(self.queue, buffer, np.zeros(1, np.uint8), 0, 1)
            self.queue.finish()
        return buffer

    def commit(self, buffer: cl.Buffer) -> None:
        """Make a lazy driver take the memory for its copy of a host pointer's bytes now."""
        with device_allocation(buffer.size):
            cl.enqueue_migrate_mem_objects(self.queue, [buffer])
            self.queue.finish()

    def new_staging_bytes(self, size: int) -> HostBytes:
        """Host memory that the driver transfers at full speed: a buffer that stays mapped."""
        with device_allocation(size):
            buffer = cl.Buffer(self.context, READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        mapping = DriverMap(self.queue, buffer, size)
        return HostBytes(mapping.address, size, mapping)

    def new_host_located_bytes(self, size: int) -> HostBytes:
        """NVIDIA's shared memory. The block's owner is a HostLocated."""
        if size > self.max_buffer_size:
            raise OutOfMemoryError(
                f"{size:,} bytes exceed the device's largest buffer, {self.max_buffer_size:,} bytes"
            )
        buffer = extensions.nv_host_buffer(self.context, size)
        mapping = DriverMap(self.queue, buffer, size)
        address = mapping.address  # which stays valid
        mapping.unmap()
        self.queue.finish()
        return HostBytes(address, size, HostLocated(buffer, address))

    def new_host_pointer_buffer(self, host_bytes: HostBytes, flags: int = READ_WRITE) -> cl.Buffer:
        with device_allocation(host_bytes.size):
            return cl.Buffer(
                self.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=cast(Any, host_bytes)
            )

    @property
    def host_pointer_alignment(self) -> int | None:
        """The alignment from which USE_HOST_PTR shares memory; None where it always copies."""
        return self._found(self._probe_host_pointers)

    @property
    def imports_host_memory(self) -> bool:
        return extensions.ARM_HOST in self.extensions or self.host_pointer_alignment is not None

    @property
    def locates_on_host(self) -> bool:
        """Whether `new_host_located_bytes` gives memory that kernels and the host share."""
        return extensions.NV_CREATE_BUFFER in self.extensions and self._found(self._probe_located)

    def _found(self, probe: Callable[[], T]) -> T:
        return found(self._device, probe.__name__, probe)

    def _probe_host_pointers(self) -> int | None:
        for alignment in sorted({self.alignment, max(self.alignment, PAGE_SIZE)}):
            # Aligned to this much and no more.
            spare = new_host_bytes(_PROBE_BYTES + alignment, 2 * alignment)
            host_bytes = HostBytes(spare.address + alignment, _PROBE_BYTES, spare)
            buffer = self.new_host_pointer_buffer(host_bytes)
            Keeper(buffer, host_bytes)
            if self._is_coherent(buffer, host_bytes):
                return alignment
        return None

    def _probe_located(self) -> bool:
        try:
            host_bytes = self.new_host_located_bytes(_PROBE_BYTES)
        except MemoryImportError:
            return False
        return self._is_coherent(cast(HostLocated, owner_of(host_bytes)).buffer, host_bytes)

    def _is_coherent(self, buffer: cl.Buffer, host_bytes: HostBytes) -> bool:
        """Whether a kernel and the host see each other's writes, with no map between them."""
        half = _PROBE_BYTES // 2
        host = array_over(host_bytes, TensorInfo(_PROBE_BYTES, np.uint8))
        for value in (1, 2):  # a driver that copies does so at the first use, and not again
            host[:half], host[half:] = value, 0
            self.copy_by_kernel(self.queue, (buffer, 0), (buffer, half), half)
            finish(self.queue)
            if (host != value).any():
                return False
        return True
