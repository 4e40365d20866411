"""What a device offers, and what the probes found."""

import pyopencl as cl

from armalloc.opencl import ClAllocator
from armalloc.opencl._driver import extensions
from armalloc.opencl._driver.device import Device
from armalloc.opencl._driver.interception import is_intercepted
from armalloc.opencl._memory import mechanisms


def summary(queue: cl.CommandQueue) -> dict[str, str]:
    device = Device.of(queue)
    regions, importer = mechanisms.for_regions(device), mechanisms.for_imports(device)
    arrays = mechanisms.for_arrays(device)
    own_arrays = "copied"
    if importer:
        terms = importer.terms(device)
        own_arrays = f"shared, by {importer.name}, if aligned to {terms.alignment} bytes"
        if terms.size_multiple > 1:
            own_arrays += f" and a multiple of {terms.size_multiple} bytes long"
    dma_bufs = sorted(device.extensions & {extensions.ARM_DMA_BUF, extensions.KHR_DMA_BUF})
    return {
        "driver": f"{queue.device.platform.name} {queue.device.driver_version}",
        "alignment": f"{device.alignment} bytes",
        "largest buffer": f"{device.max_buffer_size:,} bytes",
        "default placement": ClAllocator(queue).placement,
        "mechanism": regions.name if regions else mechanisms.STAGING,
        "host regions": "shared (zero-copy)" if regions else "copied",
        "loaded.empty arrays": f"shared, by {arrays.name}" if arrays else "copied",
        "your own arrays": own_arrays,
        "dma-bufs": f"shared, by {dma_bufs[0]}" if dma_bufs else "copied",
        "other queues": "seen and ordered" if is_intercepted(queue.context) else "not seen",
    }


def claims(queue: cl.CommandQueue) -> dict[str, str]:
    """What the driver says, of all that bears on sharing."""
    device = Device.of(queue)
    words = ("import", "external_memory", "host", "svm", "shared", "create_buffer")
    listed = sorted(name for name in device.extensions if any(word in name for word in words))
    return {
        "version": queue.device.version.strip(),
        "unified memory": "yes" if device.claims_host_memory else "no",
        "SVM capabilities": f"{device.svm_capabilities:#x}",
        "extensions": " ".join(listed) or "none for sharing",
    }


def finding(queue: cl.CommandQueue, mechanism: mechanisms.Mechanism) -> str:
    found = mechanism.finding(Device.of(queue))
    if isinstance(found, str):
        return f"no: {found}"
    return "shares, coherently" if found.coherent else "shares, through map and unmap"
