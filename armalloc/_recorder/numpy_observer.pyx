"""Tells the recorders and `trimming` of NumPy's arrays, whichever allocator makes them.

While either listens, the functions here stand in each allocator's record and pass every call on.
So no thread or context has to change its allocator, and nothing costs time afterwards.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject

from armalloc._native.nep49 cimport PyDataMem_Handler, PyDataMemAllocator
from armalloc._recorder.lines cimport find_origin
from armalloc._recorder.recorder cimport (
    HOST,
    change_key,
    record_end,
    record_refusal,
    record_start,
    running,
)
from armalloc._recorder.trimming cimport LARGE, count_end, count_start, is_counted, make_room

import weakref
from functools import partial

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    PyObject* PyDataMem_DefaultHandler

# NumPy's own functions, whose context is NULL, and then those that all pools share.
cdef PyDataMemAllocator originals[2]
cdef dict pools = {}  # weak references, by id
cdef object tell_of_refusal = None


def add_pool(pool):
    pools[id(pool)] = weakref.ref(pool, partial(pools.pop, id(pool)))
    update(pool._handler)


def on_refusal(function):
    """It is called inside the allocator, so it may only arrange for work to be done later."""
    global tell_of_refusal
    tell_of_refusal = function


def update_allocators():
    """Call it after a listener has come or gone."""
    update(<object>PyDataMem_DefaultHandler)
    for reference in pools.copy().values():
        if (pool := reference()) is not None:
            update(pool._handler)


cdef int update(capsule) except -1:
    cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>PyCapsule_GetPointer(
        capsule, "mem_handler"
    )
    cdef PyDataMemAllocator* original = original_for(handler.allocator.ctx)
    if original.malloc == NULL:
        original[0] = handler.allocator
    cdef PyDataMemAllocator functions = original[0]
    if running[HOST] or is_counted[HOST]:
        functions = PyDataMemAllocator(
            NULL, observed_malloc, observed_calloc, observed_realloc, observed_free
        )
    functions.ctx = handler.allocator.ctx
    handler.allocator = functions
    return 0


cdef inline PyDataMemAllocator* original_for(void* context) noexcept nogil:
    return &originals[context != NULL]


cdef inline void expect(size_t size) noexcept nogil:
    """The C library keeps what a driver frees, so the array must come afterwards to reuse it."""
    if size >= LARGE and is_counted[HOST]:
        with gil:
            make_room(size, HOST)


cdef inline void note(void* address, size_t size) noexcept nogil:
    if running[HOST]:
        with gil:
            if address == NULL:
                record_refusal(HOST, size, find_origin())
                if tell_of_refusal is not None:
                    tell_of_refusal()
            else:
                record_start(HOST, address, size, find_origin())
    if size >= LARGE and is_counted[HOST] and address != NULL:
        count_start(address, size)
        with gil:
            make_room(0, HOST)


cdef void* observed_malloc(void* context, size_t size) noexcept nogil:
    expect(size)
    cdef void* address = original_for(context).malloc(context, size)
    note(address, size)
    return address


cdef void* observed_calloc(void* context, size_t count, size_t item_size) noexcept nogil:
    expect(count * item_size)
    cdef void* address = original_for(context).calloc(context, count, item_size)
    note(address, count * item_size)
    return address


cdef void* observed_realloc(void* context, void* old_address, size_t size) noexcept nogil:
    """A resized array ends, and starts anew at the line that resized it."""
    cdef char meanwhile  # its address is the array's key, since another thread may get the old one
    change_key(HOST, old_address, &meanwhile)
    if is_counted[HOST]:
        count_end(old_address)
    cdef void* address = original_for(context).realloc(context, old_address, size)
    if address == NULL:
        change_key(HOST, &meanwhile, old_address)
    else:
        record_end(HOST, &meanwhile)
    note(address, size)
    return address


cdef void observed_free(void* context, void* address, size_t size) noexcept nogil:
    if running[HOST]:
        record_end(HOST, address)
    if size >= LARGE and is_counted[HOST]:
        count_end(address)
    original_for(context).free(context, address, size)
