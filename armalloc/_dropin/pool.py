"""The methods that the two drop-in pools share."""

import os
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from armalloc._checks import Uncopyable, checked_bytes
from armalloc._dropin.core import MAX_SIZE, Core
from armalloc._dropin.one_pass import Pass
from armalloc._native.finalizer import finalizer
from armalloc.errors import ArmallocError, StateError

if TYPE_CHECKING:
    from armalloc._dropin.replay import Replayer
    from armalloc.planning import Trace

# A child that was forked in the middle of another thread's import would wait for it for ever.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire,
    after_in_parent=_importing.release,
    after_in_child=_importing._at_fork_reinit,  # type: ignore[attr-defined]
)


@dataclass(frozen=True)
class PoolStats:
    """A drop-in pool's state, and its counts since it was made.

    Attributes:
        active_bytes, active_blocks: live, which means asked for and not yet freed.
        managed_bytes: held, which means taken from the system or the device, live or not.
        waiting_bytes: freed, but a queue or a map may still touch them.
        peak_active_bytes, peak_managed_bytes: the most that was live, and held.
        regions: the driver's buffers; in ordinary pages, unbroken ranges of addresses.
        largest_hole: the bytes of the largest idle block.
        allocations, hits: all requests, and those for which the pool did not grow.
        driver_calls: times that it grew, plus the sub-buffers that it made.
        replayed, missed: allocations in `planned()` passes that came as planned, and that did not.
        plans: times that the planner ran.
    """

    active_bytes: int
    active_blocks: int
    managed_bytes: int
    waiting_bytes: int
    peak_active_bytes: int
    peak_managed_bytes: int
    regions: int
    largest_hole: int
    allocations: int
    hits: int
    driver_calls: int
    replayed: int
    missed: int
    plans: int


@dataclass(frozen=True)
class LiveBlock:
    """A live block's ``size`` in bytes, and its ``origin`` as "file:line in function"."""

    size: int
    origin: str


def checked_bound(value: int | str | None, what: str) -> int:
    return MAX_SIZE if value is None else min(checked_bytes(value, what), MAX_SIZE)


class DropInPool(Uncopyable):
    _started: Core | None = None
    _replaying: "Replayer | None" = None

    def _start(self, core: Core) -> None:
        if self._started is not None:
            raise StateError("this pool is already set up; make a new one")
        self._started = core

    @property
    def _core(self) -> Core:
        if self._started is None:
            raise StateError("this pool is not set up; call Pool.__init__ from the subclass")
        return self._started

    @property
    def _replayer(self) -> "Replayer":
        """Made at its first use, since the planner takes megabytes to import."""
        replayer = self._replaying
        if replayer is None:
            with _importing:
                from armalloc._dropin.replay import Replayer

            replayer = vars(self).setdefault("_replaying", Replayer(self._core))
        return replayer

    @finalizer
    def __del__(self) -> None:
        # Blocks that outlive the pool should keep only their own memory.
        if self._started is not None:
            self._started.stop_holding()

    def __repr__(self) -> str:
        name = f"{type(self).__module__}.{type(self).__name__}"
        if self._started is None:
            return f"<{name}, not set up>"
        return f"<{name}: {self.active_bytes:,} bytes live, {self.managed_bytes:,} held>"

    @property
    def active_bytes(self) -> int:
        """Bytes asked for and not yet freed."""
        return self._core.count()["active_bytes"]

    @property
    def managed_bytes(self) -> int:
        """Bytes taken from the system or the device, whether live or idle."""
        return self._core.count()["managed_bytes"]

    @property
    def trace(self) -> "Trace | None":
        """The temporaries of the last `planned()` pass that got a plan; None before the first."""
        return self._replayer.trace

    def planned(self) -> Pass:
        """Mark one pass of a loop, with ``with pool.planned():`` or as a function's decorator.

        The first pass is recorded and planned, and the pool is trimmed. Later passes find their
        temporaries at the planned places, for as long as they allocate and free in the same way.
        Up to eight different passes are replayed, in any order; a new one is planned once it
        recurs. The ordinary heap serves everything else: a pass from its first difference on,
        blocks that outlive their pass, other threads, and every block of a pool with a ``limit``.

        In a generator or a coroutine use ``with``, since its body runs after the call.
        """
        return self._replayer.one_pass()

    def trim(self) -> int:
        """Give idle memory back to the system or the device, and return its bytes.

        A driver's region goes back only when it has no live block. A plan is kept.
        """
        return self._core.trim()

    def stats(self) -> PoolStats:
        """Bytes live and held, their peaks, and other counts: see `PoolStats`.

        This walks every block. `active_bytes` and `managed_bytes` are cheaper.
        """
        counts = self._core.count() | self._core.inspect_heap()
        counts["hits"] = counts["allocations"] - counts["growths"]
        counts["plans"] = self._replaying.plans if self._replaying else 0
        return PoolStats(**{name: counts[name] for name in PoolStats.__dataclass_fields__})

    def live_blocks(self) -> list[LiveBlock]:
        """Each live block and where it was allocated, oldest first. Needs ``debug=True``."""
        debug_info = self._core.debug_info
        if debug_info is None:
            raise StateError("this pool keeps no origins; make it with debug=True")
        return [LiveBlock(*entry) for entry in debug_info.live.copy().values()]

    def _inspect_guards(self) -> None:
        """Report every live block that was overrun."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise `ArmallocError` for a double free or damaged metadata.

        With ``debug=True`` it also raises for each block that was overrun, and names its line.
        """
        core = self._core
        core.inspect_heap()
        faults = []
        if core.debug_info is not None:
            self._inspect_guards()
            faults = core.debug_info.take_overruns()
        if bad_frees := core.count()["bad_frees"]:
            faults.append(f"{bad_frees} frees named no live block, and were ignored")
        if faults:
            raise ArmallocError("; ".join(faults))
