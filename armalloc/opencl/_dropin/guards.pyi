"""Poison and guard bytes in device memory, for `debug=True`."""

from typing import final

import pyopencl
from typing_extensions import Self

from armalloc._dropin.debug import Ledger
from armalloc.opencl._driver.sub_buffers import Cutter

@final
class Guards:
    def __new__(cls, queue: pyopencl.CommandQueue, ledger: Ledger) -> Self: ...
    def arm(self, key: int, cutter: Cutter, offset: int, size: int) -> None: ...
    def disarm(self, key: int) -> None: ...
    def inspect(self) -> None: ...
