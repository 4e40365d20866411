"""Whole pages from the operating system. Only other Cython modules use it."""
