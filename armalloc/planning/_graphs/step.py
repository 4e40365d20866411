"""One step of a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from armalloc._checks import checked_count, checked_instance
from armalloc.errors import TraceError


def checked_names(names: Any, what: str) -> tuple[str, ...]:
    if type(names) not in (tuple, list) and (
        isinstance(names, str) or not isinstance(names, Iterable)
    ):
        raise TraceError(f"{what} must be a list of names, not {names!r}")
    checked = tuple(names)
    for name in checked:
        if not isinstance(name, str):
            raise TraceError(f"{what} must be a list of names, but holds {name!r}")
    return checked


@dataclass(frozen=True, slots=True)
class Step:
    """An operation with a ``name``, which ``reads`` some values of a graph and ``writes`` others.

    ``scratch`` is the bytes that it needs only while it runs, or a list of such sizes.

    ``inplace`` says that its first output may lie on an input of the same size that is not needed
    afterwards: on any such input, or on one of those in a list. ``view`` says that its first
    output may be the very bytes of its first input, from ``view_offset`` on.

    Steps that name the same ``state`` keep their order, and no step moves across a ``barrier``.
    """

    name: str
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    scratch: int | Sequence[int] = 0
    inplace: bool | Sequence[str] = False
    view: bool = False
    _: KW_ONLY
    view_offset: int = 0
    state: Sequence[str] = ()
    barrier: bool = False

    def __post_init__(self) -> None:
        checked_instance(self.name, str, "a step's name")
        try:
            self._normalize()
        except TraceError as error:
            raise TraceError(f"step {self.name!r}: {error}") from None

    def _normalize(self) -> None:
        assign = object.__setattr__
        for field in ("reads", "writes", "state"):
            assign(self, field, checked_names(getattr(self, field), field))
        if isinstance(self.scratch, list | tuple):
            assign(self, "scratch", tuple(checked_count(size, "scratch") for size in self.scratch))
        else:
            assign(self, "scratch", checked_count(self.scratch, "scratch"))
        if isinstance(self.inplace, Iterable):
            names = checked_names(self.inplace, "inplace")
            assign(self, "inplace", names)
            if unknown := set(names).difference(self.reads):
                raise TraceError(f"inplace names {min(unknown)!r}, which it does not read")
        else:
            assign(self, "inplace", bool(self.inplace))
        if isinstance(self.view, Iterable):
            raise TraceError("view must be True or False; a view's source is its first input")
        assign(self, "view_offset", checked_count(self.view_offset, "view_offset"))
        if self.view and not (self.reads and self.writes):
            raise TraceError("a view must read its source and write a value")
        if self.view_offset and not self.view:
            raise TraceError("view_offset is for a step with view=True")

    @property
    def scratch_sizes(self) -> Sequence[int]:
        """The size of each scratch buffer."""
        if isinstance(self.scratch, int):
            return (self.scratch,) if self.scratch else ()
        return self.scratch

    @property
    def overwritable(self) -> Sequence[str]:
        """The inputs that the step allows its first output to overwrite."""
        if self.view or not self.writes or self.inplace is False:
            return ()
        return self.reads if self.inplace is True else self.inplace
