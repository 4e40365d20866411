"""Planned, zero-copy memory pools for NumPy and PyOpenCL."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

try:
    import_module("armalloc._native.spinlock")
except ModuleNotFoundError as missing:
    if not (missing.name or "").startswith("armalloc."):
        raise
    raise ImportError(
        f"the armalloc in {__path__[0]} is a checkout whose Cython modules are not built. Run "
        "`make setup` in it; or, to use an installed armalloc, start Python in another folder"
    ) from None

if TYPE_CHECKING:
    from armalloc._planned.group import MemoryGroup
    from armalloc._planned.lifetime_managers import BlobLifetimeManager, OffsetLifetimeManager
    from armalloc._planned.manager import MemoryManagerOnDemand
    from armalloc._planned.tensor import Tensor
    from armalloc._pool import PoolManager
    from armalloc._profile.profile import profile
    from armalloc._tensor_info import TensorInfo
    from armalloc._tiles.mapping import map_tiles
    from armalloc.errors import (
        ArmallocError,
        LayerError,
        MemoryImportError,
        OutOfMemoryError,
        PlanError,
        PoolTimeoutError,
        StateError,
        TraceError,
    )
    from armalloc.memory import (
        HostAllocator,
        IAllocator,
        MemorySource,
        Region,
        get_global_allocator,
        set_global_allocator,
    )
    from armalloc.memory._custom import CustomAllocatorWrapper, ICustomAllocator
    from armalloc.memory._dma_buf import DmaBuf
    from armalloc.planning import (
        BlobPlan,
        Graph,
        GraphPlan,
        Plan,
        Progress,
        Step,
        Trace,
        plan,
        plan_blobs,
        plan_graph,
        read_graph,
        read_trace,
        validate,
    )
    from armalloc.runtime import (
        BackendRegistry,
        BaseMemoryManager,
        ClImportTensorHandle,
        ClMemoryManager,
        HostImportTensorHandle,
        LoadedNetwork,
        MemoryAffinity,
        NeonMemoryManager,
        Network,
        Parameter,
        Runtime,
        State,
        Value,
    )
else:
    # The whole library takes megabytes, which a program that only pools its arrays is spared.
    _SUBMODULES = ("errors", "planning", "memory", "runtime")
    _HOMES = (
        *_SUBMODULES,
        *("_tensor_info", "_pool", "memory._custom", "memory._dma_buf", "_planned.group"),
        *("_planned.lifetime_managers", "_planned.manager", "_planned.tensor"),
    )

    def __getattr__(name):
        if name in _SUBMODULES:
            return import_module(f"armalloc.{name}")
        if name == "map_tiles":  # without loading the planner and the runtime
            return import_module("armalloc._tiles.mapping").map_tiles
        if name == "profile":
            return import_module("armalloc._profile.profile").profile
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"armalloc.{home}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "ArmallocError",
    "BackendRegistry",
    "BaseMemoryManager",
    "BlobLifetimeManager",
    "BlobPlan",
    "ClImportTensorHandle",
    "ClMemoryManager",
    "CustomAllocatorWrapper",
    "DmaBuf",
    "Graph",
    "GraphPlan",
    "HostAllocator",
    "HostImportTensorHandle",
    "IAllocator",
    "ICustomAllocator",
    "LayerError",
    "LoadedNetwork",
    "MemoryAffinity",
    "MemoryGroup",
    "MemoryImportError",
    "MemoryManagerOnDemand",
    "MemorySource",
    "NeonMemoryManager",
    "Network",
    "OffsetLifetimeManager",
    "OutOfMemoryError",
    "Parameter",
    "Plan",
    "PlanError",
    "PoolManager",
    "PoolTimeoutError",
    "Progress",
    "Region",
    "Runtime",
    "State",
    "StateError",
    "Step",
    "Tensor",
    "TensorInfo",
    "Trace",
    "TraceError",
    "Value",
    "get_global_allocator",
    "map_tiles",
    "plan",
    "plan_blobs",
    "plan_graph",
    "profile",
    "read_graph",
    "read_trace",
    "set_global_allocator",
    "validate",
]
