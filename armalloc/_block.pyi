from collections.abc import Callable
from typing import final

from typing_extensions import Buffer

PAGE_SIZE: int
CACHE_LINE: int

@final
class Block(Buffer):
    def __new__(
        cls,
        address: int,
        size: int,
        owner: object = None,
        release: Callable[[], object] | None = None,
    ) -> Block: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Allocation:
    def __new__(cls, size: int, alignment: int) -> Allocation: ...
    @property
    def address(self) -> int: ...

def owner_of(block: Block) -> object: ...
def new_block(size: int, alignment: int) -> Block: ...
