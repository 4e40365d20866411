"""Decides which passes of a loop are worth a plan, and when to drop a plan."""

import contextvars
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from armalloc._dropin.core import MAX_SIZE, Core
from armalloc._dropin.layout import Allocations, Layout, lay_out
from armalloc._dropin.one_pass import MOST_LOGS, Pass, adopt_plan
from armalloc.planning import Trace
from armalloc.planning._trace import MAX_BUFFERS

PASSES_TO_PAY = 8  # a plan that is replayed this often was worth making
PASSES_TO_DROP = 32  # so many passes in a row that match no log end the plan
PASSES_TO_FORGET = 256  # a planned log that is away for so long stops sizing the arenas
MOST_PINS = 2  # once survivors have pinned regions in so many passes, plans have no arenas

NO_PLAN = Layout([], [], 0)
NO_TEMPORARIES = contextvars.Context().run(Trace, [], [], [])  # its arrays belong to no pool


@dataclass
class Occurrences:
    last: int  # the number of the pass
    count: int = 0


class Replayer:
    """Plans the first pass, and later any log that has come `_repeats_needed` times."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.trace: Trace | None = None
        self.plans = 0
        self.enabled = True
        self._mutex = threading.Lock()  # held through a pass; guards the rest
        self._passes = 0
        self._planned: dict[bytes, Occurrences] = {}  # in the core's order
        self._unplanned: dict[bytes, Occurrences] = {}  # the latest few, oldest first
        self._repeats_needed = 1
        self._replays = 0  # since the last plan
        self._misses = 0  # passes since the last replay
        self._layout = NO_PLAN  # the core's
        self._pins = self._blocks_at_pin = 0
        self._survivors: set[tuple[int, int]] = set()  # the position and size of each that pinned

    def one_pass(self, scope: AbstractContextManager[object] | None = None) -> Pass:
        return Pass(self.core, self._mutex, self._review, scope)

    def _review(self, outcome: int | bytes) -> None:
        if not self.enabled:
            return
        self._passes += 1
        if isinstance(outcome, int):
            self._note_replay(outcome)
        elif outcome:
            if self._layout.arena_sizes:
                without_pools(self._note_survivors, outcome)
            self._note_miss(outcome)
        elif self.trace is None:
            self.trace = NO_TEMPORARIES

    def _note_replay(self, number: int) -> None:
        occurrences = list(self._planned.values())
        occurrences[number].last = self._passes
        self._replays, self._misses = self._replays + 1, 0
        if self._replays >= PASSES_TO_PAY:
            self._repeats_needed = 2
        if min(each.last for each in occurrences) < self._passes - PASSES_TO_FORGET:
            self._plan(self._planned_within(PASSES_TO_FORGET // 2))

    def _note_miss(self, log: bytes) -> None:
        seen = self._unplanned.pop(log, Occurrences(self._passes))
        previous = seen.last
        self._unplanned[log] = Occurrences(self._passes, seen.count + 1)
        if len(self._unplanned) > 2 * MOST_LOGS:
            del self._unplanned[next(iter(self._unplanned))]
        self._misses += 1

        kept = self._planned_within(PASSES_TO_DROP)
        if seen.count + 1 >= self._repeats_needed and len(kept) < MOST_LOGS:
            # Those that came since this one last did probably alternate with it.
            due = [
                (other, each)
                for other, each in self._unplanned.items()
                if each.last >= previous or each.count > 1
            ]
            self._repeats_needed *= 2
            self._plan(self._planned | dict(due[len(kept) - MOST_LOGS :]))
        elif self._misses == PASSES_TO_DROP and self._planned:
            had_arenas = bool(self._layout.arena_sizes)
            self._adopt(NO_PLAN)
            self._planned = {}
            if had_arenas:
                self.core.trim()

    def _note_survivors(self, log: bytes) -> None:
        """A region cannot shrink, so a block that outlives its pass pins all of it."""
        survivors = self._layout.pinning(log)
        if survivors:
            blocks = self.core.count()["active_blocks"]
            self._pins += blocks > self._blocks_at_pin  # or else the earlier ones have gone
            self._blocks_at_pin = blocks
            self._survivors |= survivors
            self._adopt(self._layout)

    def _planned_within(self, passes: int) -> dict[bytes, Occurrences]:
        oldest = self._passes - passes
        return {log: each for log, each in self._planned.items() if each.last >= oldest}

    def _plan(self, candidates: dict[bytes, Occurrences]) -> None:
        latest = sorted(candidates.items(), key=lambda item: item[1].last)[-MOST_LOGS:]
        # Whatever interrupts this, the core and `_planned` never disagree on a log's number.
        self._adopt(NO_PLAN)
        self._planned = dict(latest)
        self._replays = self._misses = 0
        for log in self._planned:
            self._unplanned.pop(log, None)
        without_pools(self._lay_out)

    def _lay_out(self) -> None:
        core, counts = self.core, self.core.count()
        passes = [Allocations(log, core) for log in self._planned]
        if sum(len(each.lower) for each in passes) > MAX_BUFFERS:
            return
        results = int(passes[-1].size[passes[-1].lasting].sum())
        others = max(counts["active_bytes"] - results, 0)
        plain_bytes = counts["peak_managed_bytes"] - others
        layout = lay_out(passes, core, plain_bytes, self._may_have_arenas)
        self.trace = passes[-1].trace
        self.plans += len(self.trace) > 0
        if layout.arena_sizes:
            core.trim()  # the arenas need less, and in other pieces
        self._adopt(layout)

    @property
    def _may_have_arenas(self) -> bool:
        # Under a limit, one block could keep a whole arena from a pass that differs, and so fail
        # where the plain pool does not.
        return self.core.supports_arenas and self.core.limit == MAX_SIZE and self._pins < MOST_PINS

    def _adopt(self, layout: Layout) -> None:
        layout.leave_to_heap(self._survivors)
        if not self._may_have_arenas:
            layout = layout.without_arenas()
        self._layout = layout
        adopt_plan(self.core, *layout)


def without_pools(step: Callable[..., None], *arguments: object) -> None:
    """Keep the planner's own arrays out of every pool. If it lacks memory, the loop goes on."""
    with suppress(MemoryError):
        contextvars.Context().run(step, *arguments)
