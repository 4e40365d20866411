"""A pool for NumPy's array data."""

from armalloc.numpy._pool import Pool

__all__ = ["Pool"]
