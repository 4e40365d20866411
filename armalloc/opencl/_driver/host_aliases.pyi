"""Whole buffers over a parent's host memory, for a CPU driver that crashes on sub-buffers."""

from typing import final

import pyopencl as cl

@final
class HostAliases:
    def get_sub_region(self, origin: int, size: int, flags: int) -> cl.Buffer: ...
    def pose_as_part(self, handle: cl.Buffer, origin: int) -> None: ...

def aliases_of(parent: cl.Buffer) -> HostAliases | None: ...
