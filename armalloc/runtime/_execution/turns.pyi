from collections.abc import Callable
from typing import Any, TypeVar, final

_T = TypeVar("_T")

@final
class Turns:
    def __new__(cls, what: str) -> Turns: ...
    def take(self, timeout: float | None, function: Callable[..., _T], *arguments: Any) -> _T: ...
