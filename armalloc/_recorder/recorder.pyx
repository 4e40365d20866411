"""Counts the live bytes of each site, and remembers them at the peak, in bounded memory.

A site is an origin that has allocated. One spinlock guards every recorder, so no GIL is needed:
drivers report the end of a buffer from threads of their own.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc

from armalloc._native.address_map cimport (
    AddressMap,
    address_map_add,
    address_map_get,
    address_map_pop,
)
from armalloc._native.spinlock cimport assign_lock, lock, unlock
from armalloc._recorder.history cimport History, Lifetime, history_add, history_prune
from armalloc._recorder.lines cimport USER, Origin, count_recorders


cdef enum:
    MOST_SITES = 1 << 15  # any further origin counts under the first site

cdef struct Tally:
    uint64_t bytes, count

# A new peak only moves `Log.peak`. A site saves its share when it next changes.
cdef struct Site:
    Origin origin
    Tally live, saved
    uint64_t saved_peak  # the peak that `saved` is the share of

cdef struct Totals:
    uint64_t live_bytes, peak_bytes, allocations, refusals
    uint64_t missed  # allocations that there was no memory to note

cdef struct Log:
    Log* next
    Totals totals
    uint64_t now, peak  # ticks, from 1
    Site* sites  # room for MOST_SITES, whose pages are touched only as they are used
    uint32_t site_count
    AddressMap site_indices  # by `key_of` their origin
    AddressMap live  # each live allocation's Lifetime
    Lifetime* spares  # a stack of ended records; each starts with the next one's address
    History history
    uint64_t refused_size
    Origin refused_origin

cdef int* mutex = assign_lock()
cdef Log* logs[2]  # a list of those that are running, for each memory
cdef int running_counts[2]
running = running_counts


@cython.final
@cython.no_gc
cdef class Recorder:
    """Records the host's allocations, or the devices', from now until `stop`.

    `most_others` bounds the lifetimes that are kept beside those of the peak; with 0, none are.
    """

    cdef Log log
    cdef int memory

    def __cinit__(self, *, bint on_device=False, size_t most_others=0):
        cdef int memory = DEVICE if on_device else HOST
        self.log.sites = <Site*>calloc(MOST_SITES, sizeof(Site))
        if self.log.sites == NULL:
            raise MemoryError
        count_recorders(1)
        self.log.sites[0].origin.user = USER  # with index 0: a line that found no room
        self.memory, self.log.history.most_others = memory, most_others
        self.log.now = self.log.site_count = 1
        Py_INCREF(self)  # for the list
        lock(mutex)
        self.log.next, logs[memory] = logs[memory], &self.log
        running[memory] += 1
        unlock(mutex)

    def __dealloc__(self):
        cdef size_t index
        if self.log.sites != NULL:
            count_recorders(-1)
        for index in range(self.log.live.capacity):
            free(self.log.live.entries[index].value)
        while self.log.spares != NULL:
            free(new_lifetime(&self.log))
        free(self.log.live.entries)
        free(self.log.site_indices.entries)
        free(self.log.sites)
        free(self.log.history.lifetimes)

    def stop(self):
        lock(mutex)
        cdef Log** link = &logs[self.memory]
        while link[0] != NULL and link[0] != &self.log:
            link = &link[0].next
        cdef bint was_running = link[0] != NULL
        if was_running:
            link[0] = self.log.next
            running[self.memory] -= 1
        unlock(mutex)
        if was_running:
            Py_DECREF(self)

    def totals(self):
        lock(mutex)
        cdef Totals totals = self.log.totals
        unlock(mutex)
        return totals

    def at_peak(self):
        """The origin, bytes and count of each site that had any at the peak."""
        cdef uint32_t index
        cdef Site site
        shares = []
        for index in range(self.log.site_count):
            lock(mutex)
            site = site_to_change(&self.log, index)[0]
            unlock(mutex)
            if site.saved.count:
                shares.append((as_tuple(site.origin), site.saved.bytes, site.saved.count))
        return shares

    def last_refusal(self):
        """Its origin and its size."""
        return as_tuple(self.log.refused_origin), self.log.refused_size

    def lifetimes(self):
        """Stop, and give the lower, upper, size and origin of each that was kept. Call it once."""
        cdef Log* log = &self.log
        cdef size_t index
        cdef Lifetime* lifetime
        self.stop()
        if not log.history.most_others:
            return []
        for index in range(log.live.capacity):
            lifetime = <Lifetime*>log.live.entries[index].value
            if lifetime != NULL:
                lifetime.upper = log.now
                log.totals.missed += not history_add(&log.history, lifetime, log.peak)
        history_prune(&log.history, log.peak)
        return [
            (kept.lower, kept.upper, kept.size, as_tuple(log.sites[kept.site].origin))
            for kept in log.history.lifetimes[:log.history.count]
        ]


cdef tuple as_tuple(Origin origin):
    return origin.user, origin.library, origin.in_worker


# Call these with the lock.

cdef inline void* key_of(Origin origin) noexcept nogil:
    """Never NULL. A line has under 30 bits."""
    return <void*>(<uintptr_t>origin.user << 32 | origin.library << 2 | origin.in_worker << 1 | 1)


cdef inline uint32_t site_of(Log* log, Origin origin) noexcept nogil:
    cdef uintptr_t index = <uintptr_t>address_map_get(&log.site_indices, key_of(origin))
    if index or log.site_count == MOST_SITES:
        return index
    index = log.site_count
    if not address_map_add(&log.site_indices, key_of(origin), <void*>index):
        return 0
    log.sites[index].origin = origin
    log.site_count += 1
    return index


cdef inline Site* site_to_change(Log* log, uint32_t index) noexcept nogil:
    cdef Site* site = &log.sites[index]
    if site.saved_peak != log.peak:
        site.saved, site.saved_peak = site.live, log.peak
    return site


cdef inline Lifetime* new_lifetime(Log* log) noexcept nogil:
    cdef Lifetime* lifetime = log.spares
    if lifetime == NULL:
        return <Lifetime*>malloc(sizeof(Lifetime))
    log.spares = (<Lifetime**>lifetime)[0]
    return lifetime


cdef inline void start(Log* log, void* key, size_t size, Origin origin) noexcept nogil:
    cdef Lifetime* lifetime = new_lifetime(log)
    if lifetime == NULL or not address_map_add(&log.live, key, lifetime):
        free(lifetime)
        log.totals.missed += 1
        return
    lifetime[0] = Lifetime(log.now, 0, size, site_of(log, origin))
    cdef Site* site = site_to_change(log, lifetime.site)
    site.live.bytes += size
    site.live.count += 1
    log.totals.live_bytes += size
    log.totals.allocations += 1
    if log.totals.live_bytes > log.totals.peak_bytes:
        log.totals.peak_bytes, log.peak = log.totals.live_bytes, log.now
    log.now += 1


cdef inline void end(Log* log, Lifetime* lifetime) noexcept nogil:
    cdef Site* site = site_to_change(log, lifetime.site)
    site.live.bytes -= lifetime.size
    site.live.count -= 1
    log.totals.live_bytes -= lifetime.size
    lifetime.upper = log.now
    log.now += 1
    if log.history.most_others:
        log.totals.missed += not history_add(&log.history, lifetime, log.peak)
    (<Lifetime**>lifetime)[0], log.spares = log.spares, lifetime


# What allocators call.

cdef void record_start(int memory, void* key, size_t size, Origin origin) noexcept nogil:
    lock(mutex)
    cdef Log* log = logs[memory]
    while log != NULL:
        start(log, key, size, origin)
        log = log.next
    unlock(mutex)


cdef void record_end(int memory, void* key) noexcept nogil:
    cdef Lifetime* lifetime
    lock(mutex)
    cdef Log* log = logs[memory]
    while log != NULL:
        lifetime = <Lifetime*>address_map_pop(&log.live, key)
        if lifetime != NULL:  # else it is older than this recorder
            end(log, lifetime)
        log = log.next
    unlock(mutex)


cdef void record_refusal(int memory, size_t size, Origin origin) noexcept nogil:
    lock(mutex)
    cdef Log* log = logs[memory]
    while log != NULL:
        log.totals.refusals += 1
        log.refused_size, log.refused_origin = size, origin
        log = log.next
    unlock(mutex)


cdef void change_key(int memory, void* key, void* new_key) noexcept nogil:
    cdef void* lifetime
    lock(mutex)
    cdef Log* log = logs[memory]
    while log != NULL:
        lifetime = address_map_pop(&log.live, key)
        if lifetime != NULL:
            address_map_add(&log.live, new_key, lifetime)  # the pop has left room
        log = log.next
    unlock(mutex)
