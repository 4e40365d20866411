"""What GpuAcc does for one loaded network."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError
from armalloc.memory._storage import MappableView
from armalloc.opencl import ClAllocator, ClCustomAllocatorWrapper
from armalloc.opencl._driver.device import Device, in_order_queue_like
from armalloc.opencl._driver.extensions import wrap_buffer
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._memory.imports import import_storage, place_of
from armalloc.opencl._memory.shared_host import new_result_array, new_shared_array
from armalloc.opencl._memory.storages import ClStorage, ClView
from armalloc.opencl._memory.transfers import read_buffer, write_buffer
from armalloc.runtime._backends.cl_memory import ArrayMemory, ViewMemory, new_pinned_bytes
from armalloc.runtime._backends.host import memory_of, on_host
from armalloc.runtime._execution.arguments import Argument
from armalloc.runtime._execution.cl_carrier import ClArrayCarrier
from armalloc.runtime._execution.engine import Bytes, Engine, Import, bytes_of
from armalloc.runtime._managers import ClMemoryManager, MemoryAffinity

_MOST_CUTS = 256  # of one buffer, on a driver whose sub-buffers must all die together


class SharedImport(Import):
    """Memory in which kernels and the host always see each other's writes."""

    def __init__(self, storage: ClStorage, info: TensorInfo) -> None:
        self._storage = storage
        self._view = storage.view(0, info)
        self._memory, self.nbytes = ViewMemory(self._view), info.nbytes
        self.steady_memory = None if storage.needs_handover else self._memory

    def departure(self) -> Callable[[], None]:
        return self._storage.departure()


class HandedImport(SharedImport):
    """Memory that is handed to OpenCL from the first run's start to the last run's end."""

    def __init__(self, storage: ClStorage, info: TensorInfo) -> None:
        super().__init__(storage, info)
        self._lock = threading.RLock()  # guards the three fields below
        self._outlives_runs = False
        self._runs: set[int] = set()  # by queue
        self._with_owner = storage.excludes_owner

    def begin(self, queue: cl.CommandQueue) -> ViewMemory:
        with self._lock:
            if self._with_owner:
                self._storage.take_from_owner(self._view, queue)
                self._with_owner = False
            self._runs.add(id(queue))
        return self._memory

    def end(self, queue: cl.CommandQueue, idle: bool, written: bool) -> None:
        with self._lock:
            self._runs.discard(id(queue))
            if idle and (written or self._outlives_runs or self._storage.excludes_owner):
                self._give_to_owner(queue)
            elif self._storage.excludes_owner and not self._runs:
                self._with_owner = True
                self._storage.abandon()

    def lend_to_owner(self) -> None:
        with self._lock:
            self._outlives_runs = True
            self._give_to_owner(self._storage.device.queue)

    def _give_to_owner(self, queue: cl.CommandQueue) -> None:
        if not self._runs:
            self._with_owner = True  # first, so that the next run repairs a hand-over that fails
            self._storage.give_to_owner(self._view, queue)


class DeviceArrayImport(Import):
    """Keeps a pyopencl Array alive. Runs use one directly, as it needs no set-up."""

    def __init__(self, carrier: ClArrayCarrier) -> None:
        self._kept = carrier


def _copy_array(device: Device, queue: cl.CommandQueue, source: Any, target: Any) -> None:
    device.copy(queue, (source.base_data, source.offset), (target.base_data, 0), source.nbytes)


class _Trace:
    """What a Buffer keeps alive, since it has no weak references of its own."""


class ClEngine(Engine):
    context: int = 0

    def __init__(
        self,
        allocator: ClAllocator,
        layer_lock: "threading.RLock",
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
        self.layer_lock = layer_lock
        self.finish, self.cut_alignment = finish, allocator.alignment
        self.context = allocator.queue.context.int_ptr
        self._device = Device.of(allocator.queue)
        self._queues = [allocator.queue]

    def queue(self, workspace: int) -> cl.CommandQueue:
        while len(self._queues) <= workspace:
            self._queues.append(in_order_queue_like(self._queues[0]))
        return self._queues[workspace]

    def empty(self, info: TensorInfo) -> NDArray[Any]:
        return new_shared_array(self._device, info)

    def new_output(self, info: TensorInfo) -> NDArray[Any]:
        return new_result_array(self._device, info)

    def new_mirror(self, nbytes: int) -> Bytes:
        return new_pinned_bytes(self._device, nbytes)

    def memory_in(self, view: MappableView) -> ViewMemory:
        assert isinstance(view, ClView)
        return ViewMemory(view)

    def memory_of_array(self, array: Array) -> ArrayMemory:
        return ArrayMemory(array)

    def fill(self, memory: ViewMemory, data: NDArray[Any]) -> None:
        queue = self._queues[0]
        memory.unmap(queue)
        if not self.protected:
            memory.fill(queue, data)
        elif data.nbytes:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            plain = cl.Buffer(queue.context, flags, hostbuf=bytes_of(data))
            self._device.copy_by_kernel(queue, (plain, 0), (memory.buffer, 0), data.nbytes)
        finish(queue)

    def contents(self, memory: ViewMemory, info: TensorInfo) -> NDArray[Any]:
        if self.protected:
            raise StateError("protected mode refuses host access; make it an output instead")
        memory.unmap(self._queues[0])
        return memory.contents(self._queues[0], info)

    def new_import(self, argument: Argument) -> Import:
        if isinstance(argument.carrier, ClArrayCarrier):
            if obstacle := argument.carrier.obstacle(self.context):
                raise MemoryImportError(obstacle)
            return DeviceArrayImport(argument.carrier)
        (memory, writable), info = memory_of(argument), argument.port.info
        storage = import_storage(self._queues[0], memory, info.nbytes, 1, writable)
        if argument.port.resizable and storage.cutter.chain_length >= _MOST_CUTS:
            raise MemoryImportError(
                "this driver keeps a sub-buffer for each of its shapes, and more would slow its "
                "kernels down; import it ahead at its largest shape"
            )
        return (HandedImport if storage.needs_handover else SharedImport)(storage, info)

    def copy_in(self, argument: Argument, memory: ViewMemory, queue: cl.CommandQueue) -> None:
        if place := self._place_on_device(argument, queue):
            self._device.copy(queue, place, (memory.buffer, 0), argument.port.info.nbytes)
        else:
            with on_host(argument) as source:
                memory.store(queue, source, argument.port.info)

    def copy_out(self, memory: ViewMemory, argument: Argument, queue: cl.CommandQueue) -> None:
        if place := self._place_on_device(argument, queue):
            self._device.copy(queue, (memory.buffer, 0), place, argument.port.info.nbytes)
            finish(queue)
        else:
            with on_host(argument) as target:
                memory.load(queue, target, argument.port.info)

    def _place_on_device(
        self, argument: Argument, queue: cl.CommandQueue
    ) -> tuple[Any, int] | None:
        """The buffer and offset of an argument that the device can copy without the host."""
        carrier, array = argument.carrier, argument.array
        if isinstance(carrier, ClArrayCarrier) and carrier.is_dense_in(self.context):
            carrier.hold_back(queue)
            return carrier.array.base_data, carrier.array.offset
        return None if array is None else place_of(array, self._device)

    def copy_layer(self) -> Callable[..., object]:
        return partial(_copy_array, self._device)

    def read_operand(self, array: Any) -> Bytes:
        data = np.empty(array.nbytes, np.uint8)
        finish(array.queue)
        if data.size:
            read_buffer(array.queue, array.base_data, 0, data)
        return data

    def write_operand(self, array: Any, data: Bytes) -> None:
        if data.size:
            write_buffer(array.queue, array.base_data, 0, data)

    def traceable(self, array: Any) -> tuple[Any, object]:
        trace, buffer = _Trace(), None
        if array.size:
            buffer = wrap_buffer(array.base_data.int_ptr)
            vars(buffer).update(_armalloc_trace=(trace, array.base_data))
        return Array(array.queue, array.shape, array.dtype, data=buffer), trace

    def drain(self) -> None:
        for key, queue in self.abandoned.copy().items():
            finish(queue)
            self.abandoned.pop(key, None)

    def settle(self) -> None:
        if self._custom is not None:
            for queue in self._queues:
                finish(queue)
            self._custom._settle()
