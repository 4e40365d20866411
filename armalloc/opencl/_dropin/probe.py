"""Finds out whether pools can reuse pyopencl's wrapper objects."""

import importlib

import pyopencl as cl

from armalloc.opencl._driver.device import READ_WRITE
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.status import driver_resources
from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._dropin.sub_buffer import SubBuffer


def sub_buffer_type_in(context: cl.Context) -> type[SubBuffer]:
    return found(context.devices[0], "how a pool wraps its buffers", lambda: _probe(context))


def _probe(context: cl.Context) -> type[SubBuffer]:
    try:
        wrapper_reuse = importlib.import_module("armalloc.opencl._dropin.wrapper_reuse")
    except ImportError:  # pyopencl's layout is not the one that it knows
        return SubBuffer
    quick: type[SubBuffer] = wrapper_reuse.ReusingSubBuffer
    with driver_resources("resources to set up a pool"):
        factory = SubBufferFactory.of(cl.Buffer(context, READ_WRITE, 256), [])
        return quick if wrapper_reuse.passes_trial(factory) else SubBuffer
