"""The core of a pool whose memory is the process's own pages."""

from typing import final

from typing_extensions import Self

from armalloc._dropin.core import Core

@final
class PageCore(Core):
    def __new__(
        cls, limit: int, max_idle: int, debug: bool, alignment: int, huge: bool, strict: bool
    ) -> Self: ...
