"""The planning problem: when each buffer lives, and how large it is."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from armalloc.errors import TraceError
from armalloc.planning import _exports

Column = NDArray[np.int64]

MAX_BUFFERS = 10_000_000
# Any two offsets or sizes below this add up within int64, which the solvers rely on.
MAX_PLAN_BYTES = 2**62
_INT64 = range(-(2**63), 2**63)


def _frozen(column: Column) -> Column:
    """A copy whose storage is immutable, so that no flag can make it writable again."""
    return np.frombuffer(column.tobytes(), np.int64)


def integer_column(name: str, values: Any, count: int, label: Callable[[int], str]) -> Column:
    """Return `count` values as a read-only column, or name the first that is no int64."""
    if length_of(name, values) != count:
        raise _refusal(f"{name} has {len(values)} values for {count} buffers; give one for each")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "i":
        return _frozen(values.astype(np.int64, copy=False))
    integers = []
    for index, value in enumerate(values):
        try:
            integers.append(operator.index(value))
        except TypeError:
            raise _bad_row(index, label, f"{name} is {value!r}; give an integer") from None
        if integers[-1] not in _INT64:
            raise _bad_row(index, label, f"{name} does not fit in 64 bits; check its unit")
    return _frozen(np.array(integers, np.int64))


def length_of(name: str, values: Any) -> int:
    try:
        return len(values)
    except TypeError:
        raise _refusal(f"{name} must be a sequence, with one value for each buffer") from None
    except OverflowError:
        return _INT64.stop


def _refusal(message: str, index: int | None = None) -> TraceError:
    """An error whose ``index`` is the row at fault, so that a reader can add the line."""
    error = TraceError(message)
    error.index = index
    return error


def _bad_row(index: int, label: Callable[[int], str], fault: str) -> TraceError:
    return _refusal(f"buffer {label(index)!r}: {fault}", index)


def _unique_ids(ids: Sequence[object], count: int) -> tuple[str, ...]:
    if isinstance(ids, str) or length_of("ids", ids) != count:
        raise _refusal(f"ids must be a sequence of {count} names, one for each buffer")
    names = tuple(map(str, ids))
    if len(set(names)) < count:
        rows: dict[str, int] = {}
        index = next(row for row, name in enumerate(names) if rows.setdefault(name, row) != row)
        raise _bad_row(index, names.__getitem__, "its id is used twice; ids must be unique")
    return names


class Trace:
    """Buffers and their lifetimes. Each lives from its ``lower`` to just before its ``upper``.

    Times are integers in any unit, ``size`` is in bytes, and ``ids`` are unique names.
    ``alignment`` is one positive integer, or one for each buffer. ``fixed`` pins buffers to
    offsets, with -1 for those that the planner may place. ``hint`` is only carried through files.
    ``has_gaps`` says that the lifetimes overstate the real ones, so no plan claims a proof.

    A trace is immutable, and its columns are read-only int64 arrays. A bad value raises
    `TraceError`, with its row as ``index``.

        trace = Trace(lower=[0, 3, 0], upper=[3, 9, 9], size=[4, 4, 4])
        assert plan(trace).size == 8
    """

    lower: Column
    upper: Column
    size: Column
    alignment: Column
    fixed: Column
    hint: Column
    has_gaps: bool
    _ids: tuple[str, ...] | None

    def __init__(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        size: ArrayLike,
        alignment: ArrayLike = 1,
        ids: Sequence[object] | None = None,
        fixed: ArrayLike | None = None,
        *,
        hint: ArrayLike | None = None,
        has_gaps: bool = False,
    ) -> None:
        count = length_of("lower", lower)
        if count > MAX_BUFFERS:
            raise _refusal(
                f"{count:,} buffers are more than the limit of {MAX_BUFFERS:,}; split the trace"
            )
        names = None if ids is None else _unique_ids(ids, count)
        label: Callable[[int], str] = names.__getitem__ if names else str
        if isinstance(alignment, int | np.integer):
            alignment = np.full(count, alignment)
        columns = {
            "lower": lower,
            "upper": upper,
            "size": size,
            "alignment": alignment,
            "fixed": np.full(count, -1) if fixed is None else fixed,
            "hint": np.full(count, -1) if hint is None else hint,
        }
        checked = {name: integer_column(name, got, count, label) for name, got in columns.items()}
        _check_rows(checked, label)
        vars(self).clear()
        vars(self).update(checked, _ids=names, has_gaps=bool(has_gaps))

    def __len__(self) -> int:
        return len(self.size)

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} buffers, {self.lower_bound:,} bytes live at the peak>"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Trace is immutable; make a new one")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(Trace, hint=self.hint, has_gaps=self.has_gaps)
        return make, (self.lower, self.upper, self.size, self.alignment, self._ids, self.fixed)

    @cached_property
    def ids(self) -> Sequence[str]:
        """Each buffer's name; by default its row, from "0"."""
        return self._ids or tuple(map(str, range(len(self))))

    @property
    def total_bytes(self) -> int:
        """The bytes needed without reuse."""
        return int(self.size.sum())

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once. No plan is smaller."""
        return self._peak[1]

    def peak_buffers(self) -> Column:
        """The rows of the buffers that are live at the first peak, largest first."""
        moment = self._peak[0]
        live = np.flatnonzero((self.lower <= moment) & (moment < self.upper))
        return live[np.argsort(-self.size[live], kind="stable")]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as CSV."""
        _exports.save(self, path)

    @cached_property
    def _peak(self) -> tuple[int, int]:
        """The first moment at which the most bytes are live, and those bytes."""
        if not len(self):
            return 0, 0
        moments = np.concatenate((self.upper, self.lower))
        order = moments.argsort(kind="stable")  # at one moment, ends come before starts
        live = np.concatenate((-self.size, self.size))[order].cumsum()
        peak = live.argmax()
        return int(moments[order[peak]]), int(live[peak])


def _check_rows(columns: dict[str, Column], label: Callable[[int], str]) -> None:
    def refuse(wrong: NDArray[np.bool_], fault: str) -> None:
        if np.count_nonzero(wrong):
            index = int(wrong.argmax())
            row = {name: column[index] for name, column in columns.items()}
            raise _bad_row(index, label, fault.format_map(row))

    lower, upper, size, alignment, fixed, hint = columns.values()
    refuse(lower < 0, "lower is {lower}; times start at 0")
    refuse(lower >= upper, "lower is {lower} and upper is {upper}; upper must be the greater")
    refuse(size < 0, "size is {size}; it must be 0 or more")
    refuse(alignment < 1, "alignment is {alignment}; it must be 1 or more")
    refuse(hint < -1, "hint is {hint}; give an offset, or -1 for none")
    refuse(fixed < -1, "the fixed offset is {fixed}; give an offset, or -1 for none")
    refuse(
        (fixed > 0) & (fixed % alignment != 0),
        "the fixed offset {fixed} must be a multiple of its alignment, {alignment}",
    )
    # The top of a plan with no reuse. Each term is below the limit until the first refusal, so
    # the unsigned sum cannot wrap before then.
    too_large = "sizes, padding and fixed offsets add up to 2**62 bytes or more; check their unit"
    refuse((size | alignment | fixed.clip(0)) >= MAX_PLAN_BYTES, too_large)
    stacked = (size + (alignment - 1)).view(np.uint64).cumsum()
    refuse(stacked >= MAX_PLAN_BYTES - int(fixed.max(initial=0)), too_large)
