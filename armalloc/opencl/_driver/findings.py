"""The one cache of what probes have found out about drivers."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import pyopencl as cl

T = TypeVar("T")

# A finding describes the driver, so it outlives the context in which it was made.
_findings: dict[tuple[cl.Device, Hashable], object] = {}


def found(device: cl.Device, question: Hashable, probe: Callable[[], T]) -> T:
    """What `probe` returned when `question` was first asked of `device`.

    A probe that raises has found nothing, and runs again. Two threads may both run it. Its result
    must refer to no context, queue or buffer.
    """
    key = device, question
    if key not in _findings:
        _findings.setdefault(key, probe())
    return cast(T, _findings[key])
