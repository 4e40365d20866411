"""Allocators, regions, and tensors outside any group."""

import mmap
import os

import numpy as np
import pytest

import armalloc as am
from tests.planned.helpers import Counting, address, populated, read, write


@pytest.mark.parametrize("size", [0, 1, 4608, 5 << 20])
@pytest.mark.parametrize("alignment", [0, 1024, 1 << 20])
def test_regions_are_aligned_and_keep_what_is_written(allocator, size, alignment):
    region = allocator.make_region(size, alignment)
    view = region.map()
    assert view.dtype == np.uint8 and view.size == region.size == size
    if size and region.zero_copy:
        assert address(view) % max(alignment, allocator.alignment) == 0
    view[:] = 9
    region.unmap()
    assert (region.map() == 9).all()


def test_maps_nest_and_a_view_outlives_its_region(allocator):
    region = allocator.make_region(1 << 20)
    outer = region.map()
    assert region.map() is outer
    outer[:] = 1
    region.unmap()
    region.unmap()
    with pytest.raises(am.StateError, match="not mapped"):
        region.unmap()
    del region
    assert outer.sum() == 1 << 20


def test_a_handle_is_freed_once(allocator):
    handle = allocator.allocate(100)
    allocator.free(handle)
    with pytest.raises(am.StateError, match="no live allocation"):
        allocator.free(handle)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_freeing_a_regions_address_cannot_pull_memory_from_under_it():
    allocator = am.HostAllocator()
    view = allocator.make_region(8 << 20).map()
    allocator.free(address(view))
    view[:] = 1
    assert view.all()


@pytest.mark.skipif(
    not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="no huge pages"
)
def test_large_host_regions_ask_for_huge_pages():
    view = am.HostAllocator().make_region(64 << 20).map()
    with open("/proc/self/smaps") as smaps:
        inside = False
        for line in smaps:
            if "-" in line.split()[0]:
                low, high = (int(edge, 16) for edge in line.split()[0].split("-"))
                inside = low <= address(view) < high
            elif inside and line.startswith("VmFlags"):
                flags = line.split()
    assert "hg" in flags


@pytest.mark.parametrize(
    ("answer", "error"),
    [(0, am.OutOfMemoryError), (None, am.OutOfMemoryError)]
    + [(wrong, am.MemoryImportError) for wrong in (65, -64, 1 << 70, "text")],
)
def test_what_an_allocator_returns_is_checked(answer, error):
    freed = []

    class Wrong(am.IAllocator):
        def allocate(self, size, alignment=0):
            return answer

        free = freed.append

    with pytest.raises(error, match="Wrong"):
        Wrong().make_region(10)
    assert freed == ([answer] if answer else [])


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda size: am.HostAllocator().make_region(size - 1), am.MemoryImportError),
        (
            lambda size: am.Region(am.HostAllocator().make_region(size + 1).map()[1:]),
            am.MemoryImportError,
        ),
        (lambda size: np.empty(size), am.TraceError),
    ],
)
def test_what_make_region_returns_is_checked(make, error):
    class Wrong(am.IAllocator):
        def make_region(self, size, alignment=0):
            return make(size)

    with pytest.raises(error, match=r"Wrong\.make_region"):
        populated(Wrong())


def test_a_tensor_takes_memory_at_allocate_and_drops_it_at_free():
    allocator = Counting()
    tensor = am.Tensor((24, 16, 3), np.float32, alignment=1024, allocator=allocator)
    for _ in range(2):
        with pytest.raises(am.StateError, match="no memory"):
            read(tensor)
        tensor.allocate()
        assert address(tensor.array) % 1024 == 0
        with pytest.raises(am.StateError, match="already has memory"):
            tensor.allocate()
        tensor.free()
        assert not allocator.live


def test_the_global_allocator_serves_only_tensors_with_no_other():
    shared, own = Counting(), Counting()
    with am.set_global_allocator(shared):
        assert am.get_global_allocator() is shared
        am.Tensor(8, np.uint8).allocate()
        am.Tensor(8, np.uint8, allocator=own).allocate()
        populated()
    am.Tensor(8, np.uint8).allocate()
    assert (shared.calls, own.calls, am.get_global_allocator()) == (1, 1, None)


def test_heap_memory_is_imported_in_place_and_kept_alive():
    tensor = am.Tensor(4, np.float32)
    memory = bytearray(np.array([-1, 2, -3, 4], np.float32).tobytes())
    tensor.import_memory(memory)
    with pytest.raises(BufferError):
        memory.clear()
    np.maximum(tensor.array, 0, out=tensor.array)
    tensor.free()
    assert list(np.frombuffer(memory, np.float32)) == [0, 2, 0, 4]
    memory.clear()


def test_a_mapped_file_is_imported_in_place(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(4096))
    tensor = am.Tensor(16, np.uint8)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        tensor.import_memory(memory)
        tensor.array[:] = 7
        tensor.free()
    assert path.read_bytes()[:17] == b"\7" * 16 + b"\0"


def test_a_region_is_imported(allocator):
    region, tensor = allocator.make_region(4096), am.Tensor(10, np.uint8)
    tensor.import_memory(region)
    write(tensor, 4)
    assert (region.map()[:10] == 4).all()


@pytest.mark.parametrize(
    ("memory", "reason"),
    [
        (None, "no host memory"),
        (0, "no host memory"),
        (np.zeros(3, np.float32), "12 bytes"),
        (np.zeros(20, np.uint8)[1:], "misaligned"),
        (np.zeros(8, np.float32)[::2], "strided"),
        (bytes(16), "read-only"),
        (np.zeros(4, object), "objects"),
    ],
)
def test_a_refused_import_keeps_the_earlier_one(memory, reason):
    tensor, earlier = am.Tensor(4, np.float32, name="t"), np.zeros(4, np.float32)
    tensor.import_memory(earlier)
    with pytest.raises(am.MemoryImportError, match=f"'t'.*{reason}"):
        tensor.import_memory(memory)
    assert np.shares_memory(tensor.array, earlier)


def test_a_tensor_in_a_group_has_no_memory_of_its_own():
    _, group, tensor = populated()
    with pytest.raises(am.MemoryImportError, match="in a group"):
        tensor.import_memory(np.zeros(256, np.uint8))
    with pytest.raises(am.StateError, match="in a group"):
        tensor.free()
    with group:
        for accessor in ("buffer", "cl_array"):
            with pytest.raises(am.StateError, match="ClAllocator"):
                getattr(tensor, accessor)


def test_memory_sources_have_distinct_bits():
    sources = [am.MemorySource.MALLOC, am.MemorySource.DMA_BUF, am.MemorySource.DMA_BUF_PROTECTED]
    assert [source.value for source in sources] == [1, 2, 4]


def test_an_allocator_that_defines_nothing_says_what_it_lacks():
    with pytest.raises(NotImplementedError, match="must define allocate"):
        am.IAllocator().make_region(8)
    with pytest.raises(NotImplementedError, match="must define free"):
        am.IAllocator().free(64)


@pytest.mark.parametrize("size", [1, 64])
def test_an_array_in_place_of_an_address_is_named_and_freed(size):
    freed = []

    class Arrays(am.IAllocator):
        def allocate(self, size, alignment):
            return np.zeros(size, np.uint8)

        def free(self, handle):
            freed.append(handle)

    with pytest.raises(am.MemoryImportError, match=r"Arrays\.allocate returned an array"):
        Arrays().make_region(size)
    assert len(freed) == 1


def test_a_class_in_place_of_an_allocator_is_named():
    with pytest.raises(am.TraceError, match=r"call HostAllocator\("):
        am.Tensor(4, np.float32, allocator=am.HostAllocator)


@pytest.mark.parametrize("wrong", ["f8", "i4", ">f4"])
def test_an_array_of_another_type_is_imported_only_as_bytes(wrong):
    handle, array = am.HostImportTensorHandle(am.TensorInfo(4, "f4")), np.ones(4, wrong)
    assert not handle.can_be_imported(array)
    with pytest.raises(am.MemoryImportError, match="astype"):
        handle.import_memory(array)
    handle.import_memory(array.view(np.uint8))
    assert np.shares_memory(handle.array, array)
