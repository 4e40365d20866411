"""Checks of the numbers and objects that callers pass."""

import math
import operator
import re
from numbers import Real
from typing import Any, TypeVar

from armalloc.errors import TraceError

# Far above any machine, and far enough below 2**63 that padding cannot overflow.
MAX_BYTES = 1 << 60

_SCALES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("b", 1000))
}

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


def bytes_in(text: str) -> int:
    """Such as 1048576, 1MiB or 1.5GB, rounded down to whole bytes."""
    match = re.fullmatch(r"([0-9]{1,19}(\.[0-9]{1,19})?) *([a-z]*)", text.strip().lower())
    scale = _SCALES.get(match[3]) if match else None
    if not match or not scale or (match[2] and scale == 1):
        raise TraceError(
            f"{text!r} is not a size; give whole bytes, or a number and a unit: KiB, MiB, GiB or"
            " TiB for powers of 1024, kB, MB, GB or TB for powers of 1000"
        )
    whole, _, decimals = match[1].partition(".")
    return int(whole + decimals) * scale // int(10 ** len(decimals))


def checked_bytes(value: Any, what: str) -> int:
    """Return a limit, given as an integer or as text such as "200MiB", in bytes."""
    return checked_count(bytes_in(value) if isinstance(value, str) else value, what)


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
        if isinstance(value, type) and issubclass(value, kind):
            raise TraceError(f"{what} must be an instance; call {value.__name__}(...) to make one")
        raise TraceError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Uncopyable:
    """A base for owners of memory: a copy would share it, or free it twice."""

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(f"a {type(self).__name__} owns memory, so it cannot be copied or pickled")
