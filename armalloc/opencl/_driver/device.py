"""Queues, and what a device says of itself."""

import operator
import threading
import warnings
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, TypeVar, cast

import numpy as np
import pyopencl as cl

from armalloc._checks import checked_instance
from armalloc.errors import StateError
from armalloc.memory._host_bytes import CACHE_LINE, HostBytes
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.driver_map import DriverMap
from armalloc.opencl._driver.fence import flush
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.quirks import corrupts_sub_buffers
from armalloc.opencl._driver.status import device_allocation, driver_resources
from armalloc.opencl._driver.tracking import Ignored

DRIVER_ADVICE = "on Debian, `apt install pocl-opencl-icd` gives a driver"
READ_WRITE = int(cl.mem_flags.READ_WRITE)

_COPY_SOURCE = """
__kernel void copy_bytes(__global const uchar *from, ulong from_offset, ulong from_step,
                         __global uchar *to, ulong to_offset) {
    to[to_offset + get_global_id(0)] = from[from_offset + from_step * get_global_id(0)];
}
"""
_ARM_VERSION_WITH_TRANSFERS = 1 << 22 | 1 << 12  # 1.1.0, as cl_version packs it

T = TypeVar("T")
Place = tuple[Any, int]  # a buffer, and an offset in it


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
    """A queue that keeps its context alive."""
    return _keeping(cl.CommandQueue(context, device, properties), context)


def new_private_queue(context: cl.Context, device: cl.Device) -> cl.CommandQueue:
    """For armalloc's own work, which it waits for at once. No other queue ever holds it back."""
    queue = new_queue(context, device)
    cast(Any, queue)._armalloc_ignored = Ignored(queue)
    return queue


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
        flush(earlier)  # else the other queue may wait for work that was never submitted
        cl.enqueue_barrier(waiting, wait_for=[marker])


_devices: "WeakValues[tuple[int, int], Device]" = WeakValues()


class Device:
    """One device in one context. `Device.of` shares it for as long as anything uses it."""

    @staticmethod
    def of(queue: cl.CommandQueue) -> "Device":
        key = (queue.context.int_ptr, queue.device.int_ptr)
        return _devices.get(key) or _devices.setdefault(key, Device(queue.context, queue.device))

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        if any(map(corrupts_sub_buffers, context.devices)):
            raise StateError(
                "PoCL's remote devices get sub-buffers wrong before PoCL 7, and all of armalloc's "
                "memory is sub-buffers; upgrade PoCL, or use another device"
            )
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
        self.claims_host_memory = bool(device.host_unified_memory)
        self._company = tuple(d.int_ptr for d in context.devices)
        self._copy_kernel: cl.Kernel | None = None
        self._kernel_lock = threading.Lock()

    @cached_property
    def queue(self) -> cl.CommandQueue:
        """For set-up work, which must not wait behind the user's kernels."""
        # Several threads may be here at once. Each must wait on the queue that it enqueued on.
        made = new_private_queue(self.context, self._device)
        return cast(cl.CommandQueue, vars(self).setdefault("queue", made))

    @property
    def is_host_cpu(self) -> bool:
        return self._device.type & ~cl.device_type.DEFAULT == cl.device_type.CPU

    @cached_property
    def svm_capabilities(self) -> int:
        """What all devices of the context have."""
        try:
            return reduce(operator.and_, (int(d.svm_capabilities) for d in self.context.devices))
        except cl.Error:  # a driver from before OpenCL 2.0
            return 0

    def found(self, question: str, probe: Callable[[], T]) -> T:
        """As `findings.found`. A driver may answer otherwise when a context has more devices."""
        return found(self._device, (question, self._company), probe)

    @cached_property
    def transfers_arm_imports(self) -> bool:
        """Whether map, read, write, copy and fill work on an Arm import."""
        try:
            versions = {item.name: item.version for item in self._device.extensions_with_version}
        except cl.Error:  # a driver from before extensions had versions
            return False
        return versions.get(extensions.ARM_IMPORT, 0) >= _ARM_VERSION_WITH_TRANSFERS

    def build_kernel(self) -> cl.Kernel:
        """The kernel of `copy_by_kernel`, built at the first call."""
        if self._copy_kernel is None:
            self._copy_kernel = cl.Kernel(build_quietly(self.context, _COPY_SOURCE), "copy_bytes")
        return self._copy_kernel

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
        self, queue: cl.CommandQueue, source: Place, target: Place, size: int, step: int = 1
    ) -> None:
        """Copy `size` bytes, which lie `step` apart in the source."""
        with self._kernel_lock, device_allocation(size):
            reading = source[0], np.uint64(source[1]), np.uint64(step)
            self.build_kernel()(queue, (size,), None, *reading, target[0], np.uint64(target[1]))

    def new_buffer(self, size: int) -> cl.Buffer:
        with device_allocation(size):
            buffer = cl.Buffer(self.context, READ_WRITE, size)
        self.commit(buffer)
        return buffer

    def commit(self, buffer: cl.Buffer) -> None:
        """Write to a new buffer, so that a lazy driver takes its memory, or refuses, now.

        A migration would do that too, but can crash NVIDIA's driver unless it is intercepted.
        """
        first = b"\0"
        if buffer.flags & cl.mem_flags.USE_HOST_PTR:  # a custom allocator may have filled it
            first = buffer.get_host_array((1,), np.dtype(np.uint8)).tobytes()
        with device_allocation(buffer.size):
            cl.enqueue_fill_buffer(self.queue, buffer, first, 0, 1)
            self.queue.finish()

    def new_pinned_bytes(self, size: int) -> HostBytes:
        """Host memory that the driver transfers at full speed: a buffer that stays mapped."""
        with device_allocation(size):
            buffer = cl.Buffer(self.context, READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        mapping = DriverMap(self.queue, buffer, size)
        return HostBytes(mapping.address, size, mapping)
