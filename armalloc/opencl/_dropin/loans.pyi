"""The buffers that the OpenCL pool lends."""

from typing import final

import pyopencl

@final
class Cut: ...

PooledBuffer: type[pyopencl.Buffer]
