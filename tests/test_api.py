"""The public names, which every later release must keep."""

import ast
import importlib
import inspect
import sysconfig
from pathlib import Path

import pytest

import armalloc as am
from tests.support import run_python

PUBLIC = {
    "armalloc": """
        ArmallocError BackendRegistry BaseMemoryManager BlobLifetimeManager BlobPlan
        ClImportTensorHandle ClMemoryManager CustomAllocatorWrapper DmaBuf Graph GraphPlan
        HostAllocator HostImportTensorHandle IAllocator ICustomAllocator LayerError LoadedNetwork
        MemoryAffinity MemoryGroup MemoryImportError MemoryManagerOnDemand MemorySource
        NeonMemoryManager Network OffsetLifetimeManager OutOfMemoryError Parameter Plan PlanError
        PoolManager PoolTimeoutError Progress Region Runtime State StateError Step Tensor TensorInfo
        Trace TraceError Value get_global_allocator map_tiles plan plan_blobs plan_graph profile
        read_graph read_trace set_global_allocator validate
    """,
    "armalloc.numpy": "Pool",
    "armalloc.opencl": "ClAllocator ClCustomAllocatorWrapper Pool install",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(inspect.getdoc(getattr(module, each)) for each in module.__all__)


def test_errors_can_be_caught_as_pythons_own():
    for error, builtin in (
        (am.TraceError, ValueError),
        (am.StateError, RuntimeError),
        (am.PoolTimeoutError, TimeoutError),
        (am.OutOfMemoryError, MemoryError),
    ):
        assert issubclass(error, builtin) and issubclass(error, am.ArmallocError)


def test_importing_and_running_on_the_host_load_nothing_heavy():
    loaded = run_python("""
        import sys
        import armalloc as am, armalloc.numpy
        am.Runtime().load(am.Network()).run({})
        print(sorted({"pyopencl", "onnx", "flatbuffers", "matplotlib", "PIL"} & set(sys.modules)))
    """)
    assert loaded == "[]\n"


def test_a_numpy_pool_loads_neither_planner_nor_runtime():
    loaded = run_python("""
        import sys
        import armalloc.numpy
        armalloc.numpy.Pool().stats()
        print(sorted({"armalloc.planning", "armalloc.runtime"} & set(sys.modules)))
    """)
    assert loaded == "[]\n"


def test_type_checkers_see_the_same_names():
    listed = ast.parse(Path(am.__file__).with_suffix(".pyi").read_text()).body[-1].value
    assert ast.literal_eval(listed) == am.__all__


def test_the_subpackages_need_no_import_of_their_own():
    source = "import armalloc as am; print(am.numpy.Pool.__name__, am.opencl.Pool.__name__)"
    assert run_python(source) == "Pool Pool\n"


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_no_module_turns_the_gil_back_on():
    source = "import sys, armalloc.numpy; from armalloc import *; print(sys._is_gil_enabled())"
    assert run_python(source) == "False\n"


@pytest.mark.parametrize("name", PUBLIC)
def test_subclasses_that_skip_init_never_crash(name):
    """Each public attribute is read, and each method called with a few arguments."""
    survived = run_python(f"""
        import copy, enum, importlib, pickle

        module, count = importlib.import_module({name!r}), 0
        for base in (getattr(module, name) for name in module.__all__):
            if not isinstance(base, type) or issubclass(base, (enum.Enum, BaseException)):
                continue
            lazy = type("Lazy", (base,), {{"__init__": lambda self: None}})
            lazy.__abstractmethods__ = frozenset()
            names = [name for name in dir(base) if not name.startswith("_")]
            names += ["__enter__", "__exit__", "__call__", "__len__", "__getitem__", "__repr__"]
            calls = [
                lambda it, name=name, arguments=arguments: getattr(it, name)(*arguments)
                for name in names
                for arguments in ((), (None,), (8,), (8, "u1"), (None, None, None))
            ]
            for call in (*calls, copy.copy, copy.deepcopy, pickle.dumps):
                try:
                    call(lazy())
                except Exception:
                    pass
                count += 1
        print(count)
    """)
    assert int(survived) > 30
