"""The NumPy drop-in pool, and how it becomes the current allocator."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import TypeVar

from armalloc._dropin.pool import DropInPool, checked_bound
from armalloc.errors import StateError
from armalloc.numpy._handler import HostCore, set_handler
from armalloc.numpy._threads import prepare_new_threads

_P = TypeVar("_P", bound="Pool")

# NumPy keeps its allocator in a context variable, so what to restore is kept in one too.
_entered: ContextVar[tuple[tuple["Pool", object], ...]] = ContextVar("entered", default=())
_installed: ContextVar["Pool"] = ContextVar("installed")


class Pool(DropInPool):
    """NumPy's data allocator inside ``with pool:``. Its arrays outlive the block and the pool.

    ``limit`` bounds the bytes held. ``max_idle`` bounds the bytes of empty regions that are kept
    for reuse; None keeps all. ``debug`` poisons free memory, guards the end of each array and
    notes where it was made.
    """

    __module__ = "armalloc.numpy"

    def __init__(
        self, limit: int | None = None, *, max_idle: int | None = 512 << 20, debug: bool = False
    ) -> None:
        core = HostCore(checked_bound(limit, "limit"), checked_bound(max_idle, "max_idle"), debug)
        self._start(core)
        self._handler = core.make_handler()

    def _activate(self) -> object:
        self._replayer  # noqa: B018 - refuses a pool that is not set up
        return set_handler(self._handler)

    def install(self, *, all_threads: bool = False) -> None:
        """Serve this thread from now on, and with ``all_threads`` every thread started later."""
        self._activate()
        _installed.set(self)
        if all_threads:
            prepare_new_threads(partial(Pool.install, self))

    def __enter__(self: _P) -> _P:
        _entered.set((*_entered.get(), (self, self._activate())))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entered = _entered.get()
        if not entered:
            raise StateError("no pool was entered here; leave it in the thread that entered it")
        set_handler(entered[-1][1])
        _entered.set(entered[:-1])
        # NumPy lets an allocator give no reason, so add it to NumPy's own error here.
        shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
        if isinstance(error, MemoryError) and shape is not None and dtype is not None:
            raise self._core.exhausted(math.prod(shape) * dtype.itemsize) from error

    @contextmanager
    def planned(self) -> Iterator[None]:
        """Activate the pool for one pass of a loop. The first is planned; later ones replay it.

        A pass that differs is served from the heap, and a lasting change is planned again. Only
        the calling thread's allocations belong to the pass.
        """
        with super().planned(), self:
            yield
