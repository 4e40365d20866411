"""What the planners return."""

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from armalloc._checks import checked_instance, round_up
from armalloc.planning import _exports
from armalloc.planning._trace import Column, Trace, integer_column, length_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Progress:
    """A search so far, as `plan` passes it to ``progress``.

    ``size`` is the bytes of its smallest plan after ``elapsed`` seconds, and ``lower_bound`` is the
    peak live bytes.
    """

    size: int
    lower_bound: int
    elapsed: float


@dataclass(frozen=True, eq=False, repr=False)
class _Result:
    """A plan's picture shows its ``notes`` and marks its ``spans`` of time. Neither is stored."""

    trace: Trace
    notes: ClassVar[tuple[str, ...]] = ()
    spans: ClassVar[tuple[tuple[int, int, str], ...]] = ()

    def _freeze(self, name: str, count: int | None = None) -> None:
        """Check a column of `count` integers, by default one for each buffer, and keep a copy."""
        trace = checked_instance(self.trace, Trace, "trace")
        count = len(trace) if count is None else count
        vars(self)[name] = integer_column(name, getattr(self, name), count, str)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False, repr=False)
class Plan(_Result):
    """What `plan` returns: ``offsets`` has the offset in bytes of each buffer of ``trace``.

    ``optimal`` is true only where it is proven that no plan is smaller. A plan is immutable.
    """

    offsets: Column
    optimal: bool

    def __post_init__(self) -> None:
        self._freeze("offsets")

    def __repr__(self) -> str:
        return f"<Plan of {len(self.trace):,} buffers in {self.size:,} bytes>"

    @property
    def size(self) -> int:
        """The bytes that the plan needs: the end of its highest buffer."""
        return int((self.offsets + self.trace.size).max(initial=0))

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once."""
        return self.trace.lower_bound

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace and its offsets: as a C header, a picture or CSV, by the suffix."""
        _exports.save(self, path)

    def plot(
        self, path: str | os.PathLike[str] | None = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Draw time against address, on ``ax`` if given, and save it if given a ``path``."""
        return _exports.plot(self, path, ax)


@dataclass(frozen=True, eq=False, repr=False)
class BlobPlan(_Result):
    """What `plan_blobs` returns: a blob for each buffer of ``trace``.

    A blob holds one live buffer at a time. ``sizes`` and ``alignments`` describe the blobs, largest
    first, and ``blob_of`` indexes them. ``lower_bound`` is the sum, over k, of the largest k-th
    largest live buffer.
    """

    blob_of: Column
    sizes: Column
    alignments: Column
    lower_bound: int

    def __post_init__(self) -> None:
        self._freeze("blob_of")
        self._freeze("sizes", length_of("sizes", self.sizes))
        self._freeze("alignments", len(self.sizes))

    def __repr__(self) -> str:
        return f"<BlobPlan of {len(self.sizes):,} blobs, {self.size:,} bytes in all>"

    @property
    def size(self) -> int:
        """The bytes of all blobs together."""
        return int(self.sizes.sum())

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no blob plan is smaller."""
        return self.size == self.lower_bound and not self.trace.has_gaps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace and its blobs: as a C header or CSV, by the suffix."""
        _exports.save(self, path)


def end_to_end(blobs: BlobPlan) -> Plan:
    """The offsets of the buffers when the blobs lie one after another in one arena."""
    starts, end = [], 0
    for size, alignment in zip(blobs.sizes.tolist(), blobs.alignments.tolist(), strict=True):
        starts.append(round_up(end, alignment))
        end = starts[-1] + size
    return Plan(blobs.trace, np.array(starts, np.int64)[blobs.blob_of], optimal=False)
