"""Which part of an input a part of a result needs, and how an array is cut into tiles.

A tile's *core* is the part of the input that it answers for. Cores cover the array once. Its
*window* is the core and its halo: what the function is given. All ranges are half-open.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from armalloc._checks import checked_integer, round_up
from armalloc.errors import TraceError

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Reach:
    """How a function's result depends on its input, along one axis.

    Each `down` elements of the input give `up` of the result, and those depend on `halo` more on
    each side. The function must be given parts that start at a multiple of `multiple`.
    """

    halo: int = 0
    multiple: int = 1
    up: int = 1
    down: int = 1

    @cached_property
    def step(self) -> int:
        """Cores and windows start at multiples of this."""
        return math.lcm(self.multiple, self.down)

    @cached_property
    def margin(self) -> int:
        """The halo, in whole steps."""
        return round_up(self.halo, self.step)

    def scaled(self, position: int) -> int:
        """Where in the result a multiple of `step` in the input lies."""
        return position * self.up // self.down


def checked_reaches(halo: object, multiple: object = 1) -> list[Reach | None]:
    """A reach for each leading axis, from a user's arguments. None is an axis that stays whole."""
    halos = list(halo) if isinstance(halo, tuple | list) else [halo]
    multiples = list(multiple) if isinstance(multiple, tuple | list) else [multiple] * len(halos)
    if len(multiples) != len(halos):
        raise TraceError(f"multiple={multiple} needs one entry for each entry of halo={halo}")
    if all(each is None for each in halos):
        raise TraceError(
            f"halo={halo} leaves no axis to cut; say how far the function reaches, such as halo=0"
        )
    return [
        None
        if each is None
        else Reach(checked_integer(each, "halo"), checked_integer(step, "multiple", 1))
        for each, step in zip(halos, multiples, strict=True)
    ]


def halo_of(reaches: Sequence[Reach | None]) -> object:
    """The halo as a user writes it, for messages."""
    halos = tuple(reach and reach.halo for reach in reaches)
    return halos if len(halos) > 1 else halos[0]


@dataclass(frozen=True)
class Axis:
    """An axis of the inputs. Only the halo and the step of its reach matter to the cutting."""

    length: int
    reach: Reach | None  # None if it stays whole
    least: int = 1  # no window is shorter, since some functions refuse short arrays
    # Files are read and written in whole chunks. Both are in positions of the input.
    read_chunk: int = 1
    write_chunk: int = 1


class Span(NamedTuple):
    """One axis of a tile, in positions of the input. Its core runs from `start` to `stop`."""

    window_start: int
    start: int
    stop: int
    window_stop: int


class Grid:
    """The tiles of an array, numbered from 0. `core` has a multiple of each axis's step.

    With `seams`, each tile also computes the first step of the next, so that the two can be
    compared there. That step is their *seam*.
    """

    def __init__(self, axes: Sequence[Axis], core: Sequence[int], seams: bool = True) -> None:
        self.axes, self.core, self.seams = tuple(axes), tuple(core), seams
        # The last tile takes what is left over after the last whole step.
        self.counts = tuple(
            max(-(-(axis.length - axis.length % axis.reach.step) // size), 1) if axis.reach else 1
            for axis, size in zip(axes, core, strict=True)
        )
        self.count = math.prod(self.counts)
        self.halo = max((axis.reach.halo for axis in axes if axis.reach), default=0)
        # A whole cross-section of seams waits along the axis that advances slowest. So tiles go in
        # C order, unless that axis is so short that its cross-section is much of the array.
        order = [number for number, count in enumerate(self.counts) if count > 1]
        longest = max((axes[number].length for number in order), default=0)
        self._order = sorted(order, key=lambda number: axes[number].length * 4 < longest)
        self._strides = [0] * len(self.axes)
        for place, number in enumerate(self._order):
            self._strides[number] = math.prod(self.counts[n] for n in self._order[place + 1 :])

    def __repr__(self) -> str:
        return f"<Grid of {self.count:,} tiles of {self.core}>"

    def tile(self, index: int) -> list[Span]:
        """The tile's span along each axis."""
        return [
            self._span(axis, size, index // stride % count, count)
            if stride
            else Span(0, 0, axis.length, axis.length)
            for axis, size, stride, count in zip(
                self.axes, self.core, self._strides, self.counts, strict=True
            )
        ]

    def _span(self, axis: Axis, size: int, place: int, count: int) -> Span:
        assert axis.reach is not None
        step, margin = axis.reach.step, axis.reach.margin
        start = place * size
        stop = axis.length if place == count - 1 else start + size
        window_stop = min(
            max(stop + self._after(axis.reach), round_up(axis.least, step)), axis.length
        )
        window_start = max(min(start - margin, (window_stop - axis.least) // step * step), 0)
        return Span(window_start, start, stop, window_stop)

    def _after(self, reach: Reach) -> int:
        """How far a window goes on after its core."""
        if not self.seams:
            return reach.margin
        # If one slice were the edge of both tiles, a mirrored boundary would err alike in both.
        return max(reach.step + reach.margin, 2)

    def seams_of(self, index: int) -> Iterator[tuple[int, int, int]]:
        """For each seam of a tile: its axis, the other tile, and its start along that axis."""
        for number in self._order if self.seams else ():
            stride, size = self._strides[number], self.core[number]
            place = index // stride % self.counts[number]
            if place:
                yield number, index - stride, place * size
            if place + 1 < self.counts[number]:
                yield number, index + stride, (place + 1) * size

    @cached_property
    def window(self) -> tuple[int, ...]:
        """No tile's window is larger than this, along any axis."""
        sizes = []
        for axis, size, count in zip(self.axes, self.core, self.counts, strict=True):
            if axis.reach is None or count == 1:
                sizes.append(axis.length)
                continue
            step = axis.reach.step
            ragged = axis.length % step
            inner = axis.reach.margin + size + self._after(axis.reach)
            sizes.append(min(max(inner, round_up(axis.least, step)) + ragged, axis.length))
        return tuple(sizes)

    @cached_property
    def share(self) -> float:
        """The most of the array that one window covers."""
        return math.prod(n / axis.length for n, axis in zip(self.window, self.axes, strict=True))

    def waiting_positions(self, threads: int) -> int:
        """About the most positions in seams that one of their two tiles has computed."""
        if not self.seams:
            return 0
        total = 0
        for number in self._order:
            reach = self.axes[number].reach
            assert reach is not None
            face = math.prod(self.core) // self.core[number] * reach.step
            total += face * (self._strides[number] + 2 * threads)
        return total
