"""The report of ``armalloc.profile()`` and of ``armalloc run``."""
