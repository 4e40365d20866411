"""Planned, zero-copy memory pools for NumPy and PyOpenCL."""

from armalloc.errors import (
    ArmallocError,
    MemoryImportError,
    OutOfMemoryError,
    PlanError,
    PoolTimeoutError,
    StateError,
    TraceError,
)
