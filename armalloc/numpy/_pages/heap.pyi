"""A heap that moves pages. Only other Cython modules use it."""
