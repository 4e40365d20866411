"""How a pool becomes NumPy's allocator, and stops being it."""

from types import TracebackType

from typing_extensions import Self, disjoint_base

from armalloc._dropin.core import Core

@disjoint_base
class Scope:
    _handler: object
    def _serve_from(self, core: Core, handler: object) -> None: ...
    def _install(self) -> None: ...
    def _install_beneath(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

def set_default_pool(pool: Scope | None) -> Scope | None: ...
