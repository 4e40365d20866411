"""Keeps the source of `map` from overwriting an input that a run is still reading.

Only a later frame can show that the source uses a buffer again, and by then it has been refilled.
So the first frames are protected, and after them each input whose memory has come twice.
"""

import mmap
from collections import deque
from collections.abc import Callable, Hashable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.memory._host_bytes import HostBytes
from armalloc.runtime._arguments import Argument, Request, owner_of
from armalloc.runtime._backends.host_copy import copy_array

# A copy of more could exhaust memory, as when tiles read a mapped file.
_LARGEST_COPY = 128 << 20
# These own a whole buffer. Any other owner, such as a DLPack capsule, may stand for a part of one.
_WHOLE_BUFFERS = np.ndarray, mmap.mmap, bytes, bytearray, HostBytes


class Overwritten(Exception):
    """An input was refilled while a run read it, so the runs in flight cannot be trusted."""


class _Input(NamedTuple):
    name: str
    space: Hashable
    low: int
    high: int
    owner: object  # of its bytes. It is kept, so that no new array gets their address
    is_part: bool  # whether the source may refill it along with the rest of its owner
    hides_buffer: bool  # whether `owner` may be new for each part of one buffer

    def overlaps(self, other: "_Input") -> bool:
        return max(self.low, other.low) < min(self.high, other.high) and self.space == other.space

    def shares_buffer(self, other: "_Input") -> bool:
        is_neighbour = self.low == other.high or self.high == other.low
        is_same = self.owner is other.owner or (self.hides_buffer and is_neighbour)
        return (self.is_part and is_same) or self.overlaps(other)


class RefillGuard:
    """Watches one stream, of which `depth` frames may be in flight while the next is made."""

    def __init__(
        self,
        depth: int,
        new_array: Callable[[TensorInfo], NDArray[Any]],
        report: Callable[[str], None],
    ) -> None:
        self._depth, self._new_array, self._report = depth, new_array, report
        # The last frames, oldest first: their inputs, and the names of those that were not copied.
        self._recent: deque[tuple[list[_Input], set[str]]] = deque(maxlen=depth)
        self._reused: set[str] = set()

    def protect(self, request: Request, unfinished: list[bool]) -> bool:
        """Copy the inputs that are at risk. If one cannot be, return false: wait for its run.

        `unfinished` tells which of the last runs were under way when this frame was asked for.
        """
        arguments = request.inputs
        inputs = [_describe(argument) for argument in arguments]
        for age, (earlier, in_place) in enumerate(reversed(self._recent), 1):
            for new, old in product(inputs, earlier):
                if not new.shares_buffer(old):
                    continue
                is_read = old.name in in_place and age <= len(unfinished) and unfinished[-age]
                if is_read and new.overlaps(old):
                    raise Overwritten(
                        f"input {new.name!r} came in memory that an earlier run was still reading, "
                        "and may have overwritten it; give map() a new array for each frame, a "
                        f"ring of at least {self._depth + 1} buffers, or the frames as a list"
                    )
                self._note_reused(old.name)
                self._note_reused(new.name)
        is_early = len(self._recent) < self._depth
        at_risk = [each for each in arguments if is_early or each.port.name in self._reused]
        can_copy = all(
            each.array is not None and each.array.nbytes <= _LARGEST_COPY for each in at_risk
        )
        copied = {each.port.name: each for each in at_risk if can_copy}
        for name, argument in copied.items():
            assert argument.array is not None
            copy_array(copy := self._new_array(argument.port.info), argument.array)
            request.use_copy(name, copy)
        self._recent.append((inputs, {each.name for each in inputs} - copied.keys()))
        return can_copy

    def _note_reused(self, name: str) -> None:
        if name not in self._reused:
            self._reused.add(name)
            self._report(
                f"map() copies input {name!r}, or waits for its run, since frames share its "
                f"buffer; give it a ring of at least {self._depth + 1}, or the frames as a list"
            )


def _describe(argument: Argument) -> _Input:
    port, adapter = argument.port, argument.adapter
    if argument.array is not None:
        owner = owner_of(argument.array)
    else:  # a pyopencl Array has a buffer, and a dma-buf is its own
        owner = getattr(getattr(adapter, "array", None), "base_data", adapter)
    is_part = argument.key not in port.imports  # an import is a buffer of its own
    hides_buffer = argument.array is not None and not isinstance(owner, _WHOLE_BUFFERS)
    return _Input(
        port.name, argument.space, argument.low, argument.high, owner, is_part, hides_buffer
    )
