# The lifetimes of arrays that have been freed, in bounded memory. The caller locks.
#
# It keeps every array that was live at the peak, and the largest of the others.

from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport qsort, realloc


cdef struct Lifetime:
    uint64_t lower, upper  # each allocation and each free is one tick
    uint64_t size
    uint32_t site  # an index into the recorder's sites

cdef struct History:
    Lifetime* lifetimes
    size_t count, capacity
    size_t most_others
    uint64_t too_small  # others of up to this size have no chance of staying


cdef inline bint is_live_at(const Lifetime* lifetime, uint64_t tick) noexcept nogil:
    return lifetime.lower <= tick < lifetime.upper


cdef inline int larger_then_earlier(const void* first, const void* second) noexcept nogil:
    cdef const Lifetime* one = <const Lifetime*>first
    cdef const Lifetime* other = <const Lifetime*>second
    if one.size != other.size:
        return -1 if one.size > other.size else 1
    return -1 if one.lower < other.lower else 1


cdef inline void history_prune(History* history, uint64_t peak) noexcept nogil:
    cdef size_t index, kept = 0, others = 0
    if history.count:
        qsort(history.lifetimes, history.count, sizeof(Lifetime), larger_then_earlier)
    for index in range(history.count):
        if not is_live_at(&history.lifetimes[index], peak):
            others += 1
            if others == history.most_others:
                history.too_small = max(history.too_small, history.lifetimes[index].size)
            elif others > history.most_others:
                continue
        history.lifetimes[kept] = history.lifetimes[index]
        kept += 1
    history.count = kept


cdef inline bint history_add(History* history, Lifetime* lifetime, uint64_t peak) noexcept nogil:
    """False where memory ran out. `peak` is the tick of the peak so far."""
    cdef size_t capacity
    cdef void* grown
    if lifetime.size <= history.too_small and not is_live_at(lifetime, peak):
        return True
    if history.count == history.capacity:
        history_prune(history, peak)
        capacity = 2 * max(history.count, history.most_others)  # so that pruning is rare
        if capacity > history.capacity:
            grown = realloc(history.lifetimes, capacity * sizeof(Lifetime))
            if grown == NULL:
                return False
            history.lifetimes, history.capacity = <Lifetime*>grown, capacity
    history.lifetimes[history.count] = lifetime[0]
    history.count += 1
    return True
