"""The records of `debug=True`: where each live block was allocated, and which were overrun."""

from typing import final

POISON_PATTERN: bytes
GUARD_PATTERN: bytes

@final
class DebugInfo:
    @property
    def live(self) -> dict[int, tuple[int, str]]: ...
    def add(self, key: int, size: int) -> tuple[int, str]: ...
    def report(self, entry: tuple[int, str], warn: bool) -> int: ...
    def take_overruns(self) -> list[str]: ...
