"""What an array turns into when a program keeps it past its group's release."""

import functools
from typing import Any, NoReturn

import numpy as np

from armalloc.errors import StateError

_WHAT, _ADVICE = "this array was kept past its group's release", "copy it inside the with block"

# NumPy's errors show the names. It would cast a type of one field, but not one of two. It exports
# no buffer of dates, and neither views objects as bytes nor writes them to a file.
EXPIRED_DTYPE = np.dtype([(_WHAT, "M8[s]", 0), (_ADVICE, object, 0)])


@functools.cache
def _expired_type(base: type) -> type:
    def refuse(_: object, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else StateError)(f"{_WHAT}; {_ADVICE}")

    members = {"__slots__": (), "__getattr__": refuse, "__repr__": lambda _: f"<{_WHAT}>"}
    return type("ExpiredArray", (base,), members)


def expire_cl_array(array: Any) -> None:
    """Make every use of a pyopencl Array raise. Its buffer belongs to the pool."""
    fields = {"events": array.events}  # to drop them here could wait for the queue
    array.__class__, array.__dict__ = _expired_type(array.__class__), fields
