from typing import Any, final

from armalloc._planned.group import MemoryGroup
from armalloc._pool import PlannedPool
from armalloc.memory._storage import MappableView
from armalloc.runtime._backends.host import Engine
from armalloc.runtime._execution.arguments import Argument
from armalloc.runtime._execution.importer import Importer
from armalloc.runtime._execution.schedule import Schedule
from armalloc.runtime._network import Value

QUEUE_SLOT: int

@final
class Workspace(PlannedPool):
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
