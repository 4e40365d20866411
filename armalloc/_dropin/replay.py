"""Decides which passes of a loop are worth a plan, and when a plan is no longer."""

import contextvars
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from armalloc._dropin.core import MOST_TAPES, Core
from armalloc._dropin.layout import Recording, lay_out
from armalloc._dropin.one_pass import Pass
from armalloc.planning import Trace

PASSES_TO_PAY = 8  # a plan that is replayed this often was worth making
PASSES_TO_DROP = 32  # so many passes in a row that match no tape end the plan
PASSES_TO_FORGET = 256  # a planned tape that is away for so long stops sizing the arenas


@dataclass
class Sightings:
    last: int  # the number of the pass
    count: int = 0


class Replayer:
    """Plans the first pass, and later any tape that has come `_patience` times."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.trace: Trace | None = None
        self.plans = 0
        self.enabled = True
        self._turn = threading.Lock()  # held through a pass; guards the rest
        self._passes = 0
        self._planned: dict[bytes, Sightings] = {}  # in the core's order
        self._unplanned: dict[bytes, Sightings] = {}  # the latest few, oldest first
        self._patience = 1
        self._replays = 0  # since the last plan
        self._strays = 0  # passes since the last replay
        self._arena_bytes = 0

    def one_pass(self, scope: AbstractContextManager[object] | None = None) -> Pass:
        return Pass(self.core, self._turn, self._review, scope)

    def _review(self, outcome: int | bytes) -> None:
        if not self.enabled:
            return
        self._passes += 1
        if isinstance(outcome, int):
            self._note_replay(outcome)
        elif outcome:
            self._note_stray(outcome)
        elif self.trace is None:
            self.trace = Trace([], [], [])

    def _note_replay(self, number: int) -> None:
        sightings = list(self._planned.values())
        sightings[number].last = self._passes
        self._replays, self._strays = self._replays + 1, 0
        if self._replays >= PASSES_TO_PAY:
            self._patience = 2
        if min(each.last for each in sightings) < self._passes - PASSES_TO_FORGET:
            self._plan(self._planned_within(PASSES_TO_FORGET // 2))

    def _note_stray(self, tape: bytes) -> None:
        seen = self._unplanned.pop(tape, Sightings(self._passes))
        previous = seen.last
        self._unplanned[tape] = Sightings(self._passes, seen.count + 1)
        if len(self._unplanned) > 2 * MOST_TAPES:
            del self._unplanned[next(iter(self._unplanned))]
        self._strays += 1

        kept = self._planned_within(PASSES_TO_DROP)
        if seen.count + 1 >= self._patience and len(kept) < MOST_TAPES:
            # Those that came since this one last did probably take turns with it.
            due = [
                (other, each)
                for other, each in self._unplanned.items()
                if each.last >= previous or each.count > 1
            ]
            self._patience *= 2
            self._plan(self._planned | kept | dict(due[len(kept) - MOST_TAPES :]))
        elif self._strays == PASSES_TO_DROP and self._planned:
            self.core.drop_plan()
            self._planned = {}
            if self._arena_bytes and self.core.has_room_for(self._arena_bytes):
                self.core.trim()

    def _planned_within(self, passes: int) -> dict[bytes, Sightings]:
        oldest = self._passes - passes
        return {tape: each for tape, each in self._planned.items() if each.last >= oldest}

    def _plan(self, candidates: dict[bytes, Sightings]) -> None:
        latest = sorted(candidates.items(), key=lambda item: item[1].last)[-MOST_TAPES:]
        # Whatever interrupts this, the core and `_planned` never disagree on a tape's number.
        self.core.drop_plan()
        self._planned = dict(latest)
        self._replays = self._strays = 0
        for tape in self._planned:
            self._unplanned.pop(tape, None)
        # In an empty context, so that the planner's own arrays come from no pool. Without memory
        # for them, the loop runs as on a plain pool.
        with suppress(MemoryError):
            contextvars.Context().run(self._adopt)

    def _adopt(self) -> None:
        core, counts = self.core, self.core.count()
        recordings = [Recording(tape, core) for tape in self._planned]
        results = int(recordings[-1].size[recordings[-1].lasting].sum())
        others = max(counts["active_bytes"] - results, 0)
        layout = lay_out(recordings, core, counts["peak_managed_bytes"] - others)
        self.trace, self._arena_bytes = recordings[-1].trace, sum(layout.arena_sizes)
        self.plans += len(self.trace) > 0
        if self._arena_bytes and core.has_room_for(self._arena_bytes):
            core.clear_for_arenas()
        core.adopt_plan(*layout)
