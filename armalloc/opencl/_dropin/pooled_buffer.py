"""The methods of a pooled buffer, and a plain wrapper that works with any pyopencl layout."""

import functools
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from armalloc._native.finalizer import finalizer
from armalloc.errors import StateError, TraceError
from armalloc.opencl._driver.extensions import wrap_buffer

if TYPE_CHECKING:
    from armalloc.opencl._dropin.sub_buffer import SubBuffer

WAS_RELEASED = "this buffer was released; allocate another"
RELEASED_TWICE = "this buffer was already released; release it only once"

plain_wrappers: "dict[int, SubBuffer]" = {}  # by the id of the wrapper


def pooled_buffer_base(base: Any) -> Any:
    """A subclass of `base`. Subclasses add `release`, and `_sub_buffer`: None once released."""

    def sub_buffer_of(buffer: Any) -> "SubBuffer":
        sub: SubBuffer | None = buffer._sub_buffer()
        if sub is None:
            raise StateError(WAS_RELEASED)
        return sub

    class PooledBufferBase(base):  # type: ignore[misc]
        __slots__ = ()

        def get_sub_region(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
            """A part of this buffer. The block is not reused while the part lives."""
            return sub_buffer_of(self).make_part(origin, size, flags)

        def __getitem__(self, part: slice) -> cl.Buffer:
            sub = sub_buffer_of(self)
            if not isinstance(part, slice) or part.step not in (None, 1):
                raise TraceError(f"a buffer takes a slice with a step of 1, not {part!r}")
            start, stop, _ = part.indices(sub.size)
            return sub.make_part(start, stop - start, 0)

        def bind_to_queue(self, queue: cl.CommandQueue) -> None:
            """Does nothing, as for a buffer of MemoryPool."""

        def unbind_from_queue(self) -> None:
            """Does nothing, as for a buffer of MemoryPool."""

    return PooledBufferBase


@functools.cache
def _plain_type(base: Any) -> Any:
    active, already_released = plain_wrappers, cl.Error  # module globals are gone at exit

    def free_block(buffer: Any) -> bool:
        sub = active.pop(id(buffer), None)
        if sub is None:
            return False
        try:
            base.release(buffer)
        except already_released:  # behind the pool's back
            pass
        finally:
            sub.notify_free()
        return True

    class PooledBuffer(pooled_buffer_base(base)):  # type: ignore[misc]
        """A buffer from a pool. Its block goes back when it is released or collected."""

        __slots__ = ()

        def _sub_buffer(self) -> "SubBuffer | None":
            return active.get(id(self))

        def release(self) -> None:
            """Return the block now. As with any pyopencl Buffer, do not use it afterwards."""
            if not free_block(self):
                raise StateError(RELEASED_TWICE)

        @finalizer
        def __del__(self) -> None:
            free_block(self)

    return PooledBuffer


def new_plain_wrapper(handle: int) -> cl.Buffer:
    wrapper = wrap_buffer(handle)
    kind: type = type(wrapper)
    wrapper.__class__ = _plain_type(kind)
    return wrapper
