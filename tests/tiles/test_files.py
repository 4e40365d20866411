"""Memmaps, Zarr and HDF5, in and out, and the memory that stays resident."""

import os
import threading
import time

import h5py
import numpy as np
import pytest

import armalloc as am
from armalloc._tiles.datasets import dataset_of
from armalloc._tiles.scheduler import run_tiles
from tests.support import SANITIZED, run_python
from tests.tiles.functions import Watched, assert_same, blur, noise

zarr = pytest.importorskip("zarr")
IMAGE = noise(900, 500)


def stored(kind, path, chunks=(130, 200)):
    """Two handles of one new array."""
    if kind == "memmap":
        first = np.lib.format.open_memmap(path, "w+", IMAGE.dtype, IMAGE.shape)
        return first, np.load(path, mmap_mode="r+")
    if kind == "zarr":
        first = zarr.open_array(path, mode="w", shape=IMAGE.shape, chunks=chunks, dtype="f4")
        return first, zarr.open_array(os.path.relpath(path), mode="r+")
    file = h5py.File(path, "w")
    return file.create_dataset("x", IMAGE.shape, "f4", chunks=chunks), file["x"]


@pytest.mark.parametrize("kind", ["memmap", "zarr", "hdf5"])
@pytest.mark.parametrize(("halo", "limit"), [(2, None), ((2, 2), "3MiB")])
def test_from_file_to_file(kind, halo, limit, tmp_path):
    source, _ = stored(kind, tmp_path / "in")
    target, reopened = stored(kind, tmp_path / "out", (300, 90))
    source[:] = IMAGE
    assert am.map_tiles(blur, source, halo=halo, out=target, memory_limit=limit) is target
    assert_same(np.asarray(reopened[:]), blur(IMAGE))
    assert am.map_tiles(np.max, source, halo=0, reduce=max, memory_limit=limit) == IMAGE.max()


def test_threads_that_share_a_zarr_chunk_lose_no_write(tmp_path):
    target, _ = stored("zarr", tmp_path / "out", (450, 500))
    rows = [(slice(row, row + 30),) for row in range(0, 900, 30)]
    storage = dataset_of(target, "out", threading.Lock(), limited=False)
    run_tiles(len(rows), [lambda n: storage.write(rows[n], IMAGE[rows[n]])] * 4)
    assert_same(target[:], IMAGE)


@pytest.mark.parametrize("kind", ["memmap", "zarr", "hdf5"])
def test_out_may_not_be_the_input_opened_again(kind, tmp_path):
    source, again = stored(kind, tmp_path / "in")
    with pytest.raises(am.TraceError, match="out overlaps input 1"):
        am.map_tiles(blur, source, halo=2, out=again)


def test_out_may_be_another_part_of_the_same_file(tmp_path):
    np.concatenate([IMAGE, IMAGE]).tofile(tmp_path / "both")
    source, target = (
        np.memmap(tmp_path / "both", "f4", "r+", offset, IMAGE.shape)
        for offset in (0, IMAGE.nbytes)
    )
    am.map_tiles(blur, source, halo=2, out=target, memory_limit="2MiB")
    assert_same(np.fromfile(tmp_path / "both", "f4"), np.stack([IMAGE, blur(IMAGE)]).ravel())


def test_changes_to_a_copy_on_write_memmap_survive(tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros_like(IMAGE))
    source, target = (np.load(tmp_path / "zeros.npy", mmap_mode="c") for _ in range(2))
    source[:] = IMAGE
    assert_same(am.map_tiles(blur, source, halo=2, memory_limit="2MiB"), blur(IMAGE))
    am.map_tiles(blur, IMAGE, halo=2, out=target, memory_limit="2MiB")
    assert (source == IMAGE).all() and (target == blur(IMAGE)).all()


class Wrapper:
    """The least that an input or an output must have. It is not thread-safe."""

    busy = False

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        assert not Wrapper.busy
        Wrapper.busy = True
        time.sleep(0.001)
        Wrapper.busy = False
        return self.array[index]

    def __setitem__(self, index, part):
        self[index][...] = part


def test_anything_with_a_shape_a_dtype_and_slicing():
    x, out = noise(4000, 500), Wrapper(np.zeros((4000, 500), np.float32))
    am.map_tiles(blur, Wrapper(x), halo=2, out=out, threads=4)
    assert_same(out.array, blur(x))
    for source, target in ((Wrapper(x), x), (x, Wrapper(x))):
        with pytest.raises(am.TraceError, match="overlaps"):
            am.map_tiles(blur, source, halo=2, out=target)
    with pytest.raises(am.TraceError, match="a slice of input 1 is a masked array"):
        am.map_tiles(blur, Wrapper(np.ma.masked_less(x, 5)), halo=2)


def test_a_function_that_needs_more_for_some_data_gets_smaller_tiles():
    def fn(x):
        return x + x[x > 0].repeat(100).sum() * 0

    x, watched = np.pad(noise(4000, 500), ((200, 200), (0, 0))), Watched(fn)
    x[0, 0] = -1  # or the last calls would be those of the check on empty corners
    assert_same(am.map_tiles(watched, x, halo=0, memory_limit="24MiB", threads=1), x)
    assert watched.shapes[-2][0] * 500 * 4 * 100 < 24 << 20 < max(watched.shapes)[0] * 500 * 4 * 100


@pytest.mark.skipif(SANITIZED, reason="a sanitizer keeps memory of its own")
@pytest.mark.parametrize(("halo", "order"), [((2, 2), "C"), (2, "F")])
def test_a_memmap_s_pages_do_not_stay_resident(halo, order, tmp_path):
    grown = run_python(f"""
        import numpy as np
        from armalloc import map_tiles
        from tests.tiles.functions import blur

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

        source, target = (
            np.memmap("{tmp_path}/" + name, "f4", "w+", shape=(2048, 4096), order="{order}")
            for name in "ab"
        )
        before = peak()
        map_tiles(blur, source, halo={halo}, out=target, memory_limit="24MiB", threads=8)
        print(peak() - before)
    """)
    assert int(grown) <= 24 << 20
