"""`map_tiles` from file to file, on files of four and of forty times its limit."""

import tempfile
from collections.abc import Iterator

from bench.harness import Figure, Options
from bench.tiles import costs, require

LIMIT = 32 << 20


def files(kind: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (costs(kind, folder, times * LIMIT, LIMIT) for times in (4, 40))
    for times, each in ((4, small), (40, large)):
        name = f"{kind} of {times} times the limit, resident"
        yield Figure(name, "B", [each["bytes"]], "the limit", [LIMIT], 1.0)
    name = f"{kind} of 40 times the limit"
    yield Figure(name, "B", [large["bytes"]], "4 times", [small["bytes"]], 1.1)
    yield Figure(name, "s", large["seconds"], "ten of 4 times", [10 * small["seconds"][0]], 1.2)


def figures(options: Options) -> Iterator[Figure]:
    yield from files("memmap")
    require("zarr", "h5py")
    yield from files("Zarr")
    yield from files("HDF5")
