"""The memory of a loaded network: its constants, its states, and pools that come and go."""

import itertools
import traceback
import weakref
from collections.abc import Callable

from armalloc._planned.group import MemoryGroup
from armalloc._pool import PlannedPool
from armalloc._tensor_info import TensorInfo
from armalloc.errors import StateError
from armalloc.runtime._backends.base import Backends, Memory
from armalloc.runtime._checks import Checks
from armalloc.runtime._compile.program import Program
from armalloc.runtime._context import Context
from armalloc.runtime._imports import Imports
from armalloc.runtime._mutex import Mutex
from armalloc.runtime._ports import ShapeCache
from armalloc.runtime._state import State


class NetworkMemory:
    """The pools are those of the inter-layer manager, on the device if there is one.

    Any thread may call it.
    """

    def __init__(
        self,
        program: Program,
        backends: Backends,
        cache: ShapeCache,
        imports: Imports,
        checks: Checks,
    ) -> None:
        self._program, self._backends, self._cache = program, backends, cache
        self._imports, self._checks = imports, checks
        self.backend = backends.main
        self.manager = manager = self.backend.memory_manager
        inter_layer = manager.inter_layer_manager
        manager.inter_layer_group = MemoryGroup.from_trace(inter_layer, program.slots.trace)
        manager.finalize()
        self.pools = inter_layer.pool_manager
        self.contexts: dict[PlannedPool, Context] = {}  # each made in its pool's first run
        self._queues = itertools.cycle(self.backend.queues)
        self._mutex = Mutex("the network's memory")  # to take it, or to free it
        self._constants: dict[int, Memory] = {}  # by slot
        self._states: list[weakref.ref[State]] = []
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise StateError("the network is closed; load it again")

    def place_constants(self) -> None:
        for slot, data in self._program.slots.constants.items():
            self._constants[slot.number] = self._backends[slot.on_device].new_constant(data)

    def new_state(self) -> State:
        return self._mutex.call(None, self._new_state)

    def take_pools(self, timeout: float | None) -> None:
        self._mutex.call(timeout, self._take_pools)

    def free(self, clear_imports: Callable[[], None] | None) -> bool:
        """Free the pools. Passing `clear_imports` closes the network permanently.

        Returns false, and frees nothing, while a run is in progress.
        """
        return self._mutex.call(None, self._free, clear_imports)

    def new_context(self, pool: PlannedPool) -> Context:
        """For the run that holds `pool`."""
        fixed, slots = dict(self._constants), self._program.slots.pool
        if slots:
            group = self.manager.inter_layer_group._hold
            placement = group.lifetime_manager._placements()[group.lifetimes.number]
            for slot, index, at in zip(slots, placement.region_of, placement.offsets, strict=True):
                view = pool.regions[index]._view(at, TensorInfo(slot.info.nbytes, "u1"))
                fixed[slot.number] = self.backend.memory_in(view)
        self.contexts[pool] = Context(
            self._program, self._backends, next(self._queues), fixed, self._imports, self._checks
        )
        return self.contexts[pool]

    def _new_state(self) -> State:
        self.require_open()
        try:
            state = State(self._program, self._backends)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold memory
            raise
        self._states = [*(kept for kept in self._states if kept() is not None), weakref.ref(state)]
        return state

    def _take_pools(self) -> None:
        self.require_open()
        if self.pools.num_pools:  # another thread was first
            return
        self._drop_contexts()  # Ctrl-C may have cut `_free` short
        try:
            for manager in self.manager._managers:
                if not manager.pool_manager.num_pools:
                    manager.populate(self.manager.allocator, self.manager.num_pools)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold regions
            self._free(None)
            raise

    def _drop_contexts(self) -> None:
        self._cache.unbind()
        self.contexts.clear()
        self._queues = itertools.cycle(self.backend.queues)

    def _free(self, clear_imports: Callable[[], None] | None) -> bool:
        try:
            self.pools.clear_pools()
        except StateError:
            return False
        if clear_imports is not None:
            self.closed = True  # first, so that no failure leaves it half open
        self._drop_contexts()
        if clear_imports is not None:
            self._constants.clear()
            for reference in self._states:
                if (state := reference()) is not None:
                    state._close()
            clear_imports()
        self.manager.intra_layer_manager.clear()
        self.backend.await_releases()
        return True
