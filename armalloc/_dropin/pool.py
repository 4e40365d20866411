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
    """A drop-in pool's state, and its counts since it was made."""

    active_bytes: int  # live: asked for and not yet freed
    active_blocks: int
    managed_bytes: int  # held: taken from the system or the device
    waiting_bytes: int  # freed, but a queue or a map may still touch them
    peak_active_bytes: int
    peak_managed_bytes: int
    regions: int
    largest_hole: int
    allocations: int
    hits: int  # allocations served from memory that was already held
    driver_calls: int  # times that it took more memory, and sub-buffers made
    replayed: int  # temporaries that came as a plan foresaw
    missed: int  # allocations of later passes that the heap had to serve instead
    plans: int


@dataclass(frozen=True)
class LiveBlock:
    """A block of a pool made with ``debug=True``."""

    size: int
    origin: str  # "file:line in function"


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
        """Bytes held, live or not."""
        return self._core.count()["managed_bytes"]

    @property
    def trace(self) -> "Trace | None":
        """The temporaries of the pass that was last planned; None before the first."""
        return self._replayer.trace

    def planned(self) -> Pass:
        """Mark one pass of a loop. The first is recorded and planned; later ones replay the plan.

        Up to eight different passes are replayed, and the heap serves any other. Only the calling
        thread's allocations belong to the pass.
        """
        return self._replayer.one_pass()

    def trim(self) -> int:
        """Give back all idle memory that can be, and return its bytes."""
        return self._core.trim()

    def stats(self) -> PoolStats:
        """The counters. This walks every block."""
        counts = self._core.count() | self._core.census()
        counts["hits"] = counts["allocations"] - counts["growths"]
        counts["plans"] = self._replaying.plans if self._replaying else 0
        return PoolStats(**{name: counts[name] for name in PoolStats.__dataclass_fields__})

    def live_blocks(self) -> list[LiveBlock]:
        """Each live block and where it was allocated, oldest first. Needs ``debug=True``."""
        ledger = self._core.ledger
        if ledger is None:
            raise StateError("this pool keeps no origins; make it with debug=True")
        return [LiveBlock(*entry) for entry in ledger.live.copy().values()]

    def _inspect_guards(self) -> None:
        """Tell the ledger of every live block that was overrun."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise `ArmallocError` for damaged books, a double free or, in debug mode, an overrun."""
        core = self._core
        core.census()
        faults = []
        if core.ledger is not None:
            self._inspect_guards()
            faults = core.ledger.take_overruns()
        if bad_frees := core.count()["bad_frees"]:
            faults.append(f"{bad_frees} frees named no live block, and were ignored")
        if faults:
            raise ArmallocError("; ".join(faults))
