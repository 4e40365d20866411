"""Finds out by which route a pool can lend."""

import importlib

import pyopencl as cl

from armalloc.opencl._driver.device import READ_WRITE
from armalloc.opencl._driver.findings import found
from armalloc.opencl._driver.status import driver_resources
from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._dropin.cut import Cut


def cut_type_in(context: cl.Context) -> type[Cut]:
    return found(context.devices[0], "how a pool lends", lambda: _probe(context))


def _probe(context: cl.Context) -> type[Cut]:
    try:
        quick_loans = importlib.import_module("armalloc.opencl._dropin.quick_loans")
    except ImportError:  # pyopencl's layout is not the one that it knows
        return Cut
    quick: type[Cut] = quick_loans.QuickCut
    with driver_resources("resources to set up a pool"):
        factory = SubBufferFactory.of(cl.Buffer(context, READ_WRITE, 256), [])
        return quick if quick_loans.passes_trial(factory) else Cut
