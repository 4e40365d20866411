from collections.abc import Callable
from typing import Any, final

@final
class Program:
    def __new__(
        cls, steps: list[tuple[str, Callable[..., object], list[int]]], slots: list[Any]
    ) -> Program: ...
    def run(self) -> None: ...
