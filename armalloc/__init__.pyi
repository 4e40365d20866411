# The public names. `__init__.py` has lazy_loader read this file, and import each on first use.

from . import dask as dask
from . import errors as errors
from . import memory as memory
from . import numpy as numpy
from . import opencl as opencl
from . import planning as planning
from . import runtime as runtime
from ._planned.group import MemoryGroup
from ._planned.lifetime_managers import BlobLifetimeManager, OffsetLifetimeManager
from ._planned.manager import MemoryManagerOnDemand
from ._planned.tensor import Tensor
from ._pool import PoolManager
from ._profile.profile import profile
from ._tensor_info import TensorInfo
from ._tiles.mapping import map_tiles
from .errors import (
    ArmallocError,
    LayerError,
    MemoryImportError,
    OutOfMemoryError,
    PlanError,
    PoolTimeoutError,
    StateError,
    TraceError,
)
from .memory import (
    HostAllocator,
    IAllocator,
    MemorySource,
    Region,
    get_global_allocator,
    set_global_allocator,
)
from .memory._custom import CustomAllocatorWrapper, ICustomAllocator
from .memory._dma_buf import DmaBuf
from .planning import (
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
from .runtime import (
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

__version__: str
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
