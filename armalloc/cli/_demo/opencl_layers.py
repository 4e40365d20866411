"""The kernels in OpenCL, as layers: `layer(queue, *inputs, out)` on pyopencl Arrays."""

from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl

from armalloc.cli._demo.pipeline import Layers
from armalloc.opencl._driver.device import build_quietly

GROUP = (32, 4)


def launch(kernel: cl.Kernel, queue: cl.CommandQueue, *arrays: Any) -> None:
    height, width = arrays[-1].shape[:2]
    grid = (width + -width % GROUP[0], height + -height % GROUP[1])
    kernel(queue, grid, GROUP, *[a.data for a in arrays], height, width, *arrays[0].shape[:2])


def build(context: cl.Context) -> Layers:
    source = files(__package__).joinpath("kernels.cl").read_text()
    kernels = build_quietly(context, source).all_kernels()
    for kernel in kernels:
        kernel.set_scalar_arg_dtypes([None] * (kernel.num_args - 4) + [np.int32] * 4)
    return {kernel.function_name: partial(launch, kernel) for kernel in kernels}
