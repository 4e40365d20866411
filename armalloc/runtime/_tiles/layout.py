"""Which part of each value a tile has.

A *position* is an index into the stage's first input. Other values may be longer or shorter than
that, by a whole factor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from armalloc._tensor_info import TensorInfo
from armalloc._tiles.geometry import Grid, Index
from armalloc.errors import TraceError
from armalloc.runtime._ops import Sizes
from armalloc.runtime._values import Value

Ranges = list[tuple[int, int]]  # a start and a stop along each of the stage's axes
Infos = dict[Value, TensorInfo]


class Cut(NamedTuple):
    """How one axis of a value follows an axis of its stage."""

    own_axis: int
    axis: int
    scale: Fraction  # the value's elements for each position
    margin: int = 0  # so many positions at a window's inner edges are wrong


@dataclass(frozen=True, eq=False)
class Part:
    """A value of the network, and the value that stands for it in a tile."""

    whole: Value
    tile: Value
    cuts: tuple[Cut, ...]
    is_core: bool = False  # it leaves out the halo, as a reduction's input must


@dataclass(eq=False)
class Tiling:
    """How a stage is cut, at the largest shapes."""

    name: str
    planned: Grid  # the pool has room for these tiles
    threads: int
    room: int | None = None  # what the limit leaves in each pool for the layers' temporaries
    measured: Grid | None = None  # tiles whose temporaries fit that, once a run has found them
    parts: list[Part] = field(default_factory=list)
    # For each layer that has scratch: those values, and their infos given the parts'.
    scratch: list[tuple[list[Value], Callable[[Infos], list[TensorInfo]]]] = field(
        default_factory=list
    )

    def __str__(self) -> str:
        return f"{self.name} in {self.grid.count:,} tiles of {self.window}"

    @property
    def grid(self) -> Grid:
        return self.measured or self.planned

    @property
    def window(self) -> tuple[int, ...]:
        """The shape of a tile of its first input."""
        part = next(part for part in self.parts if part.cuts)
        shape = list(part.tile.info.shape)
        for own_axis, axis, scale, _ in part.cuts:
            shape[own_axis] -= int((self.planned.window[axis] - self.grid.window[axis]) * scale)
        return tuple(shape)


class Extent:
    """A whole value at one run's shape. It turns ranges of positions into that value's indices."""

    def __init__(self, info: TensorInfo, cuts: Sequence[Cut], grid: Grid) -> None:
        self.info = info
        self._cuts = [
            (own, axis, scale.numerator, scale.denominator, grid.axes[axis].length)
            for own, axis, scale, _ in cuts
        ]
        self._all = [slice(0, n) for n in info.shape[: cuts[-1].own_axis + 1 if cuts else 0]]

    def index(self, ranges: Ranges) -> Index:
        index = self._all.copy()
        for own, axis, up, down, end in self._cuts:
            start, stop = ranges[axis]
            index[own] = slice(
                start * up // down, index[own].stop if stop == end else stop * up // down
            )
        return tuple(index)

    def within(self, window: Ranges, ranges: Ranges) -> Index:
        """Where `ranges` lie in the part that `window` has."""
        pairs = zip(self.index(window), self.index(ranges), strict=True)
        return tuple([slice(of.start - at.start, of.stop - at.start) for at, of in pairs])

    def info_of(self, ranges: Ranges) -> TensorInfo:
        lengths = [each.stop - each.start for each in self.index(ranges)]
        return TensorInfo((*lengths, *self.info.shape[len(lengths) :]), self.info.dtype)


class Layout:
    """A stage's tiles at one run's shapes. Smaller inputs get fewer tiles of the same size."""

    def __init__(self, tiling: Tiling, sizes: Sizes) -> None:
        self.tiling, self.largest = tiling, (largest := tiling.grid)
        lengths = [axis.length if axis.reach is None else 1 for axis in largest.axes]
        for part in tiling.parts:
            for own, axis, scale, _ in part.cuts:
                if scale == 1 and lengths[axis] == 1:
                    lengths[axis] = sizes.info(part.whole).shape[own]
        axes = [replace(a, length=n) for a, n in zip(largest.axes, lengths, strict=True)]
        self.grid = Grid(axes, largest.core, largest.seams)
        self.broadcast: set[Part] = set()  # those that this run gives a length of 1, uncut
        self.extents = {part: self._extent(part, sizes.info(part.whole)) for part in tiling.parts}

    def ranges(self, index: int) -> tuple[Ranges, Ranges]:
        """A tile's window and its core."""
        spans = self.grid.tile(index)
        window = [(span.window_start, span.window_stop) for span in spans]
        return window, [(span.start, span.stop) for span in spans]

    def sizes(self, window: Ranges, core: Ranges) -> Sizes:
        infos = {
            part.tile: extent.info_of(core if part.is_core else window)
            for part, extent in self.extents.items()
        }
        for values, infos_for in self.tiling.scratch:
            infos.update(zip(values, infos_for(infos), strict=True))
        for value, info in infos.items():
            if info.nbytes > value.info.nbytes:
                raise TraceError(
                    f"a tile of {value.name!r} would have the shape {info.shape}, but its memory "
                    f"was planned at the largest inputs, for {value.info.shape}; no axis of a "
                    "value that is cut may be longer for smaller inputs"
                )
        return Sizes(infos, {}, ())

    def _extent(self, part: Part, info: TensorInfo) -> Extent:
        cuts = []
        for cut in part.cuts:
            axis: Any = self.grid.axes[cut.axis]
            length = info.shape[cut.own_axis]
            if self.grid.counts[cut.axis] == 1:
                continue
            if length == 1:
                self.broadcast.add(part)
            elif abs(length - axis.length * cut.scale) < axis.reach.step * cut.scale:
                cuts.append(cut)
            else:
                raise TraceError(
                    f"{part.whole.name!r} has the shape {info.shape}, but {self.tiling.name} must "
                    f"cut it with a tensor of length {axis.length:,}, and so needs a length of "
                    f"{math.floor(axis.length * cut.scale):,} along its axis {cut.own_axis}"
                )
        return Extent(info, cuts, self.grid)
