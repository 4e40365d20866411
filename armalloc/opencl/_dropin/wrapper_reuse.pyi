"""Reuses pyopencl's wrapper objects. All that relies on pyopencl's internals is here."""

from typing import final

import pyopencl as cl

from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._dropin.sub_buffer import SubBuffer

@final
class ReusingSubBuffer(SubBuffer): ...

PooledBuffer: type[cl.Buffer]

def passes_trial(factory: SubBufferFactory) -> bool: ...
