"""Turns the tape of a pass into a plan, and decides when planning is worth it."""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from armalloc._dropin.core import Core
from armalloc.planning import Trace, plan

PASSES_TO_PAY = 8  # a plan that is replayed this often was worth making
POOR_PASSES = 3  # a plan that serves so many passes in a row poorly gives up its arena


def staggered(offsets: NDArray[np.int64], sizes: NDArray[np.int64], step: int) -> NDArray[np.int64]:
    """Move each large block a step further up than the one below, for at most 0.2% more memory.

    Nothing moves less than what lies below it, so no two blocks come to collide.
    """
    starts = np.unique(offsets[sizes >= 256 * step])[1:]
    steps = np.minimum(starts.searchsorted(offsets, "right"), offsets.max() // (500 * step))
    moved: NDArray[np.int64] = offsets + steps * step
    return moved


class Recording:
    """A tape, as `_tape.pxd` describes it, with a place for each block that it frees."""

    def __init__(self, tape: bytes, core: Core) -> None:
        self.tape = tape
        self.events = np.frombuffer(tape, np.int64)
        frees = np.flatnonzero(self.events < 0)
        upper = frees[np.argsort(~self.events[frees])]
        lower = ~self.events[upper]
        sizes = self.events[lower] + core.guard
        alignments = np.array([core.alignment_for(size) for size in sizes.tolist()], np.int64)
        self.trace = Trace(lower, upper, sizes, alignments)

        offsets = plan(self.trace).offsets
        if core.stagger and len(offsets):
            offsets = staggered(offsets, sizes, max(core.stagger, alignments.max()))
        ends = offsets + -(-sizes // alignments) * alignments
        self.arena_of = np.full(len(self.events), -1, np.int64)
        self.offsets = np.zeros(len(self.events), np.int64)
        arena_sizes: list[int] = []
        # Blocks of different arenas cannot collide, so any cut of a plan is a plan.
        left = np.ones(len(lower), bool)
        while left.any():
            start = offsets[left].min()
            inside = left & (ends - start <= max(core.max_region_size, ends[left].min() - start))
            start -= start % alignments[inside].max()
            self.arena_of[lower[inside]] = len(arena_sizes)
            self.offsets[lower[inside]] = offsets[inside] - start
            arena_sizes.append(ends[inside].max() - start)
            left &= ~inside
        self.arena_sizes = np.array(arena_sizes, np.int64)

    def install(self, core: Core) -> bool:
        if not 0 < sum(self.arena_sizes.tolist()) <= core.limit:
            return False
        return core.adopt_plan(self.events, self.arena_of, self.offsets, self.arena_sizes)


class Replayer:
    """Plans the first pass, and later any tape that has come `_patience` times in a row."""

    def __init__(self, core: Core) -> None:
        self.recording: Recording | None = None
        self.plans = 0
        self.enabled = True
        self.core = core
        self._turn = threading.Lock()  # held through a pass; guards the rest
        self._in_force = False
        self._last_tape = b""
        self._repeats = 0
        self._patience = 1
        self._good_passes = 0
        self._poor_passes = 0

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """A pass inside another, or beside another thread's, is not a pass of its own."""
        if not self._turn.acquire(blocking=False):
            yield
            return
        core = self.core
        try:
            if self.enabled and self._in_force and self.recording and not core.has_plan:
                self._in_force = self.recording.install(core)
            before = core.count()["replayed"]
            try:
                core.begin_pass()
                yield
            finally:
                tape = core.end_pass()
            if self.enabled:
                self._review(tape, core.count()["replayed"] - before)
        finally:
            self._turn.release()

    def _review(self, tape: bytes, replayed: int) -> None:
        self._repeats = self._repeats + 1 if tape == self._last_tape else 1
        self._last_tape = tape
        known = self.recording is not None and tape == self.recording.tape
        if self._in_force and self.recording:
            if replayed * 2 >= len(self.recording.trace):
                self._good_passes += 1
                self._poor_passes = 0
            else:
                self._poor_passes += 1
            if known:
                return
            if self._poor_passes >= POOR_PASSES:
                self._in_force = False
                self.core.drop_plan()
        if self._good_passes >= PASSES_TO_PAY:
            self._patience = 2
        if self._repeats < self._patience or (self.recording and not tape):
            return

        self.core.drop_plan()
        self._in_force = False
        if not known:
            # In an empty context, so that the planner's own arrays come from no pool.
            self.recording = contextvars.Context().run(Recording, tape, self.core)
        if self.recording and len(self.recording.trace):
            self.plans += not known
            self._in_force = True
            self._patience *= 2
            self._repeats = self._good_passes = self._poor_passes = 0
        elif tape:
            self._patience *= 2
