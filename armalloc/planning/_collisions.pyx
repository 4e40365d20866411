# distutils: language=c++
# cython: wraparound=False, show_performance_hints=False
"""The validator's sweep through time."""

from cython.operator cimport dereference, predecrement
from libc.stdint cimport int64_t
from libcpp.map cimport map
from libcpp.utility cimport pair


def first_collision(
    const int64_t[:] lower,
    const int64_t[:] upper,
    const int64_t[:] start,
    const int64_t[:] end,
    const Py_ssize_t[:] births,
    const Py_ssize_t[:] deaths,
):
    """Return two rows that share a byte at some moment, or None.

    `births` and `deaths` are the rows in order of `lower` and of `upper`.
    """
    # Row by start. These never overlap, so a newcomer need only clear its two neighbours.
    cdef map[int64_t, Py_ssize_t] live
    cdef map[int64_t, Py_ssize_t].iterator near
    cdef Py_ssize_t born, row = -1, other = -1, dead = 0
    with nogil:
        for born in range(births.shape[0]):
            row = births[born]
            while upper[deaths[dead]] <= lower[row]:
                if start[deaths[dead]] < end[deaths[dead]]:
                    live.erase(start[deaths[dead]])
                dead += 1
            if start[row] == end[row]:
                continue
            near = live.lower_bound(start[row])
            if near != live.end() and dereference(near).first < end[row]:
                other = dereference(near).second
                break
            if near != live.begin() and end[dereference(predecrement(near)).second] > start[row]:
                other = dereference(near).second
                break
            live.insert(pair[int64_t, Py_ssize_t](start[row], row))
    return None if other < 0 else (row, other)
