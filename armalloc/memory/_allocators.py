"""Allocators, and the regions of memory that they make."""

import contextlib
import enum
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from armalloc._checks import (
    MAX_BYTES,
    Uncopyable,
    checked_alignment,
    checked_count,
    checked_instance,
)
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError, OutOfMemoryError, StateError
from armalloc.memory._foreign import borrow, import_on_host
from armalloc.memory._host_bytes import CACHE_LINE, Allocation, HostBytes, Lease
from armalloc.memory._storage import HostStorage, HostView, MappableView, Storage

if TYPE_CHECKING:
    import pyopencl as cl


class MemorySource(enum.Flag):
    """Where memory comes from. Each source has a bit of its own, so they combine with `|`.

    `MALLOC` is host memory, `DMA_BUF` a Linux dma-buf, and `DMA_BUF_PROTECTED` one that the host
    may not touch. `UNDEFINED` is no source.
    """

    __module__ = "armalloc.memory"  # which pickles name

    UNDEFINED = 0
    MALLOC = 1
    DMA_BUF = 2
    DMA_BUF_PROTECTED = 4


class Region(Uncopyable):
    """Contiguous memory, freed once the region and every view of it are gone.

    Allocators make regions. `Region(memory)` wraps a writable host buffer, for an allocator that
    defines its own `make_region`.
    """

    def __init__(self, memory: Any) -> None:
        if not isinstance(memory, Storage):
            memory = HostStorage(borrow(memory, None, 1))
        self._storage: Storage = memory
        self._whole: MappableView = self._storage.whole_view()

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._storage.size

    @property
    def zero_copy(self) -> bool:
        """Whether `map` and `unmap` move no data."""
        return self._storage.zero_copy

    @property
    def buffer(self) -> "cl.Buffer":
        """The OpenCL buffer, which on the host is padded to whole cache lines.

        An empty region has None, as an empty pyopencl Array has.
        """
        if isinstance(self._storage, HostStorage):
            raise StateError("a host region has no OpenCL buffer; take one from a ClAllocator")
        buffer: cl.Buffer = self._whole.buffer
        return buffer

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise StateError("a region is no array; its map() gives one")

    def map(self, queue: "cl.CommandQueue | None" = None) -> NDArray[np.uint8]:
        """Wait for `queue`, and return the bytes. No kernel may use them until `unmap`."""
        return self._whole.map_temporary(queue)

    def unmap(self, queue: "cl.CommandQueue | None" = None) -> None:
        """End one `map`. After the last, kernels see the writes, and the array is read-only."""
        self._whole.unmap(queue)

    def _view(self, offset: int, info: TensorInfo) -> MappableView:
        if type(self) is Region or not isinstance(self._storage, HostStorage):
            return self._storage.view(offset, info)
        return _SubclassView(self, self._storage.host_bytes, offset, info)

    def _require_fit(self, size: int, alignment: int) -> None:
        if self.size < size:
            raise MemoryImportError(f"the region has {self.size:,} bytes, and {size:,} are needed")
        if (
            size
            and self._storage.host_bytes is not None
            and self._storage.host_bytes.address % alignment
        ):
            raise MemoryImportError(f"the region is misaligned; align it to {alignment} bytes")


class _SubclassView(HostView):
    """A subclass of Region may own the memory, and have work to do in `map` and `unmap`."""

    def __init__(self, region: Region, whole: HostBytes, offset: int, info: TensorInfo) -> None:
        super().__init__(HostBytes(whole.address, whole.size, (whole, region)), offset, info)
        self._region, self._is_open = region, False

    def _open(self, queue: Any, read: bool) -> None:
        self._region.map(queue)
        self._is_open = True

    def _close(self, queue: Any, written: bool) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            self._region.unmap(queue)


# What HostAllocators have handed out. Not kept per allocator, so that an address stays valid
# until it is freed, whatever becomes of the allocator.
_allocations: dict[int, Allocation] = {}


class IAllocator:
    """A source of memory for pools and tensors.

    A subclass for host memory defines `allocate`, which returns an aligned address or raises
    `MemoryError`, and `free`, which comes once for each block, when its last view is gone.
    """

    @property
    def alignment(self) -> int:
        """The least alignment of a region, and of a tensor within one."""
        return CACHE_LINE

    @property
    def max_region_size(self) -> int:
        """The largest region. A larger plan is spread over several."""
        return MAX_BYTES

    def allocate(self, size: int, alignment: int = 0) -> int:
        """Return a handle to `size` bytes, until `free`: an address, or a `cl_mem`.

        `alignment` is a power of two, or 0 for the allocator's own.
        """
        raise NotImplementedError(f"{type(self).__name__} must define allocate(size, alignment)")

    def free(self, handle: int) -> None:
        """Give back a handle. It may be called from any thread."""
        raise NotImplementedError(f"{type(self).__name__} must define free(handle)")

    def make_region(self, size: int, alignment: int = 0) -> Region:
        """Allocate a region, which calls `free` once nothing uses it."""
        size, alignment = self._checked_request(size, alignment)
        with reporting_exhaustion(self, size):
            handle = self.allocate(max(size, 1), alignment)
        if not isinstance(handle, np.ndarray) and not handle:
            raise OutOfMemoryError(f"{type(self).__name__} returned null for {size:,} bytes")
        lease = Lease(self.free, handle)
        try:
            storage = self._adopt(handle, lease, size, alignment)
        except BaseException:
            lease.end()
            raise
        return Region(storage)

    def _checked_request(self, size: int, alignment: int) -> tuple[int, int]:
        size = checked_count(size, "size")
        if size > self.max_region_size:
            raise OutOfMemoryError(
                f"{size:,} bytes exceed the largest region of {type(self).__name__}, "
                f"{self.max_region_size:,} bytes; use smaller tensors"
            )
        return size, max(checked_alignment(alignment), self.alignment)

    def _adopt(self, handle: int, lease: Lease, size: int, alignment: int) -> Storage:
        """Return a storage over `handle`, whose death ends `lease`."""
        address = checked_address(handle, alignment, self)
        return HostStorage(HostBytes(address, size, _allocations.get(address), lease))

    def _import(self, memory: Any, size: int, alignment: int, writable: bool = True) -> Storage:
        """Return a storage over the caller's own memory, or raise MemoryImportError."""
        return import_on_host(memory, size, alignment, writable)


def region_from(allocator: IAllocator, size: int, alignment: int) -> Region:
    """Call `make_region`, which a user may have replaced, and check what it returns."""
    who = f"{type(allocator).__name__}.make_region"
    with reporting_exhaustion(allocator, size):
        region = checked_instance(
            allocator.make_region(size, alignment), Region, f"what {who} returns"
        )
    try:
        region._require_fit(size, alignment)
    except MemoryImportError as error:
        del region  # or the traceback would keep it
        raise MemoryImportError(f"{who} is at fault: {error}") from None
    return region


@contextlib.contextmanager
def reporting_exhaustion(allocator: object, size: int) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{type(allocator).__name__} has no {size:,} bytes: {error}"
        ) from error


def checked_address(handle: Any, alignment: int, allocator: object) -> int:
    """Check what a user's `allocate` returned."""
    who = f"{type(allocator).__name__}.allocate"
    if isinstance(handle, np.ndarray):
        raise MemoryImportError(
            f"{who} returned an array; return an address in it, from array.ctypes.data, "
            "and keep the array until free"
        )
    if not hasattr(handle, "__index__") or not 0 < handle < 1 << 64:
        raise MemoryImportError(f"{who} returned {handle!r}; it must return an address, as an int")
    address = operator.index(handle)
    if address % alignment:
        raise MemoryImportError(
            f"{who} returned the misaligned address {address:#x}; align it to {alignment} bytes"
        )
    return address


class HostAllocator(IAllocator):
    """An allocator of aligned host memory, on huge pages from 4 MiB up."""

    def allocate(self, size: int, alignment: int = 0) -> int:
        """Return the address of `size` bytes, which stay until `free`."""
        allocation = Allocation(*self._checked_request(size, alignment))
        _allocations[allocation.address] = allocation
        return allocation.address

    def free(self, handle: int) -> None:
        """Free an address that `allocate` returned. Any thread may do so, once."""
        if _allocations.pop(handle, None) is None:
            raise StateError(f"{handle!r} is no live allocation; free each address once")


_global_allocator: IAllocator | None = None


class _RestoreGlobalAllocator:
    def __init__(self, previous: IAllocator | None) -> None:
        self._previous = previous

    def __enter__(self) -> IAllocator | None:
        return _global_allocator

    def __exit__(self, *exception: object) -> None:
        set_global_allocator(self._previous)


def get_global_allocator() -> IAllocator | None:
    """The allocator that `set_global_allocator` set, if any."""
    return _global_allocator


def set_global_allocator(allocator: IAllocator | None) -> _RestoreGlobalAllocator:
    """Set the process's allocator for tensors that have neither a group nor an allocator.

    Used in `with`, it restores the previous one at the end. Pools never use it.
    """
    global _global_allocator
    if allocator is not None:
        checked_instance(allocator, IAllocator, "the global allocator")
    previous, _global_allocator = _global_allocator, allocator
    return _RestoreGlobalAllocator(previous)
