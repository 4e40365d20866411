from armalloc._dropin.core cimport HeapWalk
from armalloc._dropin.heap cimport Heap


# The caller locks.
cdef void walk_heap(Heap* heap, HeapWalk* found) noexcept nogil
