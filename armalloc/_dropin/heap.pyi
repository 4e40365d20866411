"""The coalescing heap. Only other Cython modules use it."""
