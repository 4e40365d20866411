"""Dma-bufs with planes and padded rows."""

import contextlib
import errno
import fcntl
import os
import re
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import armalloc as am
from armalloc.memory._host_bytes import PAGE_SIZE
from tests.dma_bufs import EXPORTER, new_dma_buf
from tests.runtime.conftest import DATA, INFO, chain, copy

PICTURE = (np.arange(4800) % 251).astype(np.uint8).reshape(48, 100)
GREY = am.TensorInfo(PICTURE.shape, np.uint8)


def test_the_frames_are_of_the_kind_asked_for():
    with new_dma_buf(4096) as frame, open(f"/proc/self/fdinfo/{frame.fd}") as file:
        exporters = re.findall(r"exp_name:\s*(\w+)", file.read())
    assert exporters == {"memfd": [], "udmabuf": ["udmabuf"], "heap": ["system"]}[EXPORTER]


def test_a_ring_of_frames_leaks_nothing(load):
    with load(chain()) as loaded:
        loaded.run({"x": DATA})
        before = len(os.listdir("/proc/self/fd"))
        for step in range(20):
            with new_dma_buf(4096) as frame:
                frame.write(DATA + step)
                memory = am.DmaBuf(frame.fd, 4096)
            assert (loaded.run({"x": memory})["y"] == DATA + step).all()
        del memory
        assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("shape", [(6,), (6, 5), (6, 5, 3), (1, 5), (0, 5)])
@pytest.mark.parametrize(("offset", "padding"), [(0, 0), (0, 28), (4096, 0), (4099, 1)])
def test_a_plane_is_read_and_written_and_nothing_else(load, dtype, shape, offset, padding):
    info = am.TensorInfo(shape, dtype)
    values = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    rows = [row.tobytes() for row in values]
    plane = (b"\xff" * padding).join(rows)  # the last row has no padding
    stride = values.itemsize * int(np.prod(shape[1:])) + padding
    expected = (b"\xff" * offset + plane).ljust(8192, b"\xff")
    with new_dma_buf(8192) as frame, load(chain(info=info)) as loaded:
        frame.write(b"\xff" * 8192)
        memory = am.DmaBuf(frame.fd, len(plane), offset=offset, row_stride=stride)
        loaded.run({"x": values}, {"y": memory})
        assert frame.read() == expected
        assert (loaded.run({"x": memory})["y"] == values).all()


@pytest.mark.parametrize(("stride", "copied"), [(None, 0), (100, 0), (128, 4800)])
def test_only_padding_is_copied_on_the_host(stride, copied, caplog):
    with new_dma_buf(16384) as frame, am.Runtime().load(chain(info=GREY)) as loaded:
        memory = am.DmaBuf(frame.fd, 48 * (stride or 100), offset=100, row_stride=stride)
        loaded.run({"x": memory})
        assert loaded.bytes_copied == copied
        assert ["padded" in record.message for record in caplog.records] == [True] * bool(copied)


def test_an_import_is_not_taken_for_another_plane_or_stride(load):
    data = (np.arange(16384) % 253).astype(np.uint8)
    with new_dma_buf(data.size) as frame, load(chain(info=GREY)) as loaded:
        frame.write(data)
        for offset, stride in [(0, 100), (0, 128), (8192, 100), (0, 100)]:
            inputs = {"x": am.DmaBuf(frame.fd, 48 * stride, offset=offset, row_stride=stride)}
            loaded.import_inputs(inputs)
            expected = data[offset:][: 48 * stride].reshape(48, stride)[:, :100]
            assert (loaded.run(inputs)["y"] == expected).all()


@pytest.mark.parametrize(("offset", "copied"), [(4, 1024), (1020, 1024), (1024, 0)])
def test_planes_overlap_only_where_their_bytes_do(offset, copied):
    with new_dma_buf(4096) as frame, am.Runtime().load(chain(copy)) as loaded:
        frame.write(DATA)
        x, y = am.DmaBuf(frame.fd, 1024), am.DmaBuf(frame.fd, 1024, offset=offset)
        loaded.run({"x": x}, {"y": y})
        assert frame.read()[offset:][:1024] == DATA.tobytes()
        assert loaded.bytes_copied == copied


@pytest.mark.parametrize(
    ("size", "options", "refused"),
    [
        (4800, {}, False),
        (-(-4800 // PAGE_SIZE) * PAGE_SIZE, {}, False),
        (-(-4900 // PAGE_SIZE) * PAGE_SIZE - 100, {"offset": 100}, False),
        (48 * 128, {"row_stride": 128}, False),
        (47 * 128 + 100, {"row_stride": 128}, False),
        (48 * 128, {}, True),
        (48 * 128, {"row_stride": 112}, True),
        (4801, {}, True),
    ],
)
@pytest.mark.parametrize("imports", [False, True])
def test_bytes_to_spare_are_refused(load, size, options, refused, imports):
    refusal = pytest.raises(am.TraceError, match=r"input 'x': .* row_stride")
    with new_dma_buf(1 << 16) as frame, load(chain(info=GREY), import_memory=imports) as loaded:
        frame.write(np.full(1 << 16, 7, np.uint8))
        with refusal if refused else contextlib.nullcontext():
            assert (loaded.run({"x": am.DmaBuf(frame.fd, size, **options)})["y"] == 7).all()


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((1, 48, 100), 48 * 128, {"row_stride": 48 * 128}),  # the stride of a batch of one
        ((512, 124), 512 * 128, {}),  # on some systems, as many pages as the dense rows take
        ((32, 100), 32 * 128, {}),
    ],
)
def test_padding_that_could_hide_is_refused(shape, size, options):
    loaded = am.Runtime().load(chain(info=am.TensorInfo(shape, np.uint8)))
    with new_dma_buf(1 << 16) as frame, pytest.raises(am.TraceError, match="row_stride"):
        loaded.run({"x": am.DmaBuf(frame.fd, size, **options)})


def test_a_tensor_without_rows_may_have_bytes_to_spare():
    with new_dma_buf(8192) as frame:
        frame.write(DATA)
        assert (am.Runtime().load(chain()).run({"x": am.DmaBuf(frame.fd, 5000)})["y"] == DATA).all()


def test_a_handle_takes_a_plane_but_no_padding():
    handle = am.HostImportTensorHandle(GREY)
    with new_dma_buf(16384) as frame:
        frame.write(bytes(100) + PICTURE.tobytes())
        handle.import_memory(am.DmaBuf(frame.fd, 4800, offset=100, row_stride=100))
        with handle.mapped() as array:
            assert (array == PICTURE).all()
        with pytest.raises(am.MemoryImportError, match="padded to 128"):
            handle.import_memory(am.DmaBuf(frame.fd, 48 * 128, row_stride=128))
        with pytest.raises(am.MemoryImportError, match="row_stride"):
            handle.import_memory(am.DmaBuf(frame.fd, 48 * 128))


@pytest.mark.parametrize(
    ("shape", "size", "options", "reason"),
    [
        ((48, 100), 4800, {"row_stride": 99}, "more than the row_stride"),
        ((48, 100), 4800, {"row_stride": 0}, "more than the row_stride"),
        ((1, 48, 100), 6144, {"row_stride": 128}, "4,800 bytes for each .* leading axis of 1"),
        ((48, 100), 6115, {"row_stride": 128}, "needs 6,116 bytes"),
        ((), 1, {"row_stride": 128}, "no rows"),
        ((48, 100), 4800, {"offset": 1 << 16}, "from offset 65,536"),
        ((48, 100), 4800, {"offset": -1}, "offset must be"),
        ((48, 100), 4800, {"row_stride": 128.0}, "row_stride must be an integer"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(shape, size, options, reason):
    loaded = am.Runtime().load(chain(info=am.TensorInfo(shape, np.uint8)))
    with new_dma_buf(1 << 16) as frame, pytest.raises(am.TraceError, match=reason):
        loaded.run({"x": am.DmaBuf(frame.fd, size, **options)})


@pytest.mark.parametrize("imports", [False, True])
def test_syncs_are_paired_and_restarted(imports, monkeypatch):
    failures, done = [errno.EINTR, errno.EAGAIN, 0, errno.EINTR, 0], []

    def ioctl(fd, request, flags):
        if code := failures.pop(0):
            raise OSError(code, os.strerror(code))
        done.extend(struct.unpack("Q", flags))

    with new_dma_buf(4096) as frame, am.Runtime().load(chain(), import_memory=imports) as loaded:
        monkeypatch.setattr(fcntl, "ioctl", ioctl)
        loaded.run({"x": am.DmaBuf(frame.fd, INFO.nbytes)})
    assert done == ([3, 7] if imports else [1, 5])  # a copy of an input only reads


def test_dma_bufs_from_before_linux_5_3_are_told_apart(monkeypatch):
    def describe(frame):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fstat", lambda fd: SimpleNamespace(st_dev=1, st_ino=1, st_size=0))
            return am.DmaBuf(frame.fd, INFO.nbytes)

    def reverse(x, y):
        for index in range(len(x)):
            y[index] = x[-1 - index]

    with new_dma_buf(4096) as first, new_dma_buf(4096) as second:
        first.write(DATA)
        second.write(-DATA)
        with am.Runtime().load(chain(reverse)) as loaded:
            loaded.import_inputs({"x": describe(first)})
            assert (loaded.run({"x": describe(second)})["y"] == -DATA[::-1]).all()
            loaded.run({"x": describe(first)}, {"y": describe(first)})
        assert first.read()[: INFO.nbytes] == DATA[::-1].tobytes()
