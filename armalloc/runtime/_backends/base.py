"""What a loaded network needs from a backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.memory._allocators import region_from
from armalloc.memory._host_bytes import PAGE_SIZE, new_host_bytes
from armalloc.memory._storage import MappableView, array_over
from armalloc.runtime._arguments import Argument
from armalloc.runtime._calls import View
from armalloc.runtime._managers import BaseMemoryManager
from armalloc.runtime._mutex import Mutex

Bytes = NDArray[np.uint8]
Memory = Any  # of one slot: a contiguous NumPy array on the host, and a DeviceMemory on a device
Queue = Any  # a pyopencl CommandQueue, or None in a network that has no device


class Box(NamedTuple):
    """A part of a dense tensor on a device: a range along each of its leading axes."""

    memory: Memory
    offset: int  # of the whole tensor
    info: TensorInfo  # likewise
    ranges: tuple[slice, ...] = ()

    def at(self, ranges: tuple[slice, ...]) -> "Box":
        return Box(self.memory, self.offset, self.info, ranges)

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = [each.stop - each.start for each in self.ranges]
        return (*lengths, *self.info.shape[len(lengths) :])

    @property
    def strides(self) -> list[int]:
        shape, itemsize = self.info.shape, self.info.dtype.itemsize
        return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]

    @property
    def start(self) -> int:
        """The offset of its first byte."""
        starts = zip(self.ranges, self.strides, strict=False)
        return self.offset + sum(each.start * stride for each, stride in starts)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.info.dtype.itemsize


class Import:
    """A caller's memory, ready for layers. Between runs the caller may use it freely."""

    nbytes = 0
    memory: Memory = None
    needs_handover = False  # whether each run must call `begin` and `end`

    def begin(self, queue: Queue) -> None:
        """Take the memory from its owner, for one run."""

    def end(self, queue: Queue, idle: bool, written: bool) -> None:
        """Give it back. `idle` is false where Ctrl-C left the queue running.

        It may be repeated, and may follow a `begin` that failed.
        """

    def keep(self) -> None:
        """Prepare to outlive runs."""

    def release_waiter(self) -> Callable[[], None]:
        """A function that waits, once this import is dropped, until the driver has released it."""
        return lambda: None


class Backend(ABC):
    """The host or a device, at work for one loaded network."""

    on_device = False
    protected = False
    sub_buffer_alignment = 1  # of the offsets at which layers can be given a view
    allows_tile_sub_buffers = False  # which overlap one another, and come and go
    allows_threads = True  # whether threads of armalloc's own may work beside the caller's
    device_bytes = 0
    layer_lock: Mutex | None = None  # lets one thread at a time into an OpenCL context's layers

    def __init__(self, memory_manager: BaseMemoryManager) -> None:
        self.memory_manager = memory_manager
        self.queues: list[Queue] = [None]  # one for each pool
        # Queues that Ctrl-C left running, with the kernel arguments that they may still use. Each
        # interruption has a key of its own, so that a wait clears only those that came before it.
        self.abandoned: dict[object, tuple[Queue, list[object]]] = {}

    def empty(self, info: TensorInfo) -> NDArray[Any]:
        """An array that is sure to import."""
        return array_over(new_host_bytes(info.nbytes, PAGE_SIZE), info)

    def new_output(self, info: TensorInfo) -> NDArray[Any]:
        return np.empty(info.shape, info.dtype)

    def new_memory(self, info: TensorInfo) -> Memory:
        """Memory outside the pools, from the backend's allocator."""
        region = region_from(self.memory_manager.allocator, info.nbytes, info.dtype.alignment)
        return self.memory_in(region._storage.view(0, info))

    def new_constant(self, data: NDArray[Any]) -> Memory:
        memory = self.new_memory(TensorInfo(data.shape, data.dtype))
        self.fill(memory, data)
        return memory

    def require_kernel(self, name: str, kernel: Any) -> None:  # noqa: B027
        """Raise if it cannot launch that kernel of `add_kernel`."""

    def drain(self) -> None:  # noqa: B027
        """Wait for the kernels of interrupted runs, which may still use the caller's memory."""

    def await_releases(self) -> None:  # noqa: B027
        """Wait until memory that was dropped is back with its allocator."""

    @abstractmethod
    def memory_in(self, view: MappableView) -> Memory:
        """What a slot holds for `view`."""

    # Between runs.

    @abstractmethod
    def fill(self, memory: Memory, data: NDArray[Any]) -> None:
        """Write contiguous `data`."""

    @abstractmethod
    def contents(self, memory: Memory, info: TensorInfo) -> NDArray[Any]:
        """A copy."""

    # For a run's arguments.

    @abstractmethod
    def new_import(self, argument: Argument) -> Import:
        """Raise MemoryImportError if the argument has to be copied."""

    @abstractmethod
    def copy_in(self, argument: Argument, memory: Memory, queue: Queue) -> None: ...

    @abstractmethod
    def copy_out(self, memory: Memory, argument: Argument, queue: Queue) -> None: ...

    # For ops and checks. `read` and `write` need an idle queue.

    @abstractmethod
    def copy(
        self, queue: Queue, source: Memory, source_view: View, target: Memory, target_view: View
    ) -> None: ...

    @abstractmethod
    def copy_result(self, queue: Queue, source: Any, target: Any) -> None:
        """Copy between two arrays of the kind that its layers get."""

    @abstractmethod
    def read(self, queue: Queue, memory: Memory, offset: int, size: int) -> Bytes:
        """Those bytes, which need not be a copy."""

    @abstractmethod
    def write(self, queue: Queue, memory: Memory, offset: int, data: Bytes) -> None: ...

    @abstractmethod
    def with_sentinel(self, array: Any) -> tuple[Any, object]:
        """An equal array, and an object that lives for as long as it, or a view of it, does."""


class Backends(dict[bool, Backend]):
    """A loaded network's backends, by `on_device`: the host's, a device's, or both."""

    @property
    def device(self) -> Backend | None:
        return self.get(True)

    @property
    def main(self) -> Backend:
        """The one that has the pools and the queues. It is the device's, if there is one."""
        return self.device or self[False]


def bytes_of(array: NDArray[Any]) -> Bytes:
    """The bytes of a contiguous array, in place."""
    return array.reshape(-1).view(np.uint8)


def array_in(memory: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """A tensor over the first bytes of a contiguous array."""
    return bytes_of(memory)[: info.nbytes].view(info.dtype).reshape(info.shape)
