"""The NumPy drop-in pool."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from armalloc._dropin.one_pass import Pass
from armalloc._dropin.pool import DropInPool, checked_bound
from armalloc.numpy._handler import Handler
from armalloc.numpy._pages.core import PageCore
from armalloc.numpy._scope import Scope
from armalloc.numpy._threads import prepare_new_threads


@cache
def never_overcommits() -> bool:
    with suppress(OSError):
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    return False


def wants_huge_pages() -> bool:
    """NumPy's own switch, which it sets from NUMPY_MADVISE_HUGEPAGE and the kernel's version."""
    return bool(np._core.multiarray._get_madvise_hugepage())  # type: ignore[attr-defined]


class Pool(DropInPool, Scope):
    """NumPy's data allocator inside ``with pool:``. Its arrays outlive the block and the pool.

    ``limit`` bounds the bytes held. ``max_idle`` bounds the idle bytes that are kept for reuse;
    None keeps all. ``debug`` poisons free memory, guards the end of each array and notes where it
    was made.
    """

    __module__ = "armalloc.numpy"

    def __init__(
        self, limit: int | None = None, *, max_idle: int | None = 512 << 20, debug: bool = False
    ) -> None:
        bounds = checked_bound(limit, "limit"), checked_bound(max_idle, "max_idle")
        core = PageCore(*bounds, debug, wants_huge_pages(), never_overcommits())
        self._start(core)
        self._allocator = Handler(core)
        self._serve_from(core, self._allocator.make_capsule())

    def install(self, *, all_threads: bool = False) -> None:
        """Serve this thread from now on, and with ``all_threads`` every thread started later."""
        self._install()
        if all_threads:
            prepare_new_threads(partial(Pool.install, self))

    def planned(self) -> Pass:
        """Activate the pool for one pass of a loop. The first is planned; later ones replay it.

        Up to eight different passes are replayed, and the heap serves any other. Only the calling
        thread's allocations belong to the pass.
        """
        return self._replayer.one_pass(self)

    def _inspect_guards(self) -> None:
        self._allocator.inspect_guards()
