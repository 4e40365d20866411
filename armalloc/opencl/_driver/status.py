"""Turns a driver's status into one of armalloc's errors."""

import contextlib
from collections.abc import Iterator

import pyopencl as cl

from armalloc.errors import ArmallocError, OutOfMemoryError

_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def check_status(status: int, call: str, refusal: type[ArmallocError] = ArmallocError) -> None:
    """For a call that bypasses pyopencl. A failure other than exhaustion raises `refusal`."""
    if status in _EXHAUSTED:
        raise OutOfMemoryError(f"{call} ran out of memory or resources (OpenCL error {status})")
    if status:
        name = cl.status_code.to_string(status, "%d")  # type: ignore[operator]
        raise refusal(f"{call} failed with OpenCL error {name}")


def is_exhaustion(error: BaseException) -> bool:
    """Whether `error` is pyopencl's report that the driver has run out of something."""
    return isinstance(error, cl.Error) and error.code in _EXHAUSTED


@contextlib.contextmanager
def driver_resources(wanted: str) -> Iterator[None]:
    """For calls through pyopencl. Allocation is lazy, so any command may report exhaustion."""
    try:
        yield
    except cl.Error as error:
        if not is_exhaustion(error):
            raise
        raise OutOfMemoryError(f"the OpenCL device has no {wanted} ({error})") from None


def device_allocation(size: int) -> contextlib.AbstractContextManager[None]:
    return driver_resources(f"{size:,} bytes")
