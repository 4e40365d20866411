"""What stands behind a region: a storage, which makes views. Here, the host's kind."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from armalloc._checks import Uncopyable
from armalloc._tensor_info import TensorInfo
from armalloc.errors import StateError
from armalloc.memory._host_bytes import HostBytes
from armalloc.memory._view import View


def array_over(host_bytes: HostBytes, info: TensorInfo, offset: int = 0) -> NDArray[Any]:
    buffer: Any = host_bytes  # before Python 3.12, NumPy's stubs know only a few kinds of buffer
    return np.ndarray(info.shape, info.dtype, buffer, offset)


def bytes_over(host_bytes: HostBytes) -> NDArray[np.uint8]:
    buffer: Any = host_bytes
    return np.ndarray(host_bytes.size, np.uint8, buffer)


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class QueueOrder(Protocol):
    """Orders the successive users of one pool."""

    def cover(self, storages: list[Any]) -> None:
        """Learn all the storages of the pool."""

    def switch(self, queue: Any) -> Any:
        """Make `queue` (None: the allocator's) wait for the last user, and return it."""


class MappableView(View, ABC):
    """A view that the host can map."""

    # To call after the last reference to the view has gone: waits until a user's allocator has its
    # block back, if no queue is busy. None where that needs no wait.
    wait_for_release: Callable[[], None] | None = None

    def __init__(self, info: TensorInfo) -> None:
        self.info = info

    @abstractmethod
    def _new_host_array(self) -> NDArray[Any]: ...

    @abstractmethod
    def _open(self, queue: Any, read: bool) -> None: ...

    @abstractmethod
    def _close(self, queue: Any, written: bool) -> None:
        """It may be repeated, and may follow an `_open` that Ctrl-C cut short."""

    def _require_readable(self) -> None:
        """Raise if it is open for writing only, and so holds garbage."""

    @abstractmethod
    def bind(self, queue: Any) -> Any:
        """Return the pyopencl Array on `queue`, and make it `cl_array`."""

    def dismiss(self) -> Callable[[], None]:
        """Before the last reference to an imported view goes: make the memory current for its
        owner, and return a function that waits until it has been let go.
        """
        return lambda: None

    def prepare_reimport(self, memory: Any) -> None:
        """Before `memory` replaces this imported view: if it is the same, make it current."""

    def renew(self) -> bool:
        """Replace its array objects, and tell whether someone else still holds the NumPy one."""
        if self.host is None:
            return False
        old = weakref.ref(self.host)
        self.host = self._new_host_array()
        if self.array is not None:
            self.array = self.host
        return old() is not None


class Storage(Uncopyable, ABC):
    """Memory of one kind. Views refer to their storage, never the reverse."""

    size: int
    host_bytes: HostBytes | None  # the same bytes on the host, where they have an address
    view_alignment = 1  # of a view's offset
    divisible = True  # whether disjoint parts may be read and written at once

    @property
    @abstractmethod
    def zero_copy(self) -> bool: ...

    @abstractmethod
    def view(self, offset: int, info: TensorInfo) -> MappableView: ...

    def whole_view(self) -> MappableView:
        """All its bytes, as a region offers them."""
        return self.view(0, TensorInfo(self.size, np.uint8))

    def new_order(self) -> QueueOrder | None:
        return None


class HostStorage(Storage):
    host_bytes: HostBytes

    def __init__(self, host_bytes: HostBytes) -> None:
        self.host_bytes = host_bytes
        self.size = host_bytes.size

    @property
    def zero_copy(self) -> bool:
        return True

    def view(self, offset: int, info: TensorInfo) -> MappableView:
        return HostView(self.host_bytes, offset, info)


class HostView(MappableView):
    def __init__(self, host_bytes: HostBytes, offset: int, info: TensorInfo) -> None:
        super().__init__(info)
        self._host_bytes = host_bytes
        self._offset = offset
        self.array = self.host = self._new_host_array()

    def _new_host_array(self) -> NDArray[Any]:
        return array_over(self._host_bytes, self.info, self._offset)

    def _open(self, queue: Any, read: bool) -> None:
        """Host memory is always current."""

    def _close(self, queue: Any, written: bool) -> None:
        """Host memory is always current."""

    def bind(self, queue: Any) -> Any:
        raise StateError("this is host memory; for OpenCL, take it from a ClAllocator")
