# Entry points of the OpenCL loader that pyopencl uses. Handles are pyopencl's `int_ptr` values.

from libc.stdint cimport int32_t, uint32_t, uint64_t

ctypedef void (*MemCallback)(void* mem, void* user_data) noexcept nogil
ctypedef int32_t (*HandleCall)(void* handle) noexcept nogil
ctypedef int32_t (*WaitCall)(uint32_t count, void** events) noexcept nogil
ctypedef int32_t (*InfoCall)(
    void* handle, uint32_t name, size_t size, void* value, size_t* size_returned
) noexcept nogil
ctypedef int32_t (*WaitListCall)(
    void* queue, uint32_t count, void** wait_for, void** event
) noexcept nogil
ctypedef int32_t (*MemCallbackCall)(void* mem, MemCallback notify, void* user_data) noexcept nogil
ctypedef void (*EventCallback)(void* event, int32_t status, void* user_data) noexcept nogil
ctypedef int32_t (*EventCallbackCall)(
    void* event, int32_t status, EventCallback notify, void* user_data
) noexcept nogil
ctypedef void* (*CreateCall)(
    void* context, uint64_t flags, size_t size, void* host_pointer, int32_t* status
) noexcept nogil
ctypedef int32_t (*KernelArgCall)(
    void* kernel, uint32_t index, size_t size, const void* value
) noexcept nogil
ctypedef int32_t (*LaunchCall)(
    void* queue, void* kernel, uint32_t rank, const size_t* offset, const size_t* global_size,
    const size_t* local_size, uint32_t count, void** wait_for, void** event
) noexcept nogil
ctypedef void* (*MapCall)(
    void* queue, void* mem, uint32_t blocking, uint64_t flags, size_t offset, size_t size,
    uint32_t count, void** wait_for, void** event, int32_t* status
) noexcept nogil
ctypedef int32_t (*UnmapCall)(
    void* queue, void* mem, void* address, uint32_t count, void** wait_for, void** event
) noexcept nogil

cdef struct EntryPoints:
    HandleCall clFlush
    HandleCall clFinish
    HandleCall clReleaseEvent
    HandleCall clRetainMemObject
    HandleCall clReleaseMemObject
    WaitCall clWaitForEvents
    InfoCall clGetCommandQueueInfo
    InfoCall clGetEventInfo
    InfoCall clGetMemObjectInfo
    WaitListCall clEnqueueBarrierWithWaitList
    WaitListCall clEnqueueMarkerWithWaitList
    EventCallbackCall clSetEventCallback
    MemCallbackCall clSetMemObjectDestructorCallback
    CreateCall clCreateBuffer
    KernelArgCall clSetKernelArg
    LaunchCall clEnqueueNDRangeKernel
    MapCall clEnqueueMapBuffer
    UnmapCall clEnqueueUnmapMemObject

cdef EntryPoints cl

cdef int check(int32_t status, str call) except -1
