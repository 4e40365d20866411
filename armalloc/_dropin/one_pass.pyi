"""The `with` block of `planned()`."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import ParamSpec, TypeVar, final

from typing_extensions import Self

from armalloc._dropin.core import Core

_P = ParamSpec("_P")
_R = TypeVar("_R")

@final
class Pass:
    def __new__(
        cls,
        core: Core,
        turn: threading.Lock,
        review: Callable[[int | bytes], None],
        scope: AbstractContextManager[object] | None,
    ) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def __del__(self) -> None: ...
    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]: ...
