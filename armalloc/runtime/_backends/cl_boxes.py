"""Copies and views of a part of a tensor that is on a device."""

import itertools

import pyopencl as cl

from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import Device
from armalloc.opencl._driver.status import device_allocation
from armalloc.runtime._backends.base import Box
from armalloc.runtime._backends.cl_arrays import DeviceMemory


def view_of_box(device: Device, queue: cl.CommandQueue, box: Box) -> DeviceMemory | None:
    """A sub-buffer for a contiguous box, or None if it does not start where one can."""
    if not box.nbytes or not (box.start or box.ranges):
        return DeviceMemory(box.memory.buffer, queue)
    whole = box.memory.whole_view()
    origin = whole.storage.origin + whole.offset + box.start
    if origin % device.alignment:
        return None
    return DeviceMemory(whole.storage.cutter.cut_sparingly(origin, box.nbytes), queue)


def copy_box(device: Device, queue: cl.CommandQueue, source: Box, target: Box) -> None:
    """Copy between boxes of one shape."""
    if not source.nbytes:
        return
    every = zip(source.shape, source.strides, target.strides, strict=True)
    axes, row = [each for each in every if each[0] > 1], source.info.dtype.itemsize
    while axes and axes[-1][1:] == (row, row):
        row *= axes.pop()[0]
    # Only kernels may touch some of Arm's imports, so there each row is a copy of its own.
    rows = axes.pop() if axes and extensions.ARM_IMPORT not in device.extensions else None
    for index in itertools.product(*(range(length) for length, _, _ in axes)):
        start, to = (
            box.start + sum(at * axis[side] for at, axis in zip(index, axes, strict=True))
            for side, box in ((1, source), (2, target))
        )
        if rows is None:
            device.copy(queue, (source.memory.buffer, start), (target.memory.buffer, to), row)
            continue
        count, source_pitch, target_pitch = rows
        with device_allocation(count * row):
            cl.enqueue_copy(
                queue,
                target.memory.buffer,
                source.memory.buffer,
                src_origin=divmod(start, source_pitch)[::-1],
                dst_origin=divmod(to, target_pitch)[::-1],
                region=(row, count),
                src_pitches=(source_pitch,),
                dst_pitches=(target_pitch,),
            )
