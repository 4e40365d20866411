"""Arm NN's import handles: tensors that own nothing, and only ever use the caller's memory."""

import contextlib
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from armalloc._checks import Uncopyable, checked_instance
from armalloc._planned.tensor import Tensor
from armalloc._tensor_info import TensorInfo
from armalloc.errors import MemoryImportError
from armalloc.memory import HostAllocator, IAllocator, MemorySource
from armalloc.memory._dma_buf import DmaBuf

if TYPE_CHECKING:
    import pyopencl as cl
    import pyopencl.array

_ALL_SOURCES = MemorySource.MALLOC | MemorySource.DMA_BUF | MemorySource.DMA_BUF_PROTECTED


class _ImportTensorHandle(Uncopyable):
    """A tensor with the shape and type of `info`, over memory from one of `sources`."""

    def __init__(self, info: TensorInfo, allocator: IAllocator, sources: MemorySource) -> None:
        self.info = checked_instance(info, TensorInfo, "info")
        self.sources = checked_instance(sources, MemorySource, "sources")
        self._allocator = allocator
        self._tensor = self._new_tensor()

    def can_be_imported(self, memory: object, source: MemorySource | None = None) -> bool:
        """Whether `import_memory` would succeed. It tries, and undoes, that very import."""
        self._require_source(memory, source)
        trial = self._new_tensor()
        try:
            trial.import_memory(memory)
        except MemoryImportError:
            return False
        trial.free()
        return True

    def import_memory(self, memory: object, source: MemorySource | None = None) -> None:
        """Use `memory` in place, and keep it alive. It replaces an earlier import."""
        self._require_source(memory, source)
        self._tensor.import_memory(memory)

    def unimport(self) -> None:
        """Wait for the queue, and give the memory back with its results, if there is any."""
        self._tensor.free()

    def mapped(self) -> contextlib.AbstractContextManager[NDArray[Any], None]:
        """A context that waits for the device, and gives a NumPy array of the memory."""
        return self._tensor.mapped()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._tensor.__array__(dtype, copy)

    def _new_tensor(self) -> Tensor:
        return Tensor(self.info.shape, self.info.dtype, allocator=self._allocator)

    def _require_source(self, memory: object, source: MemorySource | None) -> None:
        actual = MemorySource.MALLOC
        if isinstance(memory, DmaBuf):
            actual = MemorySource.DMA_BUF_PROTECTED if memory.protected else MemorySource.DMA_BUF
        if source is not None and source is not actual:
            raise MemoryImportError(f"the memory's source is {actual}, not {source}")
        if actual not in self.sources:
            raise MemoryImportError(f"this handle imports {self.sources}, not {actual}")


class HostImportTensorHandle(_ImportTensorHandle):
    """A NumPy view of the caller's memory, such as a `DmaBuf`.

    It never copies: `import_memory` raises `MemoryImportError` with the reason instead. `sources`
    limits the kinds of memory that it takes.
    """

    def __init__(self, info: TensorInfo, sources: MemorySource = _ALL_SOURCES) -> None:
        super().__init__(info, HostAllocator(), sources)

    @property
    def array(self) -> NDArray[Any]:
        """The imported memory, with the shape and type of `info`."""
        return self._tensor.array


class ClImportTensorHandle(_ImportTensorHandle):
    """An OpenCL buffer over the caller's memory, such as an array or a `DmaBuf`.

    It never copies: `import_memory` raises `MemoryImportError` with the reason instead. Until
    `unimport`, reach the memory from the host only through `mapped`.
    """

    def __init__(
        self, info: TensorInfo, queue: "cl.CommandQueue", sources: MemorySource = _ALL_SOURCES
    ) -> None:
        from armalloc.opencl import ClAllocator

        super().__init__(info, ClAllocator(queue), sources)

    @property
    def buffer(self) -> "cl.Buffer":
        """The imported memory, as an argument for kernels."""
        return self._tensor.buffer

    @property
    def cl_array(self) -> "pyopencl.array.Array":
        """The imported memory, with the shape and type of `info`."""
        return self._tensor.cl_array
