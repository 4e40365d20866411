"""What CpuAcc does for one loaded network."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError
from armalloc.memory import HostAllocator
from armalloc.memory._foreign import import_on_host
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._storage import MappableView, address_of, array_over
from armalloc.runtime._adapters import DmaBufAdapter
from armalloc.runtime._arguments import Argument
from armalloc.runtime._backends.base import Backend, Bytes, Import, Queue, array_in, bytes_of
from armalloc.runtime._backends.host_copy import copy_array
from armalloc.runtime._calls import View


class HostImport(Import):
    needs_handover = True  # a dma-buf's exporter must hear of each access

    def __init__(self, view: MappableView) -> None:
        self._view, self.memory, self.nbytes = view, view.array, view.info.nbytes

    def begin(self, queue: Queue) -> None:
        self._view._open(None, True)

    def end(self, queue: Queue, idle: bool, written: bool) -> None:
        self._view._close(None, written)


def memory_of(argument: Argument) -> tuple[Any, bool]:
    """The array or dma-buf behind an argument, and whether it is writable."""
    if isinstance(argument.adapter, DmaBufAdapter):
        argument.adapter.dma_buf._require_dense(argument.port.info)
        return argument.adapter.dma_buf, argument.adapter.dma_buf._writable
    if argument.array is None:
        raise MemoryImportError("it is OpenCL memory, and the layers that use it run on the host")
    return argument.array, argument.array.flags.writeable


def on_host(argument: Argument) -> contextlib.AbstractContextManager[Any]:
    if argument.adapter is None:
        return contextlib.nullcontext(argument.array)
    return argument.adapter.on_host(argument.port.is_output)


class HostBackend(Backend):
    def new_constant(self, data: NDArray[Any]) -> NDArray[Any]:
        """All loads share the network's own copy, unless memory must be the user's."""
        is_ours = type(self.memory_manager.allocator) is HostAllocator
        return data if is_ours else super().new_constant(data)

    def memory_in(self, view: MappableView) -> NDArray[Any]:
        array: NDArray[Any] = view.array
        return array

    def fill(self, memory: NDArray[Any], data: NDArray[Any]) -> None:
        bytes_of(memory)[:] = bytes_of(data)

    def contents(self, memory: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
        return array_in(memory, info).copy()

    def new_import(self, argument: Argument) -> Import:
        (memory, writable), info = memory_of(argument), argument.port.info
        storage = import_on_host(memory, info.nbytes, info.dtype.alignment, writable)
        return HostImport(storage.view(0, info))

    def copy_in(self, argument: Argument, memory: NDArray[Any], queue: Queue) -> None:
        with on_host(argument) as source:
            copy_array(array_in(memory, argument.port.info), source)

    def copy_out(self, memory: NDArray[Any], argument: Argument, queue: Queue) -> None:
        with on_host(argument) as target:
            copy_array(target, array_in(memory, argument.port.info))

    def copy(
        self, queue: Queue, source: Any, source_view: View, target: Any, target_view: View
    ) -> None:
        np.copyto(target_view.array(target, None), source_view.array(source, None))

    def copy_result(self, queue: Queue, source: Any, target: Any) -> None:
        np.copyto(target, source)

    def read(self, queue: Queue, memory: NDArray[Any], offset: int, size: int) -> Bytes:
        return bytes_of(memory)[offset : offset + size]

    def write(self, queue: Queue, memory: NDArray[Any], offset: int, data: Bytes) -> None:
        self.read(queue, memory, offset, data.size)[:] = data

    def with_sentinel(self, array: NDArray[Any]) -> tuple[Any, object]:
        base = HostBytes(address_of(array), array.nbytes, array)
        twin = array_over(base, TensorInfo(array.shape, array.dtype))
        twin.flags.writeable = array.flags.writeable
        return twin, base
