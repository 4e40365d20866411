"""The records of `debug=True`: where each live block was allocated, and which were overrun."""

from typing import final

LIBRARIES: frozenset[str]

@final
class Ledger:
    @property
    def live(self) -> dict[int, tuple[int, str]]: ...
    def take_overruns(self) -> list[str]: ...
