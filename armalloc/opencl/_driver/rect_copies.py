"""Finds out whether a rectangular copy between sub-buffers lands in its target."""

import numpy as np
import pyopencl as cl

from armalloc.opencl._driver.device import new_queue
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.status import driver_resources

MISPLACED_RECTANGLES = (
    "this driver's rectangular copies between sub-buffers, such as tensors and pooled buffers, "
    "overwrite the wrong bytes; use a kernel for them"
)


def misplaces_rect_copies(device: cl.Device) -> bool:
    """Rusticl 26 writes at the source's offset. Other drivers are spared: a probe may crash one."""
    return device.platform.name == "rusticl" and found(
        device, "where rectangles land", lambda: _probe(device)
    )


def _probe(device: cl.Device) -> bool:
    size = max(device.mem_base_addr_align // 8, 16)
    ones, landed = np.ones(2 * size, np.uint8), np.zeros(2 * size, np.uint8)
    with driver_resources("resources to probe rectangular copies"):
        context = cl.Context([device])
        queue = new_queue(context)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        source, target = (cl.Buffer(context, flags, hostbuf=each) for each in (ones, landed))
        into, out_of, region = target[:size], source[size:], (size // 2, 2)
        cl.enqueue_copy(queue, into, out_of, src_origin=(0, 0), dst_origin=(0, 0), region=region)
        cl.enqueue_copy(queue, landed, target)
    return not landed[:size].all()
