"""`install()`. It is compiled, so that it adds no frame to an Array's warnings and little time."""

from typing import Any

from armalloc.opencl._dropin.pool import Pool

class InstalledPool(Pool): ...

def install() -> None: ...
def installed_pools() -> list[Pool]: ...
def pooled_init(
    self: Any,
    cq: Any,
    shape: Any,
    dtype: Any,
    order: str = "C",
    allocator: Any = None,
    data: Any = None,
    *rest: Any,
    **keywords: Any,
) -> None: ...
