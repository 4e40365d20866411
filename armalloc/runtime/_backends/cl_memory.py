"""The memory of a network's homes, on an OpenCL device."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from armalloc._tensor_info import TensorInfo
from armalloc.memory._storage import array_over
from armalloc.opencl._driver.device import Device
from armalloc.opencl._driver.fence import finish
from armalloc.opencl._driver.status import device_allocation
from armalloc.opencl._memory.imports import import_buffer
from armalloc.opencl._memory.storages import ClView
from armalloc.opencl._memory.transfers import read_buffer, write_buffer
from armalloc.runtime._backends.copy import copy_array
from armalloc.runtime._execution.engine import Bytes, DeviceMemory, array_in, bytes_of

_BLANK_FIELDS = vars(Array(None, 0, np.uint8))


def array_over_buffer(queue: cl.CommandQueue, info: TensorInfo, buffer: Any, offset: int) -> Array:
    """As pyopencl's constructor, whose checks would be most of what a new shape costs."""
    strides, step = [], info.dtype.itemsize
    for length in reversed(info.shape):
        strides.append(step)
        step *= length or 1
    array = Array.__new__(Array)
    array.__dict__ = _BLANK_FIELDS.copy()
    array.queue, array.context, array.events = queue, queue.context, []
    array.shape, array.dtype, array.strides = info.shape, info.dtype, tuple(strides[::-1])
    array.nbytes, array.size = info.nbytes, info.nbytes // info.dtype.itemsize
    array.base_data, array.offset = buffer, offset
    return array


def new_pinned_bytes(device: Device, nbytes: int) -> Bytes:
    return array_over(device.new_pinned_bytes(nbytes or 1), TensorInfo(nbytes, np.uint8))


class ClMemory(DeviceMemory):
    """One buffer serves every shape, so only a view that starts inside it needs a sub-buffer."""

    def __init__(self, buffer: Any, nbytes: int, zero_copy: bool) -> None:
        self.buffer, self.nbytes, self.zero_copy = buffer, nbytes, zero_copy
        self.arrays = {}

    @abstractmethod
    def _view_on(self, queue: cl.CommandQueue) -> ClView: ...

    def new_array(
        self, queue: cl.CommandQueue, info: TensorInfo, offset: int, cut: int | None
    ) -> Array:
        buffer = self.buffer
        if not info.nbytes:
            buffer, offset = None, 0
        elif offset and cut is not None:
            whole, size = self._view_on(queue), min(cut, self.nbytes - offset)
            buffer = whole.storage.view(whole.offset + offset, TensorInfo(size, np.uint8)).buffer
            offset = 0
        return array_over_buffer(queue, info, buffer, offset)

    def download(self, queue: cl.CommandQueue, offset: int, target: Bytes) -> None:
        if target.size:
            with device_allocation(target.size):
                read_buffer(queue, self.buffer, offset, target)

    def upload(self, queue: cl.CommandQueue, offset: int, source: Bytes) -> None:
        if source.size:
            with device_allocation(source.size):
                write_buffer(queue, self.buffer, offset, source)


class ArrayMemory(ClMemory):
    """A caller's pyopencl Array, for one run. The host cannot know how to map it."""

    def __init__(self, array: Array) -> None:
        # All of its buffer, so that Arrays of any length over that share the cuts of their views.
        buffer: Any = array.base_data
        super().__init__(buffer, buffer.size if array.size else 0, zero_copy=False)

    def _view_on(self, queue: cl.CommandQueue) -> ClView:
        storage = import_buffer(queue, self.buffer, self.nbytes, 1, writable=False)
        return storage.view(0, TensorInfo(0, np.uint8))

    def map(self, queue: cl.CommandQueue) -> NDArray[Any]:
        raise NotImplementedError("it is not zero-copy")

    def unmap(self, queue: cl.CommandQueue) -> None:
        """It is never mapped."""


class ViewMemory(ClMemory):
    """A view of a storage, which nothing else maps while a run has it."""

    def __init__(self, view: ClView) -> None:
        super().__init__(view.buffer, view.info.nbytes, view.storage.zero_copy)
        self._view = view
        self._known_queues: set[int] = set()  # the engine keeps them alive

    def _view_on(self, queue: cl.CommandQueue) -> ClView:
        return self._view

    def new_array(
        self, queue: cl.CommandQueue, info: TensorInfo, offset: int, cut: int | None
    ) -> Array:
        if id(queue) not in self._known_queues:
            self._view.storage.tracker.add(queue)
            self._known_queues.add(id(queue))
        return super().new_array(queue, info, offset, cut)

    def map(self, queue: cl.CommandQueue) -> NDArray[Any]:
        array: NDArray[Any] = self._view.map(queue)
        return array

    def unmap(self, queue: cl.CommandQueue) -> None:
        while self._view.maps:
            self._view.unmap(queue)
        self._view.bind(queue)  # which repeats an unmap that the driver failed

    @cached_property
    def _pinned(self) -> Bytes:
        return new_pinned_bytes(self._view.storage.device, self.nbytes)

    # A map of memory that is not shared would move all of it, however small this run's shape.

    def store(self, queue: cl.CommandQueue, source: NDArray[Any], info: TensorInfo) -> None:
        """Copy an array of any layout to its start."""
        if self.zero_copy:
            with self._view.mapped(queue, read=False) as host:
                copy_array(array_in(host, info), source)
        else:
            copy_array(array_in(self._pinned, info), source)
            finish(queue)  # the upload would wait for it too, but deaf to Ctrl-C
            self.upload(queue, 0, self._pinned[: info.nbytes])

    def load(self, queue: cl.CommandQueue, target: NDArray[Any], info: TensorInfo) -> None:
        if self.zero_copy:
            with self._view.mapped(queue, write=False) as host:
                copy_array(target, array_in(host, info))
        else:
            self.download(queue, 0, self._pinned[: info.nbytes])
            copy_array(target, array_in(self._pinned, info))

    # These two are for what happens seldom, and so is not worth pinned memory.

    def fill(self, queue: cl.CommandQueue, data: NDArray[Any]) -> None:
        if self.zero_copy:
            self.store(queue, data, TensorInfo(data.shape, data.dtype))
        else:
            self.upload(queue, 0, bytes_of(data))

    def contents(self, queue: cl.CommandQueue, info: TensorInfo) -> NDArray[Any]:
        copy = np.empty(info.shape, info.dtype)
        if self.zero_copy:
            self.load(queue, copy, info)
        else:
            self.download(queue, 0, bytes_of(copy))
        return copy
