# distutils: language=c++
# cython: boundscheck=False, wraparound=False, cdivision=True
"""Blob plans, in which buffers take a whole blob one after the other. Each pass is n log n.

Both functions take the buffers largest first, so any blob that is already open is large enough.
"""

cimport cython
from cython.operator cimport dereference, predecrement
from libc.stdint cimport int32_t, int64_t
from libcpp.set cimport set
from libcpp.utility cimport pair
from libcpp.vector cimport vector

import numpy as np

ctypedef pair[int64_t, int32_t] Gap  # in a blob's use: start << 32 | end, and the blob


cdef size_t leaves_for(const int64_t[::1] lo, const int64_t[::1] hi) except 0:
    """The least power of two that is above every time. Times are ranks, so it is near n."""
    cdef size_t leaves = 1
    cdef Py_ssize_t i
    if lo.shape[0] != hi.shape[0]:
        raise ValueError("lo and hi differ in length")
    for i in range(lo.shape[0]):
        if not 0 <= lo[i] < hi[i] < 1 << 30:
            raise ValueError("times must be ranks")
        while <int64_t>leaves <= hi[i]:
            leaves *= 2
    return leaves


cdef struct Count:
    # A node of a binary tree over the changes in the number of live buffers.
    int32_t total
    int32_t most  # their highest running sum


cdef void count(Count* tree, size_t node, int32_t change) noexcept nogil:
    tree[node].total += change
    tree[node].most = tree[node].total
    cdef Count* early
    while node > 1:
        node //= 2
        early = &tree[2 * node]
        tree[node].total += change
        tree[node].most = max(early.most, early.total + early[1].most)


def deepening(const int64_t[::1] lo, const int64_t[::1] hi):
    """The buffers that, added in this order, raise the number that are ever live at once.

    When the k-th is added, k buffers of at least its size are live together. So the k-th largest
    blob of any plan is at least that large, and these buffers' sizes add up to a lower bound.
    """
    cdef size_t i, leaves = leaves_for(lo, hi)
    cdef vector[Count] tree
    cdef vector[int32_t] found
    with nogil:
        tree.resize(2 * leaves)
        for i in range(<size_t>lo.shape[0]):
            count(tree.data(), leaves + lo[i], 1)
            count(tree.data(), leaves + hi[i], -1)
            if tree[1].most > <int32_t>found.size():
                found.push_back(i)
    return found


@cython.final
@cython.internal
cdef class Gaps:
    """The intervals of time in which blobs are free."""

    cdef set[Gap] gaps
    cdef vector[int32_t] reach  # a binary tree over the starts: the latest end of a gap from there
    cdef size_t leaves

    cdef int add(self, int64_t start, int64_t end, int32_t blob) except -1 nogil:
        if start < end:
            self.gaps.insert(Gap(start << 32 | end, blob))
            self.set_reach(start, max(end, self.reach[self.leaves + start]))
        return 0

    cdef Gap take(self, int64_t lo, int64_t hi) noexcept nogil:
        """Remove the gap around [lo, hi) that starts last, then ends first. Its blob may be -1."""
        # Go left from `lo` to the first subtree with a gap that reaches `hi`, and down its right.
        cdef size_t node = self.leaves + lo
        while self.reach[node] < hi:
            while node % 2 == 0:
                node //= 2
            if node == 1:
                return Gap(0, -1)
            node -= 1
        while node < self.leaves:
            node = 2 * node + (self.reach[2 * node + 1] >= hi)
        cdef int64_t start = node - self.leaves
        cdef set[Gap].iterator found = self.gaps.lower_bound(Gap(start << 32 | hi, 0))
        cdef Gap gap = dereference(found)
        found = self.gaps.erase(found)
        # If that was the longest gap from its start, the one before it now sets the reach.
        if found == self.gaps.end() or dereference(found).first >> 32 != start:
            if found != self.gaps.begin() and dereference(predecrement(found)).first >> 32 == start:
                self.set_reach(start, <int32_t>dereference(found).first)
            else:
                self.set_reach(start, 0)
        return gap

    cdef void set_reach(self, size_t start, int32_t end) noexcept nogil:
        cdef size_t node = self.leaves + start
        while node and self.reach[node] != end:
            self.reach[node] = end
            end = max(end, self.reach[node ^ 1])
            node //= 2


def assign(const int64_t[::1] lo, const int64_t[::1] hi):
    """Put each buffer in the gap that fits its life most snugly. Return each buffer's blob."""
    cdef Gaps gaps = Gaps()
    gaps.leaves = leaves_for(lo, hi)
    gaps.reach.resize(2 * gaps.leaves)
    blob_of = np.empty(lo.shape[0], np.int64)
    cdef int64_t[::1] blobs = blob_of
    cdef int32_t opened = 0
    cdef Py_ssize_t i
    cdef Gap gap
    with nogil:
        for i in range(lo.shape[0]):
            gap = gaps.take(lo[i], hi[i])
            if gap.second < 0:
                gap = Gap(gaps.leaves - 1, opened)
                opened += 1
            blobs[i] = gap.second
            gaps.add(gap.first >> 32, lo[i], gap.second)
            gaps.add(hi[i], <int32_t>gap.first, gap.second)
    return blob_of
