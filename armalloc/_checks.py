"""Checks of the numbers and objects that callers pass."""

import math
import operator
from numbers import Real
from typing import Any, TypeVar

from armalloc.errors import TraceError

# Far above any machine, and far enough below 2**63 that padding cannot overflow.
MAX_BYTES = 1 << 60

T = TypeVar("T")


def checked_integer(value: Any, what: str, least: int = 0) -> int:
    """Return `value` as an int of `least` or more."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TraceError(f"{what} must be an integer, not {value!r}") from None
    if number < least:
        raise TraceError(f"{what} must be {least} or more, not {number}")
    return number


def checked_count(value: Any, what: str) -> int:
    """Return `value` as an int from 0 to MAX_BYTES."""
    count = checked_integer(value, what)
    if count > MAX_BYTES:
        raise TraceError(f"{what} must be from 0 to 2**60, not {count}")
    return count


def checked_alignment(value: Any, what: str = "alignment") -> int:
    alignment = checked_count(value, what)
    if alignment & (alignment - 1):
        raise TraceError(f"{what} must be a power of two, or 0 for the default, not {alignment}")
    return alignment


def checked_timeout(timeout: Any) -> float:
    """Return the seconds that a wait may take."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or timeout < 0 or timeout != timeout:
        raise TraceError(f"timeout must be None, or seconds from 0 up, not {timeout!r}")
    seconds: Any = timeout
    return float(min(seconds, 1e30))


def checked_instance(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise TraceError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Uncopyable:
    """A base for owners of memory: a copy would share it, or free it twice."""

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(f"a {type(self).__name__} owns memory, so it cannot be copied or pickled")
