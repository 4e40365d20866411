"""Copies and views of a part of a tensor that is on a device."""

import itertools
import threading
from functools import cached_property

import numpy as np
import pyopencl as cl

from armalloc.opencl._driver.device import Device, build_quietly
from armalloc.opencl._driver.status import device_allocation
from armalloc.runtime._backends.base import Box
from armalloc.runtime._backends.cl_arrays import DeviceMemory

# Several drivers get rectangular copies of sub-buffers wrong, and some imports allow only kernels.
_SOURCE = """
kernel void copy_box(global const uchar *from, ulong from_start, ulong from_row, ulong from_plane,
                     global uchar *to, ulong to_start, ulong to_row, ulong to_plane) {
    size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    to[to_start + z * to_plane + y * to_row + x] =
        from[from_start + z * from_plane + y * from_row + x];
}
"""


class Boxes:
    """Any thread may use it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()  # guards the kernel's arguments

    def view(self, queue: cl.CommandQueue, box: Box) -> DeviceMemory | None:
        """A sub-buffer for a contiguous box, or None if it does not start where one can."""
        if not box.nbytes or not (box.start or box.ranges):
            return DeviceMemory(box.memory.buffer, queue)
        whole = box.memory.whole_view()
        origin = whole.storage.origin + whole.offset + box.start
        if origin % self._device.alignment:
            return None
        return DeviceMemory(whole.storage.factory.create_or_share(origin, box.nbytes), queue)

    def copy(self, queue: cl.CommandQueue, source: Box, target: Box) -> None:
        """Copy between boxes of one shape."""
        if not source.nbytes:
            return
        every = zip(source.shape, source.strides, target.strides, strict=True)
        axes, row = [each for each in every if each[0] > 1], source.info.dtype.itemsize
        while axes and axes[-1][1:] == (row, row):
            row *= axes.pop()[0]
        if not axes:
            ends = ((box.memory.buffer, box.start) for box in (source, target))
            self._device.copy(queue, next(ends), next(ends), row)
            return
        *outer, planes, rows = [(1, 0, 0), *axes]
        for index in itertools.product(*(range(length) for length, _, _ in outer)):
            arguments = []
            for side, box in (1, source), (2, target):
                start = box.start + sum(
                    at * axis[side] for at, axis in zip(index, outer, strict=True)
                )
                arguments += [box.memory.buffer, *map(np.uint64, (start, rows[side], planes[side]))]
            with self._lock, device_allocation(source.nbytes):
                self._kernel(queue, (row, rows[0], planes[0]), None, *arguments)

    @cached_property
    def _kernel(self) -> cl.Kernel:
        return cl.Kernel(build_quietly(self._device.context, _SOURCE), "copy_box")
