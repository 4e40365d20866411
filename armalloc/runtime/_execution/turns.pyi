from collections.abc import Callable
from typing import Any, TypeVar, final

from typing_extensions import Self, disjoint_base

_T = TypeVar("_T")

@disjoint_base
class Turns:
    def __new__(cls, what: str) -> Self: ...
    def take(self, timeout: float | None, function: Callable[..., _T], *arguments: Any) -> _T: ...

@final
class StateTurns(Turns):
    runs: int
    def __new__(cls, what: str, handover: list[int]) -> Self: ...
    def advance(
        self,
        memories: list[Any] | None,
        run: Callable[[_T, float | None, float | None], None],
        request: _T,
        timeout: float | None,
        start: float | None,
        /,
    ) -> None: ...
