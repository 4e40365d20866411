"""What GpuAcc does for one loaded network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError, TraceError
from armalloc.memory._storage import MappableView
from armalloc.memory._weak_values import WeakValues
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from armalloc.opencl._driver.device import Device, in_order_queue_like
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._driver.quirks import runs_commands_at_once, tracks_overlaps
from armalloc.opencl._driver.status import device_allocation
from armalloc.opencl._memory.imports import import_storage, place_of
from armalloc.opencl._memory.shared_host import new_result_array, new_shared_array
from armalloc.opencl._memory.storages import ClView
from armalloc.opencl._memory.transfers import read_buffer, write_buffer
from armalloc.runtime._arguments import Argument
from armalloc.runtime._backends.base import Backend, Bytes, Import, Queue, array_in, bytes_of
from armalloc.runtime._backends.cl_arrays import ArrayMaker, ClRunQueue, DeviceMemory
from armalloc.runtime._backends.cl_boxes import Boxes
from armalloc.runtime._backends.cl_kernels import KernelLaunch
from armalloc.runtime._backends.cl_memory import ClImport, ViewMemory
from armalloc.runtime._backends.host import memory_of, on_host
from armalloc.runtime._backends.host_copy import copy_array
from armalloc.runtime._calls import View
from armalloc.runtime._cl_adapter import ClArrayAdapter, hold_back
from armalloc.runtime._managers import ClMemoryManager, MemoryAffinity
from armalloc.runtime._mutex import Mutex

_MOST_SUB_BUFFERS = 256  # of one buffer, on a driver whose sub-buffers must all die together

# By context. pyopencl gives all its users the same kernel objects, which are not thread-safe.
_layer_locks: "WeakValues[int, Mutex]" = WeakValues()


class _ArrayImport(Import):
    """Keeps a pyopencl Array alive. Runs use one directly, as it needs no set-up."""

    def __init__(self, adapter: ClArrayAdapter) -> None:
        self._kept = adapter


class _Sentinel:
    """Lives as long as a Buffer, which cannot be weakly referenced itself."""


class ClBackend(Backend):
    on_device = True
    # A context and its ops make these through the backend, so that they never import pyopencl.
    array_maker = ArrayMaker
    run_queue = ClRunQueue
    bind_kernel = KernelLaunch

    def __init__(
        self,
        allocator: ClAllocator,
        affinity: MemoryAffinity | None,
        num_pools: int,
        time_limit: float | None,
    ) -> None:
        self._custom = allocator if isinstance(allocator, ClCustomAllocatorWrapper) else None
        self.protected = self._custom is not None and self._custom._protected
        if self._custom is not None and not self._custom._divisible:
            if affinity is MemoryAffinity.OFFSET:
                raise MemoryImportError(
                    "no part of an Arm import may be read while another is written, "
                    "so tensors cannot share one; use MemoryAffinity.BUFFER"
                )
            affinity = MemoryAffinity.BUFFER
        affinity = MemoryAffinity.OFFSET if affinity is None else affinity
        super().__init__(ClMemoryManager(allocator, affinity, num_pools, time_limit))
        self.sub_buffer_alignment = allocator.alignment
        self._queue = queue = allocator.queue
        self._context = queue.context.int_ptr
        self.layer_lock = _layer_locks.setdefault(self._context, Mutex("the layer lock"))
        self._device = Device.of(queue)
        self.boxes = Boxes(self._device)
        self.allows_tile_sub_buffers = not tracks_overlaps(queue.context)
        self.allows_threads = not runs_commands_at_once(queue.device)
        self.device_bytes = queue.device.global_mem_size
        more = self.memory_manager.num_pools - 1
        self.queues = [queue, *(in_order_queue_like(queue) for _ in range(more))]

    def require_kernel(self, name: str, kernel: cl.Kernel) -> None:
        if kernel.context.int_ptr != self._context:
            raise TraceError(
                f"kernel {name!r} belongs to another OpenCL context than the runtime; "
                "pass a queue of its context, as Runtime(queue=queue)"
            )

    def empty(self, info: TensorInfo) -> NDArray[Any]:
        return new_shared_array(self._device, info)

    def new_output(self, info: TensorInfo) -> NDArray[Any]:
        return new_result_array(self._device, info)

    def memory_in(self, view: MappableView) -> ViewMemory:
        assert isinstance(view, ClView)
        return ViewMemory(view)

    def fill(self, memory: ViewMemory, data: NDArray[Any]) -> None:
        queue = self._queue
        memory.prepare(queue)
        if self.protected and data.nbytes:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            plain = cl.Buffer(queue.context, flags, hostbuf=bytes_of(data))
            self._device.copy_by_kernel(queue, (plain, 0), (memory.buffer, 0), data.nbytes)
        elif memory.zero_copy and data.nbytes:
            with memory.mapped(queue, write=True) as host:
                copy_array(bytes_of(host), bytes_of(data))
        else:  # it happens seldom, and so is not worth a staging buffer
            self.write(queue, memory, 0, bytes_of(data))
        finish(queue)

    def contents(self, memory: ViewMemory, info: TensorInfo) -> NDArray[Any]:
        if self.protected:
            raise StateError("protected mode refuses host access; make it an output instead")
        memory.prepare(self._queue)
        if not memory.zero_copy:
            return array_in(self.read(self._queue, memory, 0, info.nbytes), info)
        with memory.mapped(self._queue, write=False) as host:
            return host.copy()

    def new_import(self, argument: Argument) -> Import:
        if isinstance(argument.adapter, ClArrayAdapter):
            if obstacle := argument.adapter.obstacle(self._context):
                raise MemoryImportError(obstacle)
            return _ArrayImport(argument.adapter)
        (memory, writable), info = memory_of(argument), argument.port.info
        storage = import_storage(self._queue, memory, info.nbytes, 1, writable)
        if argument.port.resizable and storage.factory.chain_length >= _MOST_SUB_BUFFERS:
            raise MemoryImportError(
                "this driver keeps a sub-buffer for each of its shapes, and more would slow its "
                "kernels down; import it ahead at its largest shape"
            )
        return ClImport(storage, info)

    def await_parameter(self, queue: Queue, array: Array) -> None:
        if array.context in (None, queue.context):  # a run's kernels can read no other
            hold_back(queue, array)

    def copy_in(self, argument: Argument, memory: ViewMemory, queue: Queue) -> None:
        info = argument.port.info
        if place := self._place_on_device(argument, queue):
            self._device.copy(queue, place, (memory.buffer, 0), info.nbytes)
        elif memory.zero_copy:
            with on_host(argument) as source, memory.mapped(queue, write=True) as host:
                copy_array(array_in(host, info), source)
        else:
            with on_host(argument) as source:
                copy_array(array_in(memory.staged, info), source)
            finish(queue)  # the write would wait for it too, but deaf to Ctrl-C
            self.write(queue, memory, 0, memory.staged[: info.nbytes])

    def copy_out(self, memory: ViewMemory, argument: Argument, queue: Queue) -> None:
        info = argument.port.info
        if place := self._place_on_device(argument, queue):
            self._device.copy(queue, (memory.buffer, 0), place, info.nbytes)
            finish(queue)
        elif memory.zero_copy:
            with on_host(argument) as target, memory.mapped(queue, write=False) as host:
                copy_array(target, array_in(host, info))
        else:
            self.download(queue, memory, 0, memory.staged[: info.nbytes])
            with on_host(argument) as target:
                copy_array(target, array_in(memory.staged, info))

    def _place_on_device(self, argument: Argument, queue: Queue) -> tuple[Any, int] | None:
        """The buffer and offset of an argument that the device can copy without the host."""
        adapter, array = argument.adapter, argument.array
        if isinstance(adapter, ClArrayAdapter) and adapter.is_dense_in(self._context):
            hold_back(queue, adapter.array)
            return adapter.array.base_data, adapter.array.offset
        return None if array is None else place_of(array, self._device)

    def copy(
        self,
        queue: Queue,
        source: DeviceMemory,
        source_view: View,
        target: DeviceMemory,
        target_view: View,
    ) -> None:
        ends = (source.buffer, source_view.offset), (target.buffer, target_view.offset)
        self._device.copy(queue, *ends, source_view.info.nbytes)

    def copy_result(self, queue: Queue, source: Any, target: Any) -> None:
        if source.queue is not None and source.queue != queue:
            finish(source.queue)
        ends = (source.base_data, source.offset), (target.base_data, 0)
        self._device.copy(queue, *ends, target.nbytes)

    def download(self, queue: Queue, memory: DeviceMemory, offset: int, target: Bytes) -> None:
        if target.size:
            with device_allocation(target.size):
                read_buffer(queue, memory.buffer, offset, target)

    def read(self, queue: Queue, memory: DeviceMemory, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self.download(queue, memory, offset, data)
        return data

    def write(self, queue: Queue, memory: DeviceMemory, offset: int, data: Bytes) -> None:
        if data.size:
            with device_allocation(data.size):
                write_buffer(queue, memory.buffer, offset, data)

    def staging(self, memory: ViewMemory, info: TensorInfo) -> Bytes:
        """Host memory that a tile's transfers go through."""
        return np.empty(info.nbytes, np.uint8) if memory.zero_copy else memory.staged

    # A tile's transfers end in `finish`, since NVIDIA's blocking ones slow down the other pools.

    def upload(self, queue: Queue, memory: ViewMemory, array: NDArray[Any], callers: int) -> None:
        if not (memory.zero_copy and array.flags.c_contiguous):
            info = TensorInfo(array.shape, array.dtype)
            source, array = array, array_in(self.staging(memory, info), info)
            copy_array(array, source, callers)
        self._transfer(write_buffer, queue, memory, [(0, bytes_of(array))])

    def download_all(self, queue: Queue, memory: Any, parts: list[tuple[int, Bytes]]) -> None:
        """Each part is an offset and its target."""
        self._transfer(read_buffer, queue, memory, parts)

    def _transfer(
        self, start: Callable[..., Any], queue: Queue, memory: Any, parts: list[tuple[int, Bytes]]
    ) -> None:
        events = []  # kept, since one that is dropped waits, with the GIL
        try:
            for offset, host in parts:
                if host.size:
                    with device_allocation(host.size):
                        events.append(start(queue, memory.buffer, offset, host, wait=False))
            finish(queue)
        finally:
            events.clear()  # even after Ctrl-C, no transfer outlives this call

    def with_sentinel(self, array: Any) -> tuple[Any, object]:
        sentinel, buffer = _Sentinel(), None
        if array.size:
            buffer = wrap_buffer(array.base_data.int_ptr)
            vars(buffer).update(getattr(array.base_data, "__dict__", {}))
            vars(buffer).update(_armalloc_sentinel=(sentinel, array.base_data))
        return Array(array.queue, array.shape, array.dtype, data=buffer), sentinel

    def drain(self) -> None:
        for key, (queue, _) in self.abandoned.copy().items():
            finish(queue)
            self.abandoned.pop(key, None)

    def await_releases(self) -> None:
        if self._custom is not None:
            for queue in self.queues:
                finish(queue)
            self._custom._await_releases()
