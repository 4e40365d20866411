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
    from armalloc.opencl._driver.device import Device, new_queue
    from armalloc.opencl._memory import mechanisms

    queue = new_queue(cl.Context([device]))
    probed = Device.of(queue)
    regions, importer = mechanisms.for_regions(probed), mechanisms.for_imports(probed)
    own_arrays = "copied"
    if importer and (terms := importer.sharing(probed)):
        own_arrays = f"shared, by {importer.name}, if aligned to {terms.alignment} bytes"
    dma_bufs = sorted(probed.extensions & {extensions.ARM_DMA_BUF, extensions.KHR_DMA_BUF})
    return {
        "driver": f"{device.platform.name} {device.driver_version}",
        "alignment": f"{probed.alignment} bytes",
        "largest buffer": f"{probed.max_buffer_size:,} bytes",
        "default placement": ClAllocator(queue).placement,
        "mechanism": regions.name if regions else mechanisms.STAGING,
        "host regions": "shared (zero-copy)" if regions else "copied",
        "your own arrays": own_arrays,
        "dma-bufs": f"shared, by {dma_bufs[0]}" if dma_bufs else "copied",
    }
