"""OpenCL memory: the allocator, its storages, and imports of the caller's memory."""
