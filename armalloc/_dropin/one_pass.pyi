"""How a pass begins and ends, and how a core is given the plan that passes follow."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import ParamSpec, TypeVar, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from armalloc._dropin.core import Core

_P = ParamSpec("_P")
_R = TypeVar("_R")

MOST_LOGS: int
PLACE_IN_HEAP: int
PLACE_LASTING: int

def adopt_plan(
    core: Core, logs: list[NDArray[np.int64]], arena_sizes: list[int], peak: int
) -> None: ...

@final
class Pass:
    def __new__(
        cls,
        core: Core,
        mutex: threading.Lock,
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
