"""Poison and guard bytes in device memory, for `debug=True`."""

cimport cython

from armalloc._dropin.debug cimport GUARD, GUARD_BYTES, POISON, Ledger, is_intact

import pyopencl


@cython.final
cdef class Guards:
    """Works on a queue of its own, so that it never waits for the program's commands."""

    cdef object queue
    cdef Ledger ledger
    cdef dict armed  # key -> (a sub-buffer of the block and its guard, the ledger's entry)

    def __cinit__(self, queue, Ledger ledger not None):
        self.queue = pyopencl.CommandQueue(queue.context, queue.device)
        self.ledger = ledger
        self.armed = {}

    cdef int fill(self, buffer, unsigned char value, start, size) except -1:
        pyopencl.enqueue_fill_buffer(self.queue, buffer, bytes([value]), start, size).wait()
        return 0

    cdef bint is_overrun(self, buffer, size) except -1:
        guard = bytearray(<int>GUARD_BYTES)
        pyopencl.enqueue_copy(self.queue, guard, buffer, src_offset=size)
        return not is_intact(guard)

    def arm(self, key, cutter, offset, size):
        buffer = cutter.cut_sparingly(offset, size + GUARD_BYTES)
        self.fill(buffer, POISON, 0, size)
        self.fill(buffer, GUARD, size, GUARD_BYTES)
        self.armed[key] = buffer, self.ledger.add(key, size)

    def disarm(self, key):
        """Check and poison a block that no queue can touch any more."""
        buffer, entry = self.armed.pop(key, (None, None))
        if buffer is not None:
            overrun = self.is_overrun(buffer, entry[0])
            self.fill(buffer, POISON, 0, entry[0])
            if overrun:
                self.ledger.report(entry, True)

    def inspect(self):
        for key, armed in self.armed.copy().items():
            buffer, entry = armed
            # Another thread may have freed and reused the block during the read.
            if self.is_overrun(buffer, entry[0]) and self.armed.get(key) is armed:
                self.ledger.report(entry, False)
