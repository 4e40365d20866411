"""Networks of the user's own layers, run in planned memory."""

from armalloc.runtime._handles import ClImportTensorHandle, HostImportTensorHandle
from armalloc.runtime._loaded import LoadedNetwork
from armalloc.runtime._managers import (
    BaseMemoryManager,
    ClMemoryManager,
    MemoryAffinity,
    NeonMemoryManager,
)
from armalloc.runtime._network import Network
from armalloc.runtime._registry import BackendRegistry
from armalloc.runtime._runtime import Runtime
from armalloc.runtime._state import State
from armalloc.runtime._values import Parameter, Value

__all__ = [
    "BackendRegistry",
    "BaseMemoryManager",
    "ClImportTensorHandle",
    "ClMemoryManager",
    "HostImportTensorHandle",
    "LoadedNetwork",
    "MemoryAffinity",
    "NeonMemoryManager",
    "Network",
    "Parameter",
    "Runtime",
    "State",
    "Value",
]
