"""Inputs and outputs that are no plain NumPy array."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, TraceError
from armalloc.memory._foreign import DmaBuf, host_array, import_on_host

if TYPE_CHECKING:
    from armalloc.runtime._execution.arguments import Port


class Carrier(Protocol):
    """Memory that the host can reach only within a block."""

    @property
    def extent(self) -> tuple[Hashable, int, int]:
        """An address space, and the range of it that the data spans."""

    @property
    def layout(self) -> Hashable:
        """What else tells it from other data at the same place."""

    def on_host(self, write: bool) -> contextlib.AbstractContextManager[NDArray[Any]]: ...


class DmaBufCarrier:
    def __init__(self, dma_buf: DmaBuf, info: TensorInfo) -> None:
        self.dma_buf = dma_buf
        self.extent = (dma_buf._identity, 0, info.nbytes)
        self.layout = (dma_buf._writable, dma_buf.protected)
        self._info = info

    @contextlib.contextmanager
    def on_host(self, write: bool) -> Iterator[NDArray[Any]]:
        view = import_on_host(self.dma_buf, self._info.nbytes, 1, write).view(0, self._info)
        with view.mapped(None) as array:
            yield array


def carrier_of(memory: Any, port: "Port") -> Carrier | NDArray[Any]:
    """Check a dma-buf against `port`. For host memory, return an array that shares it."""
    info = port.info
    if isinstance(memory, DmaBuf):
        if memory.size < info.nbytes:
            raise TraceError(f"{port} needs {info.nbytes:,} bytes, and {memory!r} has fewer")
        port.require(info.shape, info.dtype, memory._writable)
        return DmaBufCarrier(memory, info)

    if isinstance(memory, np.generic):
        memory = np.array(memory)
        memory.flags.writeable = False
    try:
        array = host_array(memory)
    except MemoryImportError as error:
        raise TraceError(f"{port}: {error}") from None
    # Bytes, a memory map and shared memory have no type of their own, so they take the port's.
    is_raw = not hasattr(memory, "__dlpack__") and array.dtype in ("u1", "S1") and array.ndim == 1
    if is_raw and array.nbytes == info.nbytes and array.flags.c_contiguous:
        return array.view(info.dtype).reshape(info.shape)
    return array
