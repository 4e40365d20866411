"""A point in several queues at once."""

from typing import final

from typing_extensions import Self

@final
class Fence:
    def __new__(cls, queues: tuple[int, ...]) -> Self: ...
