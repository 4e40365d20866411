"""The NumPy drop-in pool."""

from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from armalloc._dropin.one_pass import Pass
from armalloc._dropin.pool import DropInPool, checked_bound
from armalloc.numpy._handler import Handler
from armalloc.numpy._pages.core import PageCore
from armalloc.numpy._scope import Scope, set_default_pool
from armalloc.numpy._shared_core import SharedCore

if TYPE_CHECKING:
    import pyopencl as cl


@cache
def never_overcommits() -> bool:
    with suppress(OSError), open("/proc/sys/vm/overcommit_memory", "rb") as setting:
        return setting.read().strip() == b"2"
    return False


def wants_huge_pages() -> bool:
    """NumPy's own switch, which it sets from NUMPY_MADVISE_HUGEPAGE and the kernel's version."""
    return bool(np._core.multiarray._get_madvise_hugepage())  # type: ignore[attr-defined]


class Pool(DropInPool, Scope):
    """NumPy's data allocator inside ``with pool:``. Its arrays outlive the block and the pool.

    ``limit`` bounds the bytes held, and ``max_idle`` the idle bytes that are kept for reuse. Each
    is a number, text such as "2GiB", or None for no bound.

    ``debug`` poisons free memory, guards the end of each array and notes where it was made.
    ``shared_with`` is an OpenCL queue, whose device can then use the arrays in place.
    """

    __module__ = "armalloc.numpy"

    def __init__(
        self,
        limit: int | str | None = None,
        *,
        max_idle: int | str | None = 512 << 20,
        debug: bool = False,
        shared_with: "cl.CommandQueue | None" = None,
    ) -> None:
        bounds = checked_bound(limit, "limit"), checked_bound(max_idle, "max_idle")
        host = None
        if shared_with is not None:
            from armalloc.opencl._memory.shared_host import shared_host

            host = shared_host(shared_with)
        alignment, huge = host.alignment if host else 0, wants_huge_pages()
        core: PageCore | SharedCore
        if host is None or host.takes_ordinary_pages:
            core = PageCore(*bounds, debug, alignment, huge, never_overcommits())
        else:
            core = SharedCore(*bounds, debug, alignment, huge, host.new_region, host.complain)
        self._start(core)
        self._allocator = Handler(core, alignment)
        self._serve_from(core, self._allocator.make_capsule())

    def install(self, *, all_threads: bool = False) -> None:
        """Serve this thread and its tasks, and with ``all_threads`` all others without a pool."""
        self._install()
        if all_threads:
            set_default_pool(self)

    def planned(self) -> Pass:
        """Activate the pool for one pass of a loop, and record its temporaries in `trace`.

        In a driver's memory, later passes replay a plan of them. Only the calling thread's
        allocations belong to the pass.
        """
        return self._replayer.one_pass(self)

    def _inspect_guards(self) -> None:
        self._allocator.inspect_guards()
