"""Finds out what a driver's counts tell of a sub-buffer, and by which route a pool can lend."""

import importlib
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from armalloc.opencl._driver.device import new_queue
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.quirks import hangs_on_user_events
from armalloc.opencl._driver.status import driver_resources
from armalloc.opencl._driver.sub_buffers import Cutter
from armalloc.opencl._dropin.cut import Cut

_PROBE_BYTES = 256


class Lending(NamedTuple):
    cut_type: type[Cut]
    counts_commands: bool  # queued commands raise a sub-buffer's reference count
    counts_maps: bool  # they do, and its map count tells a map from them


def lending_on(device: cl.Device) -> Lending:
    return found(device, "how a pool lends", lambda: _probe_lending(device))


def _probe_lending(device: cl.Device) -> Lending:
    with driver_resources("resources to set up a pool"):
        context = cl.Context([device])
        queue = new_queue(context)
        cutter = Cutter.of(cl.Buffer(context, cl.mem_flags.READ_WRITE, _PROBE_BYTES), [])
        part = cutter.cut(0, _PROBE_BYTES // 2)
        return Lending(_probe_route(cutter), *_probe_counts(queue, part))


def _probe_route(cutter: Cutter) -> type[Cut]:
    try:
        quick_loans = importlib.import_module("armalloc.opencl._dropin.quick_loans")
    except ImportError:  # pyopencl's layout is not the one that it knows
        return Cut
    quick: type[Cut] = quick_loans.QuickCut
    return quick if quick_loans.passes_trial(cutter) else Cut


def _probe_counts(queue: cl.CommandQueue, part: cl.Buffer) -> tuple[bool, bool]:
    if hangs_on_user_events(queue.device):
        return False, False
    at_rest = part.reference_count
    gate = cl.UserEvent(queue.context)
    try:
        cl.enqueue_fill_buffer(queue, part, b"\0", 0, part.size, wait_for=[gate])
        if part.reference_count == at_rest:
            return False, False
        mapping = cl.enqueue_map_buffer(
            queue, part, cl.map_flags.READ, 0, (part.size,), np.dtype(np.uint8), is_blocking=False
        )
        counted_while_queued = part.map_count > 0
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
    counts_maps = counted_while_queued and part.map_count > 0
    del mapping
    queue.finish()
    return True, counts_maps
