"""The fields of a view that a tensor reads on its hot path."""


cdef class View:
    """One tensor's bytes within a storage. Each kind of storage has its own subclass."""
