"""What a backend does for one loaded network. Here, on NumPy; the OpenCL engine extends it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, StateError
from armalloc.memory._allocators import region_from
from armalloc.memory._foreign import import_on_host
from armalloc.memory._host_bytes import PAGE_SIZE, new_host_bytes
from armalloc.memory._storage import MappableView, array_over
from armalloc.runtime._backends.copy import copy_array
from armalloc.runtime._execution.arguments import Argument, read_only
from armalloc.runtime._execution.carriers import DmaBufCarrier
from armalloc.runtime._managers import BaseMemoryManager


class Import:
    """A caller's memory, ready for layers. Between runs the caller may use it freely."""

    def begin(self, queue: Any) -> tuple[Any, Any]:
        """Return what layers read, and what they write."""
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


class HostImport(Import):
    def __init__(self, view: MappableView) -> None:
        self._view = view

    def begin(self, queue: None) -> tuple[Any, Any]:
        self._view._open(None, True)
        return read_only(self._view.array), self._view.array

    def end(self, queue: None, idle: bool, written: bool) -> None:
        self._view._close(None, written)


def memory_of(argument: Argument) -> tuple[Any, bool]:
    """The array or dma-buf behind an argument, and whether it is writable."""
    if isinstance(argument.carrier, DmaBufCarrier):
        argument.carrier.dma_buf._require_dense(argument.port.info)
        return argument.carrier.dma_buf, argument.carrier.dma_buf._writable
    if argument.array is None:
        raise MemoryImportError("it is OpenCL memory, and this backend runs on the host")
    return argument.array, argument.array.flags.writeable


def on_host(argument: Argument) -> contextlib.AbstractContextManager[Any]:
    if argument.carrier is None:
        return contextlib.nullcontext(argument.array)
    return argument.carrier.on_host(argument.port.is_output)


class Engine:
    protected = False
    # Only OpenCL has these three: its context's handle, the runtime's lock, and a wait for a queue.
    context: int | None = None
    layer_lock: "threading.RLock | None" = None
    finish: Callable[[Any], None] | None = None

    def __init__(self, memory_manager: BaseMemoryManager) -> None:
        self.memory_manager = memory_manager
        self.abandoned: set[Any] = set()  # queues that Ctrl-C left running

    def queue(self, workspace: int) -> Any:
        return None

    def empty(self, info: TensorInfo) -> NDArray[Any]:
        """An array that is sure to import."""
        return array_over(new_host_bytes(info.nbytes, PAGE_SIZE), info)

    def new_output(self, info: TensorInfo) -> NDArray[Any]:
        return np.empty(info.shape, info.dtype)

    def new_view(self, info: TensorInfo) -> MappableView:
        """Memory outside any group, from the backend's allocator."""
        region = region_from(self.memory_manager.allocator, info.nbytes, info.dtype.alignment)
        return region._storage.view(0, info)

    def fill_constant(self, view: MappableView, data: NDArray[Any]) -> None:
        with view.mapped(None, read=False) as array:
            array[...] = data

    def operands(self, view: MappableView, queue: Any) -> tuple[Any, Any]:
        """What layers read of a view, and what they write."""
        return read_only(view.array), view.array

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

    def new_import(self, argument: Argument) -> Import:
        """Raise MemoryImportError if the argument has to be copied."""
        (memory, writable), info = memory_of(argument), argument.port.info
        storage = import_on_host(memory, info.nbytes, info.dtype.alignment, writable)
        return HostImport(storage.view(0, info))

    def copy_in(self, argument: Argument, view: MappableView, queue: Any) -> None:
        with on_host(argument) as source, view.mapped(queue, read=False) as target:
            copy_array(target, source)

    def copy_out(self, view: MappableView, argument: Argument, queue: Any) -> None:
        with view.mapped(queue, write=False) as source, on_host(argument) as target:
            copy_array(target, source)

    def copy_layer(self) -> Callable[..., object]:
        return lambda source, target: np.copyto(target, source)

    def drain(self) -> None:
        """Wait for the kernels of interrupted runs, which may still use the caller's memory."""

    def settle(self) -> None:
        """Wait until memory that was dropped is back with its allocator."""
