"""The recorded lifetimes of one group and its clones."""

import threading
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from armalloc._planned.pool_hold import Versioned
from armalloc._tensor_info import TensorInfo
from armalloc.planning import Trace

_versions = count(1)


class Life(NamedTuple):
    info: TensorInfo
    alignment: int
    name: str | None
    lower: int
    upper: int | None = None  # until the life ends
    fixed: int = -1  # an offset, or -1 to let the planner choose


class Lifetimes(Versioned):
    """Lives in the order they began. Time advances by one with each beginning."""

    def __init__(self, number: int = 0) -> None:
        self.number, self.version = number, next(_versions)
        self.lives: list[Life] = []
        self.retired = False
        self._clock = 0
        # The version is renewed before each change, so that Ctrl-C cannot leave a change unmarked.
        self._lock = threading.RLock()

    def begin(self, info: TensorInfo, alignment: int, name: str | None) -> int:
        """Return the index of a new life."""
        with self._lock:
            self.version = next(_versions)
            self._clock += 1
            self.lives.append(Life(info, alignment, name, self._clock - 1))
            return len(self.lives) - 1

    def end(self, index: int) -> None:
        with self._lock:
            self.version = next(_versions)
            self.lives[index] = self.lives[index]._replace(upper=self._clock)

    def fill(self, lives: list[Life]) -> None:
        """Take whole lives, in place of recording them."""
        with self._lock:
            self.version = next(_versions)
            self._clock = max((life.upper or 0 for life in lives), default=0)
            self.lives.extend(lives)

    def retire(self) -> None:
        with self._lock:
            self.version = next(_versions)
            self.retired = True

    def snapshot(self) -> tuple[int, tuple[Life, ...]]:
        with self._lock:
            return self.version, tuple(self.lives)


def trace_of(lives: Sequence[Life], least_alignment: int = 1) -> Trace:
    """The lives as a Trace. One that never ended lasts to the end."""
    end = max([life.lower + 1 if life.upper is None else life.upper for life in lives], default=0)
    ids: dict[str, None] = {}
    for index, life in enumerate(lives):
        label = str(index) if life.name is None else life.name
        while label in ids:
            label = f"{label}#{index}"
        ids[label] = None
    return Trace(
        lower=[life.lower for life in lives],
        upper=[end if life.upper is None else life.upper for life in lives],
        size=[life.info.nbytes for life in lives],
        alignment=[
            max(life.alignment, life.info.dtype.alignment, least_alignment) for life in lives
        ],
        ids=list(ids),
        fixed=[life.fixed for life in lives],
    )
