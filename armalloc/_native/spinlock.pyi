"""Locks for short sections of C. Only other Cython modules use it."""
