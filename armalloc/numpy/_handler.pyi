"""NumPy's data allocator interface (NEP 49) over a core."""

from typing import final

from typing_extensions import Self

from armalloc._dropin.core import Core

@final
class Handler:
    def __new__(cls, core: Core, alignment: int = 0) -> Self: ...
    def make_capsule(self) -> object: ...
    def inspect_guards(self) -> None: ...
