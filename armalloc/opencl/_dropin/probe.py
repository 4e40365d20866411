"""Finds out how a driver shows that a sub-buffer is mapped."""

import numpy as np
import pyopencl as cl

from armalloc.opencl._driver.findings import found


def needs_map_count(device: cl.Device) -> bool:
    """Whether queued commands raise a sub-buffer's reference count, and its map count is right.

    A raised reference count alone would then keep every block from reuse until its queue is idle.
    """
    return found(device, "needs a map count", lambda: _probe(device))


def _probe(device: cl.Device) -> bool:
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    part = cl.Buffer(context, cl.mem_flags.READ_WRITE, 256).get_sub_region(0, 128)
    at_rest = part.reference_count
    gate = cl.UserEvent(context)
    try:
        cl.enqueue_fill_buffer(queue, part, b"\0", 0, part.size, wait_for=[gate])
        if part.reference_count == at_rest:
            return False
        mapping = cl.enqueue_map_buffer(
            queue, part, cl.map_flags.READ, 0, (part.size,), np.dtype(np.uint8), is_blocking=False
        )
        counted_while_queued = part.map_count > 0
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
    counted = counted_while_queued and part.map_count > 0
    del mapping
    queue.finish()
    return counted
