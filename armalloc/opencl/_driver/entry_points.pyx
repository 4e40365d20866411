"""Direct calls into the OpenCL loader, for what pyopencl does not offer, or not quickly enough."""

from libc.stdint cimport int32_t, uintptr_t

import ctypes

import pyopencl

from armalloc.opencl._driver.status import check_status

# pyopencl's wheels bundle their own loader; its extension module leads to the right one.
loader = ctypes.CDLL(pyopencl._cl.__file__)


cdef void* entry_point(str name) except NULL:
    return <void*><uintptr_t>ctypes.cast(loader[name], ctypes.c_void_p).value


cl.clFlush = <HandleCall>entry_point("clFlush")
cl.clFinish = <HandleCall>entry_point("clFinish")
cl.clReleaseEvent = <HandleCall>entry_point("clReleaseEvent")
cl.clRetainMemObject = <HandleCall>entry_point("clRetainMemObject")
cl.clReleaseMemObject = <HandleCall>entry_point("clReleaseMemObject")
cl.clWaitForEvents = <WaitCall>entry_point("clWaitForEvents")
cl.clGetCommandQueueInfo = <InfoCall>entry_point("clGetCommandQueueInfo")
cl.clGetEventInfo = <InfoCall>entry_point("clGetEventInfo")
cl.clGetMemObjectInfo = <InfoCall>entry_point("clGetMemObjectInfo")
cl.clEnqueueBarrierWithWaitList = <WaitListCall>entry_point("clEnqueueBarrierWithWaitList")
cl.clEnqueueMarkerWithWaitList = <WaitListCall>entry_point("clEnqueueMarkerWithWaitList")
cl.clCreateBuffer = <CreateCall>entry_point("clCreateBuffer")
cl.clSetKernelArg = <KernelArgCall>entry_point("clSetKernelArg")
cl.clEnqueueNDRangeKernel = <LaunchCall>entry_point("clEnqueueNDRangeKernel")
cl.clEnqueueMapBuffer = <MapCall>entry_point("clEnqueueMapBuffer")
cl.clEnqueueUnmapMemObject = <UnmapCall>entry_point("clEnqueueUnmapMemObject")
cl.clSetEventCallback = <EventCallbackCall>entry_point("clSetEventCallback")
cl.clSetMemObjectDestructorCallback = <MemCallbackCall>entry_point(
    "clSetMemObjectDestructorCallback"
)


cdef int check(int32_t status, str call) except -1:
    """`check_status`, with no Python call where all is well."""
    if status:
        check_status(status, call)
    return 0
