"""NumPy's data allocator interface (NEP 49) over the heap."""

from typing import final

from typing_extensions import Self

from armalloc._dropin.core import Core

@final
class HostCore(Core):
    def __new__(cls, limit: int, max_idle: int, debug: bool) -> Self: ...
    def make_handler(self) -> object: ...

def set_handler(handler: object) -> object: ...
