"""Inputs and outputs that are no plain NumPy array."""

import contextlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, TraceError
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._foreign import host_array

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
        self.extent = (dma_buf._space, dma_buf.offset, dma_buf.offset + dma_buf._span(info))
        self.layout = (dma_buf._identity, self.extent[2], dma_buf._writable, dma_buf.protected)
        self._info = info

    def on_host(self, write: bool) -> contextlib.AbstractContextManager[NDArray[Any]]:
        return self.dma_buf._on_host(self._info, write)


def carrier_of(memory: Any, port: "Port") -> Carrier | NDArray[Any]:
    """Check a dma-buf against `port`. For host memory, return an array that shares it."""
    info = port.info
    if isinstance(memory, np.generic):
        memory = np.array(memory)
        memory.flags.writeable = False
    try:
        if isinstance(memory, DmaBuf):
            port.require(info.shape, info.dtype, memory._writable)
            return DmaBufCarrier(memory, info)
        array = host_array(memory, port.is_output)
    except MemoryImportError as error:
        raise TraceError(f"{port}: {error}") from None
    # Bytes, a memory map and shared memory have no type of their own, so they take the port's.
    is_raw = not hasattr(memory, "__dlpack__") and array.dtype in ("u1", "S1") and array.ndim == 1
    if is_raw and array.nbytes == info.nbytes and array.flags.c_contiguous:
        return array.view(info.dtype).reshape(info.shape)
    return array
