"""Arrays over a DLPack producer's memory.

`np.from_dlpack` alone will not do for a result. It lets the producer hand over a copy, and calls
writable memory read-only: that of every producer from before DLPack 1.0, and up to NumPy 2.2.4 all.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armalloc.errors import MemoryImportError
from armalloc.memory._storage import address_of

_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """DLTensor, with which the capsule of a producer from before DLPack 1.0 begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Uncopied:
    """Stands for a producer, and forbids it to copy, if it knows that option."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer

    def __dlpack__(self, **options: Any) -> object:
        with contextlib.suppress(TypeError):
            return self._producer.__dlpack__(**options | {"copy": False})
        return self._producer.__dlpack__()


def from_dlpack(producer: Any, writable: bool) -> NDArray[Any]:
    """Return an array that keeps `producer` alive. Only a writable one is sure to be no copy."""
    uncopied: Any = _Uncopied(producer)
    try:
        array = np.from_dlpack(uncopied)
    except BufferError:
        if writable:
            raise
        array = np.from_dlpack(producer)
    interface = array.__array_interface__
    if writable:
        _require_own_and_writable(uncopied, array)
        interface["data"] = address_of(array), False
    # ONNX Runtime's capsule does not keep the memory of an OrtValue that was made from an array.
    return np.asarray(SimpleNamespace(__array_interface__=interface, owners=(array, producer)))


def _require_own_and_writable(producer: _Uncopied, array: NDArray[Any]) -> None:
    """Export it again while `array` lives: a producer that copies unasked gives another address."""
    capsule = producer.__dlpack__(max_version=(1, 0))
    if _capsule_is_named(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if flags & _READ_ONLY:
        raise MemoryImportError("it is read-only; pass writable memory")
    if array.size and (flags & _IS_COPIED or tensor.data + tensor.byte_offset != address_of(array)):
        raise MemoryImportError("it exports a copy of its memory, in which a result would be lost")
