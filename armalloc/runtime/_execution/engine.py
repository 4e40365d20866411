"""What running a network needs from a backend."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import StateError
from armalloc.memory._allocators import region_from
from armalloc.memory._host_bytes import PAGE_SIZE, new_host_bytes
from armalloc.memory._storage import MappableView, array_over
from armalloc.runtime._execution.arguments import Argument
from armalloc.runtime._execution.carriers import DmaBufCarrier
from armalloc.runtime._managers import BaseMemoryManager

Bytes = NDArray[np.uint8]
Memory = Any  # of one home: a contiguous NumPy array on the host, else a DeviceMemory


class DeviceMemory(ABC):
    """The bytes of one home on a device."""

    zero_copy: bool  # whether the host can `map` it, or must `download` and `upload`
    arrays: dict[Hashable, Any]  # for operands to keep what `new_array` made, and their copies

    @abstractmethod
    def new_array(self, queue: Any, info: TensorInfo, offset: int, cut: int | None) -> Any:
        """A pyopencl Array at `offset`. With `cut`, its buffer starts there, and is that long."""

    @abstractmethod
    def map(self, queue: Any) -> NDArray[Any]: ...

    @abstractmethod
    def unmap(self, queue: Any) -> None:
        """Give it back to kernels, if need be. It may be repeated, also after it has failed."""

    @abstractmethod
    def download(self, queue: Any, offset: int, target: Bytes) -> None: ...

    @abstractmethod
    def upload(self, queue: Any, offset: int, source: Bytes) -> None: ...


class Import:
    """A caller's memory, ready for layers. Between runs the caller may use it freely."""

    nbytes = 0
    steady_memory: Memory = None  # if set, runs take this and call neither `begin` nor `end`

    def begin(self, queue: Any) -> Memory:
        raise NotImplementedError

    def end(self, queue: Any, idle: bool, written: bool) -> None:
        """`idle` is false where Ctrl-C left the queue running.

        It may be repeated, and may follow a `begin` that failed.
        """

    def lend_to_owner(self) -> None:
        """Prepare to outlive runs."""

    def departure(self) -> Callable[[], None]:
        """A function that waits, once this import is dropped, until the memory has been let go."""
        return lambda: None


class Engine(ABC):
    """One backend, at work for one loaded network."""

    protected = False
    cut_alignment = 1  # of the offsets at which layers can be given a view
    # Only a device has these three: its context's handle, the runtime's lock, a wait for a queue.
    context: int | None = None
    layer_lock: "threading.RLock | None" = None
    finish: Callable[[Any], None] | None = None

    def __init__(self, memory_manager: BaseMemoryManager) -> None:
        self.memory_manager = memory_manager
        # Queues that Ctrl-C left running, each under a key for that one time.
        self.abandoned: dict[object, Any] = {}

    @property
    def on_device(self) -> bool:
        return self.context is not None

    def queue(self, workspace: int) -> Any:
        return None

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

    def new_mirror(self, nbytes: int) -> Bytes:
        """Only on a device: host memory that it transfers at full speed."""
        raise NotImplementedError

    def memory_of_array(self, array: Any) -> DeviceMemory:
        """Only on a device: the memory of a caller's pyopencl Array, which it can use in place."""
        raise NotImplementedError

    def admit(self, argument: Argument) -> None:
        """Refuse what may be neither imported nor copied."""
        carrier = argument.carrier
        protected = isinstance(carrier, DmaBufCarrier) and carrier.dma_buf.protected
        if protected and not self.protected:
            raise StateError(
                f"{argument.port} is protected; load the network with a protected allocator"
            )
        if self.protected and not protected:
            raise StateError(
                f"{argument.port} must be a protected DmaBuf: protected mode refuses host access"
            )

    def drain(self) -> None:  # noqa: B027
        """Wait for the kernels of interrupted runs, which may still use the caller's memory."""

    def settle(self) -> None:  # noqa: B027
        """Wait until memory that was dropped is back with its allocator."""

    @abstractmethod
    def memory_in(self, view: MappableView) -> Memory: ...

    @abstractmethod
    def fill(self, memory: Memory, data: NDArray[Any]) -> None:
        """Write contiguous `data`, between runs."""

    @abstractmethod
    def contents(self, memory: Memory, info: TensorInfo) -> NDArray[Any]:
        """A copy, between runs."""

    @abstractmethod
    def new_import(self, argument: Argument) -> Import:
        """Raise MemoryImportError if the argument has to be copied."""

    @abstractmethod
    def copy_in(self, argument: Argument, memory: Memory, queue: Any) -> None: ...

    @abstractmethod
    def copy_out(self, memory: Memory, argument: Argument, queue: Any) -> None: ...

    @abstractmethod
    def copy_layer(self) -> Callable[..., object]: ...

    # For `load(debug=True)`. Each takes an array that a layer is about to get.

    @abstractmethod
    def read_operand(self, array: Any) -> Bytes:
        """A copy of its bytes, once the work so far is done."""

    @abstractmethod
    def write_operand(self, array: Any, data: Bytes) -> None: ...

    @abstractmethod
    def traceable(self, array: Any) -> tuple[Any, object]:
        """An equal array, and an object that lives for as long as it, or a view of it, does."""


def bytes_of(array: NDArray[Any]) -> Bytes:
    """The bytes of a contiguous array, in place."""
    return array.reshape(-1).view(np.uint8)


def array_in(memory: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    """A tensor over the first bytes of a contiguous array."""
    return bytes_of(memory)[: info.nbytes].view(info.dtype).reshape(info.shape)
