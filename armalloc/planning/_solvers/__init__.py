"""The solvers: lifetimes and sizes in, offsets or blobs out."""
