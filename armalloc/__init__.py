"""Planned, zero-copy memory pools for NumPy and PyOpenCL."""

from armalloc._custom import CustomAllocatorWrapper, ICustomAllocator
from armalloc._foreign import DmaBuf
from armalloc._group import MemoryGroup
from armalloc._lifetime import BlobLifetimeManager, OffsetLifetimeManager
from armalloc._manager import MemoryManagerOnDemand
from armalloc._pool import PoolManager
from armalloc._tensor import Tensor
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
from armalloc.planning import (
    BlobPlan,
    Plan,
    Progress,
    Trace,
    plan,
    plan_blobs,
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
    Runtime,
    Value,
)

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
    "Plan",
    "PlanError",
    "PoolManager",
    "PoolTimeoutError",
    "Progress",
    "Region",
    "Runtime",
    "StateError",
    "Tensor",
    "TensorInfo",
    "Trace",
    "TraceError",
    "Value",
    "get_global_allocator",
    "plan",
    "plan_blobs",
    "read_trace",
    "set_global_allocator",
    "validate",
]
