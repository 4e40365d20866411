"""The fields of a view that a tensor reads on its hot path, and the count of its maps.

Ctrl-C strikes only in Python code, so here it cannot come between a map and its count.
"""

cimport cython

from armalloc.memory._expired cimport make_read_only

from threading import RLock

from armalloc.errors import StateError


cdef class View:
    """One tensor's bytes within a storage. Each kind of storage has its own subclass.

    Maps nest: only the outermost does any work.
    """

    def __cinit__(self):
        self.lock = RLock()

    def map(self, queue, bint read=True, bint write=True):
        with self.lock:
            if self.host is None:
                self.host = self._new_host_array()
            if not self.maps:
                self.written = False
                try:
                    self._open(queue, read)
                except KeyboardInterrupt:
                    self._close(queue, False)
                    raise
            elif read:
                self._require_readable()
            self.maps += 1
            self.written |= write
            return self.host

    def map_temporary(self, queue):
        """As `map`, for a user: a write after the last unmap could be lost, so it is refused."""
        with self.lock:
            host = self.map(queue)
            if self.temporary is None:
                self.temporary = host.view()
            return self.temporary

    def unmap(self, queue):
        with self.lock:
            if not self.maps:
                raise StateError("this memory is not mapped; call unmap() once for each map()")
            self.maps -= 1
            if not self.maps:
                if self.temporary is not None:
                    make_read_only(self.temporary)
                    self.temporary = None
                try:
                    self._close(queue, self.written)
                except KeyboardInterrupt:
                    self._close(queue, self.written)
                    raise

    def mapped(self, queue, bint read=True, bint write=True):
        return Mapped(self, queue, read, write)


@cython.final
cdef class Mapped:
    cdef object view, queue
    cdef bint read, write

    def __cinit__(self, view, queue, bint read, bint write):
        self.view, self.queue, self.read, self.write = view, queue, read, write

    def __enter__(self):
        return self.view.map(self.queue, self.read, self.write)

    def __exit__(self, *_):
        self.view.unmap(self.queue)
