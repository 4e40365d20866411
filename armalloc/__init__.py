"""Planned, zero-copy memory pools for NumPy and PyOpenCL."""

from importlib import import_module

import lazy_loader

__version__ = "0.3.0"

try:
    import_module("armalloc._native.spinlock")
except ModuleNotFoundError as missing:
    if not (missing.name or "").startswith("armalloc."):
        raise
    raise ImportError(
        f"the armalloc in {__path__[0]} is a checkout whose Cython modules are not built. Run "
        "`make setup` in it; or, to use an installed armalloc, start Python in another folder"
    ) from None

# The whole library takes megabytes, which a program that only pools its arrays is spared.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import brings no submodule: `numpy` would hide NumPy, and `opencl` would load pyopencl.
__all__ = sorted({*_names} - {"dask", "errors", "memory", "numpy", "opencl", "planning", "runtime"})


def __dir__() -> list[str]:
    """Without `dask`: `help` gets each name, and that one needs an optional package."""
    return [name for name in _names if name != "dask"]
