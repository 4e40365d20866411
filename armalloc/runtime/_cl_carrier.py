"""A pyopencl Array as an input or output."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from armalloc._storage import address_of
from armalloc.errors import MemoryImportError, TraceError
from armalloc.opencl._device import wait_on
from armalloc.opencl._driver import finish
from armalloc.opencl._imports import root_of


class ClArrayCarrier:
    def __init__(self, array: pyopencl.array.Array, port: object) -> None:
        if array.size and not isinstance(array.base_data, cl.MemoryObjectHolder):
            raise TraceError(f"{port} is in shared virtual memory; pass an Array over a Buffer")
        self.array = array
        self.layout = array.strides
        self._data: Any = array.base_data
        # The data spans [_low, _high) of `_data`.
        self._low, self._high = array.offset, array.offset + array.dtype.itemsize
        for length, stride in zip(array.shape, array.strides, strict=True):
            self._low += min(0, (length - 1) * stride)
            self._high += max(0, (length - 1) * stride)

    @property
    def extent(self) -> tuple[Hashable, int, int]:
        if not self.array.size:
            return None, 0, 0
        root, start = root_of(self._data)
        space: int | None = root.int_ptr
        if root.flags & cl.mem_flags.USE_HOST_PTR:
            space, start = None, start + address_of(root.get_host_array((1,), np.dtype(np.uint8)))
        return space, start + self._low, start + self._high

    def is_dense_in(self, context: cl.Context) -> bool:
        """Whether a queue of `context` can copy it as one run of bytes."""
        return self.array.context == context and self.array.flags.c_contiguous

    def require_usable_in(self, context: cl.Context) -> None:
        if not self.is_dense_in(context):
            raise MemoryImportError("it is strided, or of another OpenCL context")
        if self.array.offset:
            raise MemoryImportError(
                "it starts at an offset, which its buffer would hide from a kernel"
            )

    def hold_back(self, queue: cl.CommandQueue) -> None:
        """Make `queue` wait for the work that may still touch the array."""
        if self.array.queue is not None and self.array.queue != queue:
            wait_on(queue, self.array.queue)
        # Events may come from yet other queues. Waiting flushes those.
        self.array.finish()

    @contextlib.contextmanager
    def on_host(self, write: bool) -> Iterator[NDArray[Any]]:
        array = self.array
        if not array.size:
            yield np.empty(array.shape, array.dtype)
            return
        assert array.context is not None
        queue = array.queue or cl.CommandQueue(array.context)
        array.finish()
        finish(queue)
        span = np.empty(self._high - self._low, np.uint8)
        cl.enqueue_copy(queue, span, self._data, src_offset=self._low)
        yield np.ndarray(array.shape, array.dtype, span, array.offset - self._low, array.strides)
        if write:
            cl.enqueue_copy(queue, self._data, span, dst_offset=self._low)
            finish(queue)
