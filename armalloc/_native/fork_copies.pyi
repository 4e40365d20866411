"""Gives a forked child a private copy of memory that belongs to a driver."""

from typing_extensions import Self, disjoint_base

@disjoint_base
class ForkCopy:
    def __new__(cls, address: int, size: int, owner: object) -> Self: ...
