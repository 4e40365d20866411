"""Pools for the workers of a dask.distributed cluster. Importing this loads distributed."""

from typing import Any

from distributed import WorkerPlugin

from armalloc._checks import checked_bytes
from armalloc.numpy import Pool
from armalloc.numpy._scope import Scope, set_default_pool

__all__ = ["PoolPlugin"]

_MAX_IDLE = 512 << 20
# Dask counts idle memory against a worker, and starts to spill at 60% of the worker's limit.
_IDLE_SHARE = 0.05

# The default pool from before the plugin, and then each worker's. Workers may share a process.
_defaults: list[Scope | None] = []


class PoolPlugin(WorkerPlugin):  # type: ignore[misc, unused-ignore]
    """Puts the NumPy arrays of all a worker's threads in one pool.

        client.register_plugin(armalloc.dask.PoolPlugin())

    That covers every worker, present and future, until
    ``client.unregister_worker_plugin("armalloc")``. Each needs armalloc installed. On a worker, the
    pool is ``worker.plugins["armalloc"].pool``.

    ``limit`` bounds the bytes that each pool holds, as a number or as text such as "2GiB". A task
    that needs more raises ``MemoryError``. Idle memory is at most 5% of the worker's memory limit.
    """

    name = "armalloc"

    def __init__(self, limit: int | str | None = None) -> None:
        self.limit = None if limit is None else checked_bytes(limit, "limit")
        self.pool: Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pool": None}

    def setup(self, worker: Any) -> None:
        memory_limit = worker.memory_manager.memory_limit
        max_idle = min(int(memory_limit * _IDLE_SHARE), _MAX_IDLE) if memory_limit else _MAX_IDLE
        self.pool = Pool(self.limit, max_idle=max_idle)
        previous = set_default_pool(self.pool)
        _defaults.extend([self.pool] if _defaults else [previous, self.pool])

    def teardown(self, worker: Any) -> None:
        if self.pool is None:
            return
        _defaults.remove(self.pool)
        self.pool = None
        set_default_pool(_defaults[-1] if len(_defaults) > 1 else _defaults.pop())
