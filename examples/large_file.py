"""Shades a terrain file of 256 MiB into a picture, in 32 MiB of memory."""

import tempfile
from pathlib import Path

import numpy as np

import armalloc as am

SIDE = 8192


def hillshade(heights):
    """How brightly a sun in the north-west lights each point. It reaches one point each way."""
    south, east = np.gradient(heights)
    light = (1 + 0.7 * (south + east)) / np.sqrt(2 * (1 + south**2 + east**2))
    return (255 * np.clip(light, 0, 1)).astype(np.uint8)


def write_terrain(path):
    hills = np.sin(np.arange(SIDE, dtype=np.float32) / 90)
    with open(path, "wb") as file:
        for height in hills:
            file.write(60 * height * hills)


def peak_mib():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


with tempfile.TemporaryDirectory() as folder:
    write_terrain(f"{folder}/terrain.raw")
    terrain = np.memmap(f"{folder}/terrain.raw", np.float32, "r", shape=(SIDE, SIDE))
    picture = np.lib.format.open_memmap(f"{folder}/shaded.npy", "w+", np.uint8, terrain.shape)

    before = peak_mib()
    am.map_tiles(hillshade, terrain, halo=(1, 1), out=picture, memory_limit="32MiB", progress=True)
    print(f"{terrain.nbytes >> 20} MiB shaded in {peak_mib() - before} MiB")

    assert np.array_equal(picture[:200], hillshade(terrain[:201])[:200])
