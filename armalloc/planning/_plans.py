"""What the planners return."""

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from armalloc.planning._trace import Column, Trace, frozen

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Progress:
    """A search so far: its smallest plan and the peak live bytes, after ``elapsed`` seconds."""

    size: int
    lower_bound: int
    elapsed: float


@dataclass(frozen=True, eq=False, repr=False)
class _Result:
    trace: Trace

    def _freeze(self, *columns: str) -> None:
        vars(self).update({name: frozen(getattr(self, name)) for name in columns})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False, repr=False)
class Plan(_Result):
    """An offset for each buffer of ``trace``. ``optimal`` is true only where it is proven."""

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
        """Write the trace and its offsets as CSV."""
        from armalloc.planning._formats import csv_writer

        csv_writer.write_plan(self, path)

    def plot(
        self, path: str | os.PathLike[str] | None = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Draw time against address, on ``ax`` if given, and save it if given a ``path``."""
        from armalloc.planning._display import plot

        return plot.plot_plan(self, path, ax)


@dataclass(frozen=True, eq=False, repr=False)
class BlobPlan(_Result):
    """A blob for each buffer of ``trace``. A blob holds one live buffer at a time.

    ``sizes`` and ``alignments`` describe the blobs, largest first, and ``blob_of`` indexes them.
    ``lower_bound`` is the sum, over k, of the largest k-th largest live buffer.
    """

    blob_of: Column
    sizes: Column
    alignments: Column
    lower_bound: int

    def __post_init__(self) -> None:
        self._freeze("blob_of", "sizes", "alignments")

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
        """Write the trace and its blobs as CSV."""
        from armalloc.planning._formats import csv_writer

        csv_writer.write_blob_plan(self, path)
