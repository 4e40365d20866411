# A hash table from addresses to pointers, with linear probing. Needs no GIL; the caller locks.

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free


cdef struct AddressEntry:
    void* key  # NULL where vacant
    void* value

# All zeros is an empty table. At most half of the entries are in use.
cdef struct AddressMap:
    AddressEntry* entries
    size_t capacity  # 0 or a power of two
    size_t count


cdef inline size_t address_map_home(AddressMap* table, void* key) noexcept nogil:
    cdef uint64_t mixed = <uint64_t><uintptr_t>key * 0x9E3779B97F4A7C15ULL
    return (mixed >> 32) & (table.capacity - 1)


cdef inline AddressEntry* address_map_probe(AddressMap* table, void* key) noexcept nogil:
    """The key's entry, or the vacant one where it would go."""
    cdef size_t index = address_map_home(table, key)
    while table.entries[index].key != key and table.entries[index].key != NULL:
        index = (index + 1) & (table.capacity - 1)
    return &table.entries[index]


cdef inline bint address_map_grow(AddressMap* table) noexcept nogil:
    cdef AddressMap old = table[0]
    cdef size_t index, capacity = max(old.capacity * 2, <size_t>256)
    cdef AddressEntry* entries = <AddressEntry*>calloc(capacity, sizeof(AddressEntry))
    if entries == NULL:
        return False
    table.entries, table.capacity = entries, capacity
    for index in range(old.capacity):
        if old.entries[index].key != NULL:
            address_map_probe(table, old.entries[index].key)[0] = old.entries[index]
    free(old.entries)
    return True


cdef inline bint address_map_has_room(AddressMap* table) noexcept nogil:
    return table.count * 2 < table.capacity


cdef inline void address_map_put(AddressMap* table, void* key, void* value) noexcept nogil:
    """Add a key that is not there, to a table that has room."""
    cdef AddressEntry* entry = address_map_probe(table, key)
    entry.key, entry.value = key, value
    table.count += 1


cdef inline bint address_map_add(AddressMap* table, void* key, void* value) noexcept nogil:
    """Add a key that is not there. False where memory ran out."""
    if not (address_map_has_room(table) or address_map_grow(table)):
        return False
    address_map_put(table, key, value)
    return True


cdef inline void* address_map_get(AddressMap* table, void* key) noexcept nogil:
    return address_map_probe(table, key).value if table.count else NULL


cdef inline void* address_map_pop(AddressMap* table, void* key) noexcept nogil:
    if table.count == 0:
        return NULL
    cdef AddressEntry* entries = table.entries
    cdef size_t mask = table.capacity - 1
    cdef size_t gap = address_map_probe(table, key) - entries
    cdef void* value = entries[gap].value
    if value == NULL:
        return NULL
    # Move back the later entries whose probes pass through the gap.
    cdef size_t index = (gap + 1) & mask
    while entries[index].key != NULL:
        if (index - address_map_home(table, entries[index].key)) & mask >= (index - gap) & mask:
            entries[gap] = entries[index]
            gap = index
        index = (index + 1) & mask
    entries[gap].key = entries[gap].value = NULL
    table.count -= 1
    return value
