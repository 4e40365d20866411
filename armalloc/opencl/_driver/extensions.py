"""The vendor extensions that import or place memory, called through ctypes."""

import os
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from armalloc.errors import MemoryImportError, OutOfMemoryError
from armalloc.opencl._driver.entry_points import loader
from armalloc.opencl._driver.status import check_status

ARM_IMPORT = "cl_arm_import_memory"
ARM_HOST = "cl_arm_import_memory_host"
ARM_DMA_BUF = "cl_arm_import_memory_dma_buf"
ARM_PROTECTED = "cl_arm_import_memory_protected"
KHR_DMA_BUF = "cl_khr_external_memory_dma_buf"
NV_CREATE_BUFFER = "cl_nv_create_buffer"
INTEL_FORCE_HOST = "cl_intel_mem_force_host_memory"

MEM_FORCE_HOST_MEMORY_INTEL = 1 << 20

_IMPORT_TYPE, _TYPE_HOST, _TYPE_DMA_BUF, _TYPE_PROTECTED = 0x40B2, 0x40B3, 0x40B4, 0x40B5
_DATA_CONSISTENCY_WITH_HOST = 0x41E3
_EXTERNAL_MEMORY_HANDLE_DMA_BUF = 0x2067
_MEM_LOCATION_HOST_NV = 1

_Status = POINTER(c_int)
_ImportMemory = CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, _Status)
_CreateBufferNV = CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_uint64, c_size_t, c_void_p, _Status)
_CreateWithProperties = CFUNCTYPE(
    c_void_p, c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, _Status
)
_ExternalMemory = CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_void_p)
_FindFunction = CFUNCTYPE(c_void_p, c_void_p, c_void_p)


def _function(context: cl.Context, name: str, prototype: Any) -> Any:
    find = _FindFunction(("clGetExtensionFunctionAddressForPlatform", loader))
    address = find(context.devices[0].platform.int_ptr, name.encode())
    if not address:
        raise MemoryImportError(f"the driver lists an extension, but lacks its {name}")
    return prototype(address)


def _new_buffer(function: Any, name: str, context: cl.Context, *arguments: Any) -> cl.Buffer:
    status = c_int()
    handle = function(context.int_ptr, *arguments, byref(status))
    check_status(status.value, name, MemoryImportError)
    return wrap_buffer(handle, retain=False)


def wrap_buffer(handle: int, retain: bool = True) -> cl.Buffer:
    buffer: Any = cl.Buffer.from_int_ptr(handle, retain)
    return buffer  # type: ignore[no-any-return]


def _arm_import(
    context: cl.Context, flags: int, properties: Sequence[int], memory: Any, size: int
) -> cl.Buffer:
    name = "clImportMemoryARM"
    listed = (c_ssize_t * (len(properties) + 1))(*properties)
    function = _function(context, name, _ImportMemory)
    return _new_buffer(function, name, context, flags, listed, memory, size)


def arm_import_host(context: cl.Context, flags: int, address: int, size: int) -> cl.Buffer:
    return _arm_import(context, flags, (_IMPORT_TYPE, _TYPE_HOST), address, size)


def arm_import_dma_buf(
    context: cl.Context, flags: int, fd: int, size: int, protected: bool, consistent: bool
) -> cl.Buffer:
    properties = [_IMPORT_TYPE, _TYPE_DMA_BUF] + [_TYPE_PROTECTED, 1] * protected
    properties += [_DATA_CONSISTENCY_WITH_HOST, 1] * consistent
    return _arm_import(context, flags, properties, byref(c_int(fd)), size)


def khr_import_dma_buf(context: cl.Context, flags: int, fd: int, size: int) -> cl.Buffer:
    name = "clCreateBufferWithProperties"
    function = _CreateWithProperties((name, loader))
    handed_over = os.dup(fd)  # the driver owns it, but only if the call succeeds
    properties = (c_uint64 * 3)(_EXTERNAL_MEMORY_HANDLE_DMA_BUF, handed_over)
    try:
        return _new_buffer(function, name, context, properties, flags, size, None)
    except (MemoryImportError, OutOfMemoryError):
        os.close(handed_over)
        raise


def khr_transfer(queue: cl.CommandQueue, buffer: cl.Buffer, acquire: bool) -> None:
    """Enqueue the acquisition of external memory by OpenCL, or its release."""
    name = f"clEnqueue{'Acquire' if acquire else 'Release'}ExternalMemObjectsKHR"
    function = _function(queue.context, name, _ExternalMemory)
    status = function(queue.int_ptr, 1, byref(c_void_p(buffer.int_ptr)), 0, None, None)
    check_status(status, name, MemoryImportError)


def nv_host_buffer(context: cl.Context, size: int) -> cl.Buffer:
    name = "clCreateBufferNV"
    function = _function(context, name, _CreateBufferNV)
    flags = int(cl.mem_flags.READ_WRITE)
    return _new_buffer(function, name, context, flags, _MEM_LOCATION_HOST_NV, size, None)
