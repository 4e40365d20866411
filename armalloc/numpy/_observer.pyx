"""A NumPy data allocator that passes each call on, and notes which line of the user's made it.

It runs inside NumPy's `malloc`, so it executes no Python code and starts no garbage collection.
Nothing in it therefore lets go of the GIL, which guards all its fields. Where there is no GIL,
its critical section does.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from armalloc._native.address_map cimport AddressMap, address_map_add, address_map_pop
from armalloc._native.collector cimport pause_collector, resume_collector
from armalloc.numpy._history cimport History, Lifetime, history_add, history_prune
from armalloc.numpy._nep49 cimport PyDataMem_Handler, PyDataMemAllocator

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)

cdef extern from "frameobject.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    /* Without a GIL, only a thread itself may read its frames. */
    #ifdef Py_GIL_DISABLED
    #define frame_of_other(thread) NULL
    #else
    #define frame_of_other(thread) PyThreadState_GetFrame(thread)
    #endif
    """
    ctypedef struct PyFrameObject:
        pass

    # These four return new references.
    PyFrameObject* PyThreadState_GetFrame(PyThreadState* thread)
    PyFrameObject* frame_of_other(PyThreadState* thread)
    PyFrameObject* PyFrame_GetBack(PyFrameObject* frame)
    PyObject* code_of "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)
    int PyFrame_GetLasti(PyFrameObject* frame)
    int PyFrame_GetLineNumber(PyFrameObject* frame)

# Each of the user's lines has two indices: the odd one is for other threads' work on its behalf.
cdef enum:
    NO_LINE = 0  # no frame is the user's
    OVERFLOW = 1  # the lines that came after the table was full
    FIRST_LINE = 2
    MOST_LINES = 1 << 16
    CACHED_CALLS = 1 << 13

# Finding a frame's line takes time in proportion to its code, so answers are cached.
cdef struct CachedCall:
    PyObject* code  # a reference, so that no other code gets its address
    int instruction
    uint32_t line

cdef struct Tally:
    uint64_t bytes, arrays

# A new peak only moves `Observer.peak`. A line saves its share when it next changes.
cdef struct LineTally:
    Tally live, saved
    uint64_t saved_peak  # the peak that `saved` is the share of


@cython.final
@cython.no_gc
cdef class Observer:
    """Wraps the allocator that is current when it is made. It is never freed.

    A frame is the user's if its file's name starts with one of `own`, or else with none of
    `libraries` and lies in no site-packages. `most_others` bounds the lifetimes that are kept
    beside those of the peak; with 0, none at all are kept.
    """

    cdef PyDataMem_Handler handler
    cdef PyDataMemAllocator inner
    cdef object capsule, inner_capsule
    cdef tuple own, libraries
    cdef PyThreadState* main_thread
    cdef bint stopped
    cdef dict indices  # of lines, by file and number
    cdef CachedCall calls[CACHED_CALLS]
    cdef LineTally tallies[MOST_LINES]
    cdef AddressMap live  # each live array's Lifetime
    cdef Lifetime* spares  # a stack of ended records; each starts with the next one's address
    cdef History history
    cdef uint64_t now, peak  # ticks, from 1
    cdef uint64_t refused_size
    cdef uint32_t refused_line
    cdef readonly uint64_t live_bytes, peak_bytes, allocations, refusals
    cdef readonly uint64_t missed  # arrays that it had no memory to note

    def __cinit__(self, tuple own not None, tuple libraries not None, size_t most_others):
        self.own, self.libraries, self.indices = own, libraries, {}
        self.history.most_others = most_others
        self.now = 1
        self.inner_capsule = PyDataMem_GetHandler()
        self.handler = (
            <PyDataMem_Handler*>PyCapsule_GetPointer(self.inner_capsule, "mem_handler")
        )[0]
        self.inner = self.handler.allocator
        self.handler.allocator = PyDataMemAllocator(
            <void*>self, observed_malloc, observed_calloc, observed_realloc, observed_free
        )
        self.capsule = PyCapsule_New(&self.handler, "mem_handler", NULL)
        Py_INCREF(self)

    def install(self):
        """Become the allocator of the current context."""
        PyDataMem_SetHandler(self.capsule)

    def follow_this_thread(self):
        """Where a thread runs none of the user's code, take this thread's line.

        Call `stop` before this thread ends, and in a forked child.
        """
        self.main_thread = PyThreadState_Get()

    def stop(self):
        """From now on only pass calls on. What follows may be read only after this."""
        self.stopped = True

    def lines(self):
        """The file, the number, and whether another thread did the work, of each line's index.

        With no file, a description takes the number's place.
        """
        lines = {NO_LINE: (None, "outside your code", False), OVERFLOW: (None, "others", False)}
        with cython.critical_section(self):  # a thread may still be in it
            for (file, number), index in self.indices.items():
                lines[index], lines[index + 1] = (file, number, False), (file, number, True)
        return lines

    def at_peak(self):
        """The index, bytes and arrays of each line that had any at the peak."""
        cdef uint32_t index
        cdef Tally tally
        shares = []
        with cython.critical_section(self):
            for index in range(FIRST_LINE + 2 * len(self.indices)):
                self.save_share(&self.tallies[index])
                tally = self.tallies[index].saved
                if tally.arrays:
                    shares.append((index, tally.bytes, tally.arrays))
        return shares

    def last_refusal(self):
        """The index of its line, and its size."""
        return self.refused_line, self.refused_size

    def lifetimes(self):
        """The lower, upper, size and line of each array kept, survivors too. Call it once."""
        cdef size_t index
        cdef Lifetime* lifetime
        with cython.critical_section(self):
            for index in range(self.live.capacity):
                lifetime = <Lifetime*>self.live.entries[index].value
                if lifetime != NULL:
                    lifetime.upper = self.now
                    self.missed += not history_add(&self.history, lifetime, self.peak)
            history_prune(&self.history, self.peak)
        return [
            (kept.lower, kept.upper, kept.size, kept.line)
            for kept in self.history.lifetimes[:self.history.count]
        ]

    cdef uint32_t current_line(self) noexcept:
        cdef PyThreadState* thread = PyThreadState_Get()
        cdef bint collects = pause_collector()
        cdef uint32_t line = self.innermost_own(PyThreadState_GetFrame(thread))
        if line == NO_LINE and self.main_thread != NULL and self.main_thread != thread:
            line = self.innermost_own(frame_of_other(self.main_thread))
            line += line >= FIRST_LINE
        if collects:
            resume_collector()
        return line

    cdef uint32_t innermost_own(self, PyFrameObject* frame) noexcept:
        """It takes over the reference to `frame`."""
        cdef uint32_t line = NO_LINE
        cdef PyFrameObject* caller
        while frame != NULL:
            line = self.cached_line(frame)
            caller = PyFrame_GetBack(frame) if line == NO_LINE else NULL
            Py_XDECREF(<PyObject*>frame)
            frame = caller
        return line

    cdef uint32_t cached_line(self, PyFrameObject* frame) noexcept:
        cdef PyObject* code = code_of(frame)
        cdef PyObject* kind
        cdef PyObject* value
        cdef PyObject* traceback
        cdef int instruction = PyFrame_GetLasti(frame)
        cdef uint64_t mixed = (<uint64_t><uintptr_t>code * 31 + instruction) * 0x9E3779B97F4A7C15ULL
        cdef CachedCall* call = &self.calls[(mixed >> 32) & (CACHED_CALLS - 1)]
        cdef uint32_t line = call.line
        if call.code != code or call.instruction != instruction:
            PyErr_Fetch(&kind, &value, &traceback)
            line = self.index_of((<object>code).co_filename, PyFrame_GetLineNumber(frame))
            PyErr_Restore(kind, value, traceback)
            call.code, code = code, call.code
            call.instruction, call.line = instruction, line
        Py_XDECREF(code)
        return line

    cdef uint32_t index_of(self, file, int number) noexcept:
        cdef uint32_t unused = FIRST_LINE + 2 * len(self.indices)
        try:
            if not file.startswith(self.own) and (
                file.startswith(self.libraries)
                or "/site-packages/" in file
                or "/dist-packages/" in file
            ):
                return NO_LINE
            if unused == MOST_LINES:
                return self.indices.get((file, number), OVERFLOW)
            return self.indices.setdefault((file, number), unused)
        except MemoryError:
            return OVERFLOW

    cdef inline void save_share(self, LineTally* tally) noexcept:
        if tally.saved_peak != self.peak:
            tally.saved, tally.saved_peak = tally.live, self.peak

    cdef void begin(self, void* address, size_t size) noexcept:
        cdef uint32_t line = self.current_line()
        if address == NULL:
            self.refusals += 1
            self.refused_line, self.refused_size = line, size
            return
        cdef Lifetime* lifetime = self.spares
        if lifetime != NULL:
            self.spares = (<Lifetime**>lifetime)[0]
        else:
            lifetime = <Lifetime*>malloc(sizeof(Lifetime))
        if not self.remember(address, lifetime):
            return
        lifetime[0] = Lifetime(self.now, 0, size, line)
        cdef LineTally* tally = &self.tallies[line]
        self.save_share(tally)
        tally.live.bytes += size
        tally.live.arrays += 1
        self.live_bytes += size
        self.allocations += 1
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes, self.peak = self.live_bytes, self.now
        self.now += 1

    cdef bint remember(self, void* address, Lifetime* lifetime) noexcept:
        if lifetime != NULL and address_map_add(&self.live, address, lifetime):
            return True
        free(lifetime)
        self.missed += 1
        return False

    cdef void end(self, Lifetime* lifetime) noexcept:
        if lifetime == NULL:
            return
        cdef LineTally* tally = &self.tallies[lifetime.line]
        self.save_share(tally)
        tally.live.bytes -= lifetime.size
        tally.live.arrays -= 1
        self.live_bytes -= lifetime.size
        lifetime.upper = self.now
        self.now += 1
        if self.history.most_others:
            self.missed += not history_add(&self.history, lifetime, self.peak)
        (<Lifetime**>lifetime)[0], self.spares = self.spares, lifetime


# An address is forgotten before the inner allocator has it back, and may give it to another thread.

cdef Lifetime* forget(Observer observer, void* address, bint for_good) noexcept with gil:
    cdef Lifetime* lifetime = NULL
    with cython.critical_section(observer):
        if not observer.stopped:
            lifetime = <Lifetime*>address_map_pop(&observer.live, address)
            if for_good:
                observer.end(lifetime)
                lifetime = NULL
    return lifetime


cdef void note(
    Observer observer, void* address, size_t size, void* old_address, Lifetime* old
) noexcept with gil:
    """A resized array ends, and begins anew at the line that resized it."""
    with cython.critical_section(observer):
        if not observer.stopped:
            if address != NULL:
                observer.end(old)
            elif old != NULL:
                observer.remember(old_address, old)
            observer.begin(address, size)


cdef void* observed_malloc(void* observer, size_t size) noexcept nogil:
    cdef PyDataMemAllocator* inner = &(<Observer>observer).inner
    cdef void* address = inner.malloc(inner.ctx, size)
    if not (<Observer>observer).stopped:
        note(<Observer>observer, address, size, NULL, NULL)
    return address


cdef void* observed_calloc(void* observer, size_t count, size_t item_size) noexcept nogil:
    cdef PyDataMemAllocator* inner = &(<Observer>observer).inner
    cdef void* address = inner.calloc(inner.ctx, count, item_size)
    if not (<Observer>observer).stopped:
        note(<Observer>observer, address, count * item_size, NULL, NULL)
    return address


cdef void* observed_realloc(void* observer, void* old_address, size_t size) noexcept nogil:
    cdef PyDataMemAllocator* inner = &(<Observer>observer).inner
    cdef Lifetime* old = NULL
    if old_address != NULL and not (<Observer>observer).stopped:
        old = forget(<Observer>observer, old_address, False)
    cdef void* address = inner.realloc(inner.ctx, old_address, size)
    if not (<Observer>observer).stopped:
        note(<Observer>observer, address, size, old_address, old)
    return address


cdef void observed_free(void* observer, void* address, size_t size) noexcept nogil:
    cdef PyDataMemAllocator* inner = &(<Observer>observer).inner
    if address != NULL and not (<Observer>observer).stopped:
        forget(<Observer>observer, address, True)
    inner.free(inner.ctx, address, size)
