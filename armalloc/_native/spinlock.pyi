"""Locks for short stretches of C. Only other Cython modules use it."""
