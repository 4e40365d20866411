"""The OpenCL drop-in pool."""
