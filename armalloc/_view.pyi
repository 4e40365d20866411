from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class View:
    array: Any
    buffer: Any
    cl_array: Any
    queue: Any
    host: NDArray[Any] | None
    @property
    def maps(self) -> int: ...
    def map(self, queue: Any, read: bool = True, write: bool = True) -> NDArray[Any]: ...
    def unmap(self, queue: Any) -> None: ...
    def mapped(
        self, queue: Any, read: bool = True, write: bool = True
    ) -> AbstractContextManager[NDArray[Any], None]: ...
