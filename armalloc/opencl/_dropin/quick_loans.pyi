"""The quick route by which a pool lends. All that rests on pyopencl's insides is here."""

from typing import final

import pyopencl as cl

from armalloc.opencl._driver.sub_buffers import SubBufferFactory
from armalloc.opencl._dropin.cut import Cut

@final
class QuickCut(Cut): ...

PooledBuffer: type[cl.Buffer]

def passes_trial(factory: SubBufferFactory) -> bool: ...
