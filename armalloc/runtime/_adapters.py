"""Adapters for inputs and outputs that are no plain NumPy array."""

import contextlib
import mmap
import sys
import weakref
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, TraceError
from armalloc.memory._dma_buf import DmaBuf
from armalloc.memory._foreign import host_array
from armalloc.memory._proc_maps import MemoryMap, memory_map_at
from armalloc.runtime._ports import Port

_NUMBERS = {bool: "biufc", int: "iufc", float: "fc", complex: "c"}  # and the kinds that hold them
# The maps of each mmap that was an argument, since asking the kernel in every run would be slow.
_known_maps: "weakref.WeakKeyDictionary[mmap.mmap, list[MemoryMap]]" = weakref.WeakKeyDictionary()


class Adapter(Protocol):
    """Memory that the host can reach only within a block."""

    @property
    def extent(self) -> tuple[Hashable, int, int]:
        """An address space, and the range of it that the data spans."""

    @property
    def layout(self) -> Hashable:
        """What else tells it from other data at the same place."""

    def on_host(self, write: bool) -> contextlib.AbstractContextManager[NDArray[Any]]: ...


class DmaBufAdapter:
    def __init__(self, dma_buf: DmaBuf, info: TensorInfo) -> None:
        self.dma_buf = dma_buf
        self.extent = (dma_buf._space, dma_buf.offset, dma_buf.offset + dma_buf._span(info))
        self.layout = (dma_buf._identity, self.extent[2], dma_buf._writable, dma_buf.protected)
        self._info = info

    def on_host(self, write: bool) -> contextlib.AbstractContextManager[NDArray[Any]]:
        return self.dma_buf._on_host(self._info, write)


def adapt(memory: Any, port: Port) -> Adapter | NDArray[Any]:
    """Check a dma-buf against `port`. For host memory, return an array that shares it."""
    info = port.info
    if isinstance(memory, np.generic) or type(memory) in _NUMBERS:
        memory = _scalar_array(memory, port)
    try:
        if isinstance(memory, DmaBuf):
            port.require(info.shape, info.dtype, memory._writable)
            memory._require_stated_padding(info)
            return DmaBufAdapter(memory, info)
        array = host_array(memory, port.is_output)
    except MemoryImportError as error:
        if isinstance(memory, getattr(sys.modules.get("pyopencl"), "MemoryObjectHolder", ())):
            raise TraceError(
                f"{port}: a {type(memory).__name__} has no shape or type; pass a pyopencl Array, "
                "such as pyopencl.array.Array(queue, shape, dtype, data=buffer)"
            ) from None
        raise TraceError(f"{port}: {error}") from None
    if not _is_untyped(memory, array):
        return array
    shape = _shape_of_bytes(array.nbytes, port)  # first, since `view` fails on a part of an element
    return array.view(info.dtype).reshape(shape)


def shape_of(memory: Any, port: Port) -> tuple[int, ...]:
    """The shape of what is neither a NumPy nor a pyopencl array. A dma-buf has the port's."""
    found = adapt(memory, port)
    return found.shape if isinstance(found, np.ndarray) else port.info.shape


def file_extent(argument: Any, mapping: mmap.mmap | None) -> tuple[Hashable, int, int]:
    """The inode of a dma-buf or of an array over `mapping`, and the range of it that is spanned.

    Devices are left out, as stacked file systems report them in two ways. A false match only costs
    a copy.
    """
    low, high = argument.low, argument.high
    if mapping is None:
        return argument.adapter.dma_buf._inode, low, high
    known = _known_maps.setdefault(mapping, [])
    found = next((each for each in reversed(known) if each.start <= low < each.end), None)
    if found is None and (found := memory_map_at(low)) is not None:
        known.append(found)
    if found is not None and found.inode:
        shift = found.offset - found.start
        return found.inode, low + shift, high + shift
    return None, low, high


def _is_untyped(memory: Any, array: NDArray[Any]) -> bool:
    """Bytes, a memory map and shared memory have no type of their own, so they take the port's."""
    untyped = not hasattr(memory, "__dlpack__") and array.dtype in ("u1", "S1") and array.ndim == 1
    return untyped and array.flags.c_contiguous


def _shape_of_bytes(nbytes: int, port: Port) -> tuple[int, ...]:
    """A length tells the shape only where there is one axis."""
    info = port.info
    if nbytes == info.nbytes:
        return info.shape
    problem = f"{port} was given {nbytes:,} bytes"
    if port.resizable and len(info.shape) == 1:
        length, spare = divmod(nbytes, info.dtype.itemsize)
        if spare:
            raise TraceError(f"{problem}, which is no whole number of {info.dtype} elements")
        return (length,)
    advice = ""
    if port.resizable and not port.is_output:
        advice = "; for a smaller shape, pass np.frombuffer(memory, dtype).reshape(shape)"
    raise TraceError(
        f"{problem}, and {info.dtype} of shape {info.shape} takes {info.nbytes:,}{advice}"
    )


def _scalar_array(scalar: Any, port: Port) -> NDArray[Any]:
    """A Python number takes the port's type, if that can hold it. NumPy's keep their own."""
    dtype = port.info.dtype
    try:
        with np.errstate(over="raise"):
            array = np.array(
                scalar, dtype if dtype.kind in _NUMBERS.get(type(scalar), "") else None
            )
    except (OverflowError, FloatingPointError):
        raise TraceError(f"{port} is of type {dtype}, which cannot hold {scalar!r}") from None
    array.flags.writeable = False
    return array
