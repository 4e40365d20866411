"""What a lent buffer can do, and the plain route, which asks nothing of pyopencl's layout."""

import functools
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from armalloc._native.finalizer import finalizer
from armalloc.errors import StateError, TraceError
from armalloc.opencl._driver.extensions import wrap_buffer

if TYPE_CHECKING:
    from armalloc.opencl._dropin.cut import Cut

WAS_RELEASED = "this buffer was released; allocate another"
RELEASED_TWICE = "this buffer was already released; release it only once"

plain_loans: "dict[int, Cut]" = {}  # by the id of the wrapper


def lent_buffer_type(base: Any) -> Any:
    """A subclass of `base`. Its own subclass adds `release`, and `_cut`: None once released."""

    def cut_of(buffer: Any) -> "Cut":
        cut: Cut | None = buffer._cut()
        if cut is None:
            raise StateError(WAS_RELEASED)
        return cut

    class LentBuffer(base):  # type: ignore[misc]
        __slots__ = ()

        def get_sub_region(self, origin: int, size: int, flags: int = 0) -> cl.Buffer:
            """A part of this buffer. The block is not reused while the part lives."""
            return cut_of(self).make_part(origin, size, flags)

        def __getitem__(self, part: slice) -> cl.Buffer:
            cut = cut_of(self)
            if not isinstance(part, slice) or part.step not in (None, 1):
                raise TraceError(f"a buffer takes a slice with a step of 1, not {part!r}")
            start, stop, _ = part.indices(cut.size)
            return cut.make_part(start, stop - start, 0)

        def bind_to_queue(self, queue: cl.CommandQueue) -> None:
            """Does nothing, as for a buffer of MemoryPool."""

        def unbind_from_queue(self) -> None:
            """Does nothing, as for a buffer of MemoryPool."""

    return LentBuffer


@functools.cache
def _plain_type(base: Any) -> Any:
    loans, already_released = plain_loans, cl.Error  # module globals are gone at exit

    def end_loan(buffer: Any) -> bool:
        cut = loans.pop(id(buffer), None)
        if cut is None:
            return False
        try:
            base.release(buffer)
        except already_released:  # behind the pool's back
            pass
        finally:
            cut.come_back()
        return True

    class PooledBuffer(lent_buffer_type(base)):  # type: ignore[misc]
        """A buffer from a pool. Its block goes back when it is released or collected."""

        __slots__ = ()

        def _cut(self) -> "Cut | None":
            return loans.get(id(self))

        def release(self) -> None:
            """Return the block now. As with any pyopencl Buffer, do not use it afterwards."""
            if not end_loan(self):
                raise StateError(RELEASED_TWICE)

        @finalizer
        def __del__(self) -> None:
            end_loan(self)

    return PooledBuffer


def new_plain_wrapper(handle: int) -> cl.Buffer:
    wrapper = wrap_buffer(handle)
    kind: type = type(wrapper)
    wrapper.__class__ = _plain_type(kind)
    return wrapper
