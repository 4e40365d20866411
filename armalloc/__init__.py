"""Planned, zero-copy memory pools for NumPy and PyOpenCL."""

__version__ = "0.2.0"

try:
    from armalloc._planned.group import MemoryGroup
    from armalloc._planned.lifetime_managers import BlobLifetimeManager, OffsetLifetimeManager
    from armalloc._planned.manager import MemoryManagerOnDemand
    from armalloc._planned.tensor import Tensor
    from armalloc._pool import PoolManager
    from armalloc._tensor_info import TensorInfo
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
except ModuleNotFoundError as missing:
    if not (missing.name or "").startswith("armalloc."):
        raise
    raise ImportError(
        f"the armalloc in {__path__[0]} is a checkout whose Cython modules are not built. Run "
        "`make setup` in it; or, to use an installed armalloc, start Python in another folder"
    ) from None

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
    "plan",
    "plan_blobs",
    "plan_graph",
    "read_graph",
    "read_trace",
    "set_global_allocator",
    "validate",
]
