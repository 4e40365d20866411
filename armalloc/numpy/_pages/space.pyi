"""The addresses that a pool has mapped. Only other Cython modules use it."""
