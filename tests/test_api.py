"""The public names, which every later release must keep."""

import ast
import dis
import enum
import importlib
import inspect
import re
import sysconfig
from pathlib import Path

import pytest

import armalloc as am
from armalloc._pool import PlannedPool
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


def gaps_in_help(name, thing):
    """What `help(thing)` leaves unexplained. A class's docstring names its plain attributes."""
    if not thing.__doc__:
        yield f"{name} has no docstring"
    if not (isinstance(thing, type) and issubclass(thing, Exception | enum.Enum | PlannedPool)):
        try:
            inspect.signature(thing)
        except ValueError:
            yield f"{name} has no signature"
    if not isinstance(thing, type):
        return
    ours = [base for base in thing.__mro__ if base.__module__.startswith("armalloc")]
    words = re.findall(r"\w+", " ".join(base.__doc__ or "" for base in ours))
    members = set()
    for base in ours:
        members |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            members |= {op.argval for op in dis.Bytecode(init) if op.opname == "STORE_ATTR"}
    for each in sorted(each for each in members if not each.startswith("_")):
        member = getattr(thing, each, None)
        if inspect.isroutine(member) or isinstance(member, property):
            if not inspect.getdoc(member):
                yield f"{name}.{each} has no docstring"
        elif each not in words and not (inspect.isdatadescriptor(member) and member.__doc__):
            yield f"{name}.{each} has no docstring, and its class's does not name it"


def test_help_explains_every_public_name_and_member():
    things = {"a pool": PlannedPool, "a profile": type(am.profile())}
    for module in map(importlib.import_module, PUBLIC):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    gaps = [gap for name, thing in things.items() for gap in gaps_in_help(name, thing)]
    assert not gaps, "\n".join(gaps)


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


@pytest.mark.parametrize("name", [name for name in am.__all__ if name.endswith("Error")])
def test_errors_can_be_made_as_dask_unpickles_them(name):
    kind = getattr(am, name)
    assert type(kind.__new__(kind)) is kind
