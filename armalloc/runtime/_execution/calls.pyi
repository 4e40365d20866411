from collections.abc import Callable
from typing import Any, final

from armalloc.runtime._network import Layer

@final
class ArrayCopy:
    def __new__(cls, original: Any) -> ArrayCopy: ...

@final
class Operand:
    def place(self, memory: Any) -> int: ...
    def clear(self) -> None: ...

@final
class Calls:
    def __new__(
        cls,
        calls: list[tuple[Layer, Callable[..., object], list[int]]],
        check_result: Callable[[Layer, object, list[Any]], None],
    ) -> Calls: ...
