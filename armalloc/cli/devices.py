"""List the OpenCL devices, their alignment, and whether they share memory with the host."""

import argparse
from typing import TYPE_CHECKING

from armalloc.cli._console import SUCCESS, say

if TYPE_CHECKING:
    import pyopencl as cl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    import pyopencl as cl

    from armalloc.opencl._driver.device import DRIVER_ADVICE

    lines = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform_index, platform in enumerate(platforms):
        for index, device in enumerate(platform.get_devices()):
            lines.append(f"PYOPENCL_CTX={platform_index}:{index}  {device.name.strip()}")
            try:
                lines += [f"  {name:<22}{fact}" for name, fact in _facts(device).items()]
            except cl.Error as error:
                lines.append(f"  does not work: {str(error).splitlines()[0]}")
    say(*lines or [f"No OpenCL device; {DRIVER_ADVICE}."])
    return SUCCESS


def _facts(device: "cl.Device") -> dict[str, str]:
    import pyopencl as cl

    from armalloc.opencl import ClAllocator
    from armalloc.opencl._driver import extensions

    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    host = ClAllocator(queue, "host")
    probed = host._device
    if extensions.ARM_HOST in probed.extensions:
        own_arrays = f"shared, by {extensions.ARM_HOST}"
    elif probed.host_pointer_alignment:
        own_arrays = f"shared, if aligned to {probed.host_pointer_alignment} bytes"
    else:
        own_arrays = "copied"
    dma_bufs = sorted(probed.extensions & {extensions.ARM_DMA_BUF, extensions.KHR_DMA_BUF})
    return {
        "driver": f"{device.platform.name} {device.driver_version}",
        "alignment": f"{host.alignment} bytes",
        "largest buffer": f"{host.max_region_size:,} bytes",
        "default placement": ClAllocator(queue).placement,
        "host regions": "shared (zero-copy)" if host.zero_copy else "copied",
        "your own arrays": own_arrays,
        "dma-bufs": f"shared, by {dma_bufs[0]}" if dma_bufs else "copied",
    }
