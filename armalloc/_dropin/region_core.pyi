"""The core of a pool whose memory comes from a driver, in regions that cannot move or shrink."""

from typing_extensions import disjoint_base

from armalloc._dropin.core import Core

@disjoint_base
class RegionCore(Core):
    def bin_number(self, size: int) -> int: ...
    def alloc_size(self, bin_number: int) -> int: ...
