"""Inputs and outputs from other libraries: DLPack objects, and pyopencl Arrays in SVM."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, chain, copy


class Unversioned:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


class Versioned(Unversioned):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class CopiesUnlessForbidden(Unversioned):
    def __dlpack__(self, *, copy=None, **options):
        return (self.array if copy is False else self.array.copy()).__dlpack__()


class MustCopy(Unversioned):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("its data is compressed")
        return self.array.copy().__dlpack__()


class CopiesUnasked(Unversioned):
    def __dlpack__(self, stream=None):
        return self.array.copy().__dlpack__()


class AdmitsItsCopy(Unversioned):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | {"copy": True})


def ort_value(array):
    return pytest.importorskip("onnxruntime").OrtValue.ortvalue_from_numpy(array)


def torch_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


SHARING = [Unversioned, Versioned, CopiesUnlessForbidden, ort_value, torch_tensor]


@pytest.mark.parametrize("producer", SHARING)
@pytest.mark.parametrize("imports", [False, True])
def test_a_dlpack_output_is_written(load, producer, imports):
    with load(chain(), import_memory=imports) as loaded:
        result = loaded.empty("y")
        result[:] = 0
        returned = loaded.run({"x": producer(DATA.copy())}, {"y": producer(result)})["y"]
        assert (result == DATA).all()
        assert np.shares_memory(returned, result)


@pytest.mark.parametrize("producer", [Unversioned, Versioned, torch_tensor])
def test_a_strided_dlpack_output_is_written(load, producer):
    result = np.zeros(512, np.int32)
    with load(chain()) as loaded:
        loaded.run({"x": DATA}, {"y": producer(result[1::2])})
    assert (result[1::2] == DATA).all()
    assert not result[::2].any()


@pytest.mark.parametrize("producer", SHARING)
def test_a_handle_writes_to_a_dlpack_object_and_keeps_it_alive(producer):
    result, handle = np.zeros_like(DATA), am.HostImportTensorHandle(INFO)
    handle.import_memory(producer(result))
    alive = weakref.ref(result)
    del result
    gc.collect()
    assert alive() is not None
    handle.array[:] = DATA
    assert (alive() == DATA).all()


@pytest.mark.parametrize("producer", [*SHARING, memoryview, np.ctypeslib.as_ctypes])
def test_a_handle_refuses_elements_of_another_type(producer):
    handle = am.HostImportTensorHandle(INFO)
    with pytest.raises(am.MemoryImportError, match="is of float64"):
        handle.import_memory(producer(DATA.astype(np.float64)))
    for fit in DATA.copy(), DATA.copy().view(np.uint8):
        handle.import_memory(producer(fit))
        assert (handle.array == DATA).all()


@pytest.mark.parametrize("char", [ctypes.c_char, ctypes.c_byte])
def test_a_handle_takes_chars_as_bytes(char):
    handle = am.HostImportTensorHandle(INFO)
    handle.import_memory((char * INFO.nbytes).from_buffer(DATA.copy()))
    assert (handle.array == DATA).all()


def test_a_handle_refuses_a_device_array_of_another_type(queue):
    from pyopencl.array import to_device

    with pytest.raises(am.MemoryImportError, match="is of float32"):
        am.ClImportTensorHandle(INFO, queue).import_memory(to_device(queue, DATA.astype("f4")))


@pytest.mark.parametrize(
    ("producer", "reason"),
    [(MustCopy, "compressed"), (CopiesUnasked, "would be lost"), (AdmitsItsCopy, "would be lost")],
)
def test_a_producer_that_copies_is_only_an_input(producer, reason):
    if producer is AdmitsItsCopy and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy exports no copies")
    with am.Runtime().load(chain()) as loaded:
        assert (loaded.run({"x": producer(DATA)})["y"] == DATA).all()
        with pytest.raises(am.TraceError, match=f"output 'y'.*{reason}"):
            loaded.run({"x": DATA}, {"y": producer(DATA.copy())})
    with pytest.raises(am.MemoryImportError, match=reason):
        am.HostImportTensorHandle(INFO).import_memory(producer(DATA.copy()))


@pytest.mark.parametrize("producer", [Unversioned, Versioned])
def test_read_only_memory_is_no_output(producer):
    frozen = np.frombuffer(bytes(INFO.nbytes), np.int32)
    with pytest.raises(am.TraceError, match=r"read-?only"):
        am.Runtime().load(chain()).run({"x": DATA}, {"y": producer(frozen)})


def test_the_producer_gives_its_own_reason():
    tensor = torch_tensor(np.zeros(4, np.float32)).requires_grad_()
    loaded = am.Runtime().load(chain(info=am.TensorInfo(4, np.float32)))
    with pytest.raises(am.TraceError, match="gradient"):
        loaded.run({"x": np.ones(4, np.float32)}, {"y": tensor})


@pytest.fixture(params=["allocator", "pool"])
def svm_allocator(request, queue):
    import pyopencl as cl
    import pyopencl.characterize
    import pyopencl.tools

    if not cl.characterize.has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("the device has no SVM")
    allocator = cl.tools.SVMAllocator(queue.context, queue=queue)
    return allocator if request.param == "allocator" else cl.tools.SVMPool(allocator)


@pytest.mark.parametrize("source", [slice(256), slice(128, 384), slice(None, None, -2)])
@pytest.mark.parametrize("target", [slice(256), slice(256, 512), slice(1, None, 2)])
def test_parts_of_an_array_in_svm(load, queue, svm_allocator, source, target):
    import pyopencl.array as cla

    expected = np.arange(512, dtype="i4")
    whole = cla.to_device(queue, expected, allocator=svm_allocator)
    expected[target] = expected[source].copy()
    with load(chain(copy)) as loaded:
        output = whole[target]
        assert loaded.run({"x": whole[source]}, {"y": output})["y"] is output
    assert (whole.get() == expected).all()


def test_an_array_beyond_its_svm_is_refused(queue, svm_allocator):
    import pyopencl.array as cla

    x = cla.Array(queue, 256, "i4", data=svm_allocator(512))
    with pytest.raises(am.TraceError, match="reaches outside"):
        am.Runtime().load(chain()).run({"x": x})
