"""A point in several queues at once."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.time cimport monotonic
from libc.stdint cimport int32_t, uintptr_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport usleep

from armalloc.opencl._driver.entry_points cimport EVENT_COMMAND_EXECUTION_STATUS, check, cl

cdef enum:
    LONGEST_SLEEP_MICROSECONDS = 2000


@cython.final
cdef class Fence:
    """Passes once all that the queues hold now is done, in order or not. It holds nothing back."""

    def __cinit__(self, tuple queues):
        cdef uintptr_t queue
        cdef int32_t status
        self.markers = <void**>calloc(len(queues), sizeof(void*))
        if self.markers == NULL:
            raise MemoryError
        for queue in queues:
            with nogil:
                status = cl.clEnqueueMarkerWithWaitList(
                    <void*>queue, 0, NULL, &self.markers[self.count]
                )
                if status == 0:
                    self.count += 1
                    status = cl.clFlush(<void*>queue)  # or the marker might never start
            check(status, "clEnqueueMarker")

    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.count):
            cl.clReleaseEvent(self.markers[index])
        free(self.markers)

    cdef bint has_passed(self) except -1:
        cdef int32_t state = 1, status
        cdef Py_ssize_t index
        for index in range(self.count):
            status = cl.clGetEventInfo(
                self.markers[index], EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL
            )
            check(status, "clGetEventInfo")
            if state > 0:
                return False
        return True

    cdef bint wait(self, double seconds) except -1:
        """Never for ever: a queue may be waiting for a user event that the caller will set."""
        cdef double start = monotonic(), waited
        while not self.has_passed():
            waited = monotonic() - start
            if waited >= seconds:
                self.overdue = True
                return False
            PyErr_CheckSignals()
            with nogil:
                usleep(<int>min(waited * 1e6 / 16, <double>LONGEST_SLEEP_MICROSECONDS))
        return True
