"""The addresses that the NumPy pools have mapped. Only other Cython modules use it."""
