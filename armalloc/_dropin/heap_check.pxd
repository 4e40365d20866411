from armalloc._dropin.core cimport Census
from armalloc._dropin.heap cimport Heap


# The caller locks.
cdef void walk_heap(Heap* heap, Census* census) noexcept nogil
