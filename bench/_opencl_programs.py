"""Programs on PyOpenCL and on unmodified libraries. Run one by name, with or without --install."""

import hashlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench._in_fresh_process import peak_resident

Program = Callable[[], Any]


def image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def arithmetic() -> Program:
    """Small arrays, on which the host's work for each counts most."""
    import pyopencl as cl
    import pyopencl.array as cla

    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    start = image(128, 128)

    def run() -> np.ndarray:
        x = cla.to_device(queue, start)
        for _ in range(300):
            x = (x * x + x) * 0.25 + 0.1
        return x.get()

    return run


def gputools_ssim() -> Program:
    from gputools.metrics import ssim

    x = image(2048, 2048)
    return lambda: ssim(x, x * x)


def gputools_mixed() -> Program:
    """Arrays, and then images, which no pool serves."""
    import gputools

    x = image(64, 256, 256)
    return lambda: gputools.scale(gputools.gaussian_filter(x, 1), (1, 1.5, 1.5), "linear")


def silx() -> Program:
    from silx.opencl.convolution import Convolution
    from silx.opencl.statistics import Statistics

    x = image(1536, 1536)

    def run() -> np.ndarray:
        smooth = Convolution(x.shape, np.ones(5, np.float32) / 5)(x)
        return smooth / Statistics(template=smooth)(smooth).max

    return run


def pyfai() -> Program:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    integrator = AzimuthalIntegrator(0.1, 0.04, 0.04, detector="Pilatus300k", wavelength=1e-10)
    x = image(*integrator.detector.shape)
    method = ("bbox", "csr", "opencl")
    return lambda: [integrator.integrate1d(x, 500, method=method).intensity for _ in range(10)]


# What each program needs.
LIBRARIES = {
    "arithmetic": "pyopencl",
    "gputools_ssim": "gputools",
    "gputools_mixed": "gputools",
    "silx": "silx",
    "pyfai": "pyFAI",
}


def main(name: str, *options: str) -> None:
    if "--install" in options:
        import armalloc.opencl

        armalloc.opencl.install()
    program = globals()[name]()
    program()  # which builds its kernels
    cpu, start = time.process_time(), time.perf_counter()
    for _ in range(3):
        digest = hashlib.sha256(np.ascontiguousarray(program())).hexdigest()
    costs = {"seconds": time.process_time() - cpu, "wall": time.perf_counter() - start}
    print(json.dumps(costs | {"resident": peak_resident(), "result": digest}))


if __name__ == "__main__":
    main(*sys.argv[1:])
