# distutils: language=c++
# cython: wraparound=False, show_performance_hints=False
"""First fit, for offsets and for blobs."""

from libc.stdint cimport int64_t
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector


def first_fit(const int64_t[:] lower, const int64_t[:] upper, const int64_t[:] size,
              const int64_t[:] alignment, const int64_t[:] order, int64_t[:] offsets):
    cdef vector[pair[int64_t, int64_t]] taken
    cdef Py_ssize_t i, j, k
    cdef int64_t at
    for k in range(order.shape[0]):
        i = order[k]
        if offsets[i] >= 0:
            continue
        taken.clear()
        for j in range(size.shape[0]):
            if offsets[j] >= 0 and size[j] and lower[j] < upper[i] and lower[i] < upper[j]:
                taken.push_back(pair[int64_t, int64_t](offsets[j], offsets[j] + size[j]))
        sort(taken.begin(), taken.end())
        at = 0
        for j in range(<Py_ssize_t>taken.size()):
            if at + size[i] <= taken[j].first:
                break
            at = max(at, (taken[j].second + alignment[i] - 1) // alignment[i] * alignment[i])
        offsets[i] = at
