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
    """Allocates the data of NumPy's arrays inside ``with pool:``, or after `install`.

    Freed memory is reused, so temporaries cost no page faults. Arrays outlive the block and the
    pool, any thread may free or resize them, and they are aligned to at least 128 bytes.

    Args:
        limit: the most bytes to hold: a number, text such as "2GiB", or None for no bound. An
            allocation beyond it raises `MemoryError`.
        max_idle: the most idle bytes to keep for reuse, in the same form. From 2 MiB up, it does
            not count up to 1.5 MiB of cached small blocks.
        debug: fill new and freed memory with 0xFF, guard the end of each array, and note where it
            was made. See `live_blocks` and `check`.
        shared_with: an OpenCL queue, whose device can then use the arrays in place.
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
        """Serve this thread and its asyncio tasks from now on, with no ``with`` block.

        With ``all_threads``, also serve every other thread that has no pool of its own, until
        another pool is installed that way.
        """
        self._install()
        if all_threads:
            set_default_pool(self)

    def planned(self) -> Pass:
        """As ``with pool:``, and record the calling thread's temporaries in `trace`."""
        return self._replayer.one_pass(self)

    def _inspect_guards(self) -> None:
        self._allocator.inspect_guards()
