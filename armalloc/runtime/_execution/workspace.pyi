from collections.abc import Callable
from typing import final

from armalloc._pool import PlannedPool
from armalloc.runtime._execution.arguments import Request
from armalloc.runtime._execution.calls import Calls
from armalloc.runtime._execution.engine import Memory
from armalloc.runtime._execution.importer import Importer
from armalloc.runtime._execution.ports import Shapes
from armalloc.runtime._program.program import Program, Segment

RECENT_SHAPES: int

@final
class Workspace(PlannedPool):
    def __new__(
        cls,
        program: Program,
        importers: dict[bool, Importer],
        number: int,
        new_calls: Callable[[Segment], Calls],
    ) -> Workspace: ...
    @property
    def bytes_copied(self) -> int: ...
    @property
    def needs_layer_lock(self) -> bool: ...
    @property
    def state(self) -> object: ...
    def occupy(self, memories: dict[int, Memory]) -> None: ...
    def vacate(self) -> None: ...

def last_use(shapes: Shapes, /) -> int: ...
def run_in(workspace: Workspace, request: Request, /) -> None: ...
