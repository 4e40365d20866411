"""The errors that armalloc raises. Each leaves the object that raised it usable."""

__all__ = [
    "ArmallocError",
    "LayerError",
    "MemoryImportError",
    "OutOfMemoryError",
    "PlanError",
    "PoolTimeoutError",
    "StateError",
    "TraceError",
]


class ArmallocError(Exception):
    """The base of every armalloc error. The object that raised it stays usable."""


class TraceError(ArmallocError, ValueError):
    """A bad trace, file or model, or a bad size, shape, type or alignment.

    ``index`` is the buffer at fault, where there is one.
    """

    index: int | None = None


class PlanError(ArmallocError):
    """Two buffers collide, or no plan was found within the capacity.

    ``proven`` is true where no plan can exist, and false where the search ran out of time.
    """

    def __init__(self, message: str, proven: bool = False) -> None:
        super().__init__(message)
        self.proven = proven


class StateError(ArmallocError, RuntimeError):
    """A call out of order, such as using a tensor outside its group's `with` block."""


class PoolTimeoutError(ArmallocError, TimeoutError):
    """No pool, or no state of a network, came free within the `timeout`."""


# With the bases in the other order, `__new__` cannot be called, which Dask does to unpickle it.
class OutOfMemoryError(MemoryError, ArmallocError):
    """A request exceeds a limit that was set, or what the host or the device can give."""


class MemoryImportError(ArmallocError):
    """Memory cannot be used in place, or an allocator gave a bad block. The message says why."""


class LayerError(ArmallocError):
    """A network's layer raised its ``__cause__``, or a function's tiles do not fit together."""
