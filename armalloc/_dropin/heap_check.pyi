"""The self-check of the heap. Only other Cython modules use it."""
