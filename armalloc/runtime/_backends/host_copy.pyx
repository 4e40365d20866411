"""Copies between host arrays. Its threads are plain C's, so they never wait for the GIL."""

cimport numpy as cnp
from libc.string cimport memcpy

import os

import numpy as np

cnp.import_array()


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void*, void* (*function)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

# One core moves a fraction of what the bus to a card does. Two cores gain too little to bother.
cdef enum:
    LEAST_CORES = 4
    MOST_THREADS = 8
    BYTES_PER_THREAD = 2 << 20


cdef struct Part:
    char* target
    char* source
    size_t size
    pthread_t thread
    bint has_thread


cdef void* copy_part(void* argument) noexcept nogil:
    cdef Part* part = <Part*>argument
    memcpy(part.target, part.source, part.size)
    return NULL


def copy_array(cnp.ndarray target not None, cnp.ndarray source not None, size_t callers=1):
    """Copy between disjoint arrays; large ones on several cores, split among `callers` threads."""
    cdef size_t size = cnp.PyArray_NBYTES(target), cores, index
    cdef size_t count = min(size // BYTES_PER_THREAD, MOST_THREADS)
    cdef Part parts[MOST_THREADS]
    if count > 1:
        cores = len(os.sched_getaffinity(0))
        count = min(count, cores // callers) if cores >= LEAST_CORES else 1
    if count < 2 or not is_plain_copy(target, source):
        np.copyto(target, source)
        return
    for index in range(count):
        parts[index].target = cnp.PyArray_BYTES(target) + size // count * index
        parts[index].source = cnp.PyArray_BYTES(source) + size // count * index
        parts[index].size = size // count + (size % count if index == count - 1 else 0)
    with nogil:
        for index in range(count):
            parts[index].has_thread = index < count - 1 and not pthread_create(
                &parts[index].thread, NULL, copy_part, &parts[index]
            )
            if not parts[index].has_thread:
                copy_part(&parts[index])
        for index in range(count):
            if parts[index].has_thread:
                pthread_join(parts[index].thread, NULL)


cdef bint is_plain_copy(cnp.ndarray target, cnp.ndarray source) except -1:
    return (
        cnp.PyArray_IS_C_CONTIGUOUS(target)
        and cnp.PyArray_IS_C_CONTIGUOUS(source)
        and cnp.PyArray_ISWRITEABLE(target)
        and cnp.PyArray_SAMESHAPE(target, source)
        and target.dtype == source.dtype
        and not target.dtype.hasobject
    )
