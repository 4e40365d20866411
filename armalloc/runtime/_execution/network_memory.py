"""The memory of a loaded network: its constants, its states, and pools that come and go."""

import traceback
import weakref
from collections.abc import Callable, Mapping

from armalloc._pool import PoolManager
from armalloc.errors import StateError
from armalloc.runtime._execution.engine import Engine, Memory
from armalloc.runtime._execution.state import State
from armalloc.runtime._execution.turns import Turns
from armalloc.runtime._execution.workspace import Workspace
from armalloc.runtime._program.program import Program


class NetworkMemory:
    """The pools are those of the device, if there is one. Any thread may call it."""

    def __init__(
        self, program: Program, engines: Mapping[bool, Engine], workspaces: list[Workspace]
    ) -> None:
        self._program, self._engines, self._workspaces = program, engines, workspaces
        self._engine = engines[max(engines)]
        self.manager = manager = self._engine.memory_manager
        self._tensors = program.homes.pool_plan.record(manager.inter_layer_group)
        manager.finalize()
        self._clones = [
            manager.inter_layer_group.clone(self._engine.queue(number))
            for number in range(1, manager.num_pools)
        ]
        self.lender = PoolManager()  # has the workspaces while they have memory
        self._turns = Turns("the network's memory")  # to take it, or to free it
        self._constants: dict[int, Memory] = {}  # by home
        self._states: list[weakref.ref[State]] = []
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise StateError("the network is closed; load it again")

    def place_constants(self) -> None:
        for home, data in self._program.constants:
            self._constants[home.number] = self._engines[home.on_device].new_constant(data)

    def new_state(self) -> State:
        return self._turns.take(None, self._new_state)

    def take_pools(self, timeout: float | None) -> None:
        self._turns.take(timeout, self._take_pools)

    def free_pools(self) -> None:
        self._turns.take(None, self._free, None)

    def close(self, let_imports_go: Callable[[], None]) -> None:
        self._turns.take(None, self._free, let_imports_go)

    def close_if_idle(self, let_imports_go: Callable[[], None]) -> bool:
        """False, with nothing freed, while a run is in progress."""
        return self._turns.take(None, self._free_if_idle, let_imports_go)

    def _new_state(self) -> State:
        self.require_open()
        try:
            state = State(self._program, self._engines, self._workspaces)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold memory
            raise
        self._states = [*(kept for kept in self._states if kept() is not None), weakref.ref(state)]
        return state

    def _take_pools(self) -> None:
        self.require_open()
        if self.lender.num_pools:  # another thread was first
            return
        try:
            self._occupy_workspaces()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views
            self._free_if_idle(None)  # Ctrl-C may strike once another thread has a pool
            raise

    def _occupy_workspaces(self) -> None:
        groups = [self.manager.inter_layer_group, *self._clones]
        for group in groups:  # Ctrl-C may have cut `_free` short
            group.release()
        self.manager.acquire()
        for clone in self._clones:
            clone.acquire()
        for workspace, group in zip(self._workspaces, groups, strict=True):
            pool = {
                home.number: self._engine.memory_in(group[tensor]._view())
                for home, tensor in zip(self._program.homes.pool, self._tensors, strict=True)
            }
            workspace.occupy(pool | self._constants)
        self.lender._register(list(self._workspaces))

    def _free(self, let_imports_go: Callable[[], None] | None) -> None:
        if not self._free_if_idle(let_imports_go):
            raise StateError("a run is in progress; wait for it before freeing memory")

    def _free_if_idle(self, let_imports_go: Callable[[], None] | None) -> bool:
        """With `let_imports_go`, it is for good."""
        try:
            self.lender.clear_pools()
        except StateError:
            return False
        if let_imports_go is not None:
            self.closed = True  # first, so that no failure leaves it half open
        for workspace in self._workspaces:
            workspace.vacate()
        for clone in self._clones:
            clone.release()
        if let_imports_go is not None:
            self._constants.clear()
            for reference in self._states:
                if (state := reference()) is not None:
                    state._memories = None
            let_imports_go()
        self.manager.release()
        self._engine.settle()
        return True
