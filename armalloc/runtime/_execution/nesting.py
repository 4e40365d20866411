"""Waits from within a GpuAcc layer. It keeps other runs out of theirs, so must not wait for one."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from armalloc._checks import checked_timeout
from armalloc.errors import PoolTimeoutError, StateError
from armalloc.runtime._execution.workspace import Workspace

T = TypeVar("T")
_DEADLOCK_CHECK_SECONDS = 0.01


def within_layer(
    attempt: Callable[[float], T],
    timeout: float | None,
    workspaces: Sequence[Workspace],
    state: object,
) -> T:
    """Return `attempt(seconds)`, which waits that long for `state` or one of `workspaces`."""
    deadline, pause = time.monotonic() + checked_timeout(timeout), 0.0
    while True:
        try:
            return attempt(pause)
        except PoolTimeoutError:
            stuck = [each for each in workspaces if each.needs_layer_lock]
            has_state = state is not None and any(each.state is state for each in stuck)
            if has_state or len(stuck) == len(workspaces):
                raise StateError(
                    f"{'the state' if has_state else 'every pool'} is held by a run that waits "
                    "for this layer to end, so this would wait for ever; use more "
                    f"{'states' if has_state else 'pools'}"
                ) from None
            if time.monotonic() >= deadline:
                raise
            pause = _DEADLOCK_CHECK_SECONDS
