# The records through which NumPy calls a data allocator.

from libc.stdint cimport uint8_t


cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept nogil
        void* (*calloc)(void* ctx, size_t count, size_t item_size) noexcept nogil
        void* (*realloc)(void* ctx, void* address, size_t size) noexcept nogil
        void (*free)(void* ctx, void* address, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator
