"""Which file lies behind an address, as the kernel lists it."""

from typing import NamedTuple


class MemoryMap(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    is_shared: bool
    offset: int  # of `start`, in the file
    device: bytes
    inode: int  # 0 if there is no file


def memory_map_at(address: int) -> MemoryMap | None:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            addresses, mode, offset, device, inode, *_ = line.split()
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            if start <= address < end:
                is_shared = mode.endswith(b"s")
                return MemoryMap(start, end, is_shared, int(offset, 16), device, int(inode))
    return None
