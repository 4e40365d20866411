from libc.stdint cimport int32_t, uint64_t
from libcpp.vector cimport vector

from armalloc.planning._solvers.problem cimport Problem


cdef enum:
    RULES = 12


cdef int prioritise(
    Problem problem, int32_t first, int32_t end, int rule, uint64_t* noise, vector[int32_t]& order
) except -1 nogil
