from typing import Any, final

from armalloc._group import MemoryGroup
from armalloc._pool import Pool
from armalloc._storage import MappableView
from armalloc.runtime._arguments import Argument
from armalloc.runtime._engine import Engine
from armalloc.runtime._importer import Importer
from armalloc.runtime._network import Value
from armalloc.runtime._schedule import Schedule

QUEUE_SLOT: int

@final
class Workspace(Pool):
    def __new__(
        cls, engine: Engine, importer: Importer, schedule: Schedule, queue: Any
    ) -> Workspace: ...
    @property
    def bytes_copied(self) -> int: ...
    @property
    def needs_layer_lock(self) -> bool: ...
    def occupy(self, group: MemoryGroup, constants: dict[Value, MappableView]) -> None: ...
    def vacate(self) -> None: ...

def run_in(workspace: Workspace, arguments: list[Argument], /) -> None: ...
