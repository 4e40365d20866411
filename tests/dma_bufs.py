"""Dma-bufs for tests. DMA_BUF_EXPORTER chooses their kind; a memfd stands in by default."""

import contextlib
import fcntl
import os
import struct
from mmap import PAGESIZE, mmap

from tests.support import new_memfd

EXPORTER = os.environ.get("DMA_BUF_EXPORTER", "memfd")

# From linux/udmabuf.h, linux/dma-heap.h and linux/dma-buf.h.
_UDMABUF_CREATE, _HEAP_ALLOC, _SYNC = 0x40187542, 0xC0184800, 0x40086200
_SYNC_READ_WRITE, _SYNC_END = 3, 4


def _from_udmabuf(size):
    with open(new_memfd(size), "rb") as pages, open("/dev/udmabuf", "r+b", 0) as device:
        fcntl.fcntl(pages, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        request = bytearray(struct.pack("IIQQ", pages.fileno(), 0, 0, size))
        return fcntl.ioctl(device, _UDMABUF_CREATE, request)


def _from_heap(size):
    with open("/dev/dma_heap/system", "rb", 0) as device:
        request = bytearray(struct.pack("QIIQ", size, 0, os.O_RDWR, 0))
        fcntl.ioctl(device, _HEAP_ALLOC, request)
        return struct.unpack("QIIQ", request)[1]


def new_descriptor(size):
    """The caller closes it. A real dma-buf has whole pages."""
    if EXPORTER == "memfd":
        return new_memfd(size)
    export = {"udmabuf": _from_udmabuf, "heap": _from_heap}[EXPORTER]
    return export(-(-size // PAGESIZE) * PAGESIZE)


@contextlib.contextmanager
def mapped(fd):
    """As an owner reaches a dma-buf, which has no `read` or `write`."""

    def sync(flags):
        if EXPORTER != "memfd":
            fcntl.ioctl(fd, _SYNC, struct.pack("Q", flags))

    with mmap(fd, os.fstat(fd).st_size) as pages:
        sync(_SYNC_READ_WRITE)
        yield pages
        sync(_SYNC_READ_WRITE | _SYNC_END)


class Frame:
    def __init__(self, fd, size):
        self.fd, self.size = fd, size

    def read(self):
        with mapped(self.fd) as pages:
            return pages[: self.size]

    def write(self, data):
        with mapped(self.fd) as pages:
            pages.write(data)


@contextlib.contextmanager
def new_dma_buf(size):
    frame = Frame(new_descriptor(size), size)
    try:
        yield frame
    finally:
        os.close(frame.fd)
