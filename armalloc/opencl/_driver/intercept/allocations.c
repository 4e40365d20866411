/* Tells a callback of each buffer and image that takes memory of its own, whoever makes it. */
#include "records.h"

static void (*callback)(void *mem);

void set_allocation_callback(void (*function)(void *mem)) {
    __atomic_store_n(&callback, function, __ATOMIC_RELEASE);
}

cl_mem announce(cl_mem mem) {
    void (*function)(void *) = __atomic_load_n(&callback, __ATOMIC_ACQUIRE);
    if (mem && function) function(mem);
    return mem;
}

cl_mem on_clCreateBuffer(cl_context context, BUFFER) {
    return announce(real(context)->clCreateBuffer(context, flags, size, host, status_ret));
}

cl_mem on_clCreateBufferWithProperties(cl_context context, const cl_ulong *properties, BUFFER) {
    return announce(real(context)->clCreateBufferWithProperties(context, properties, flags, size,
                                                                host, status_ret));
}

cl_mem on_clCreateImage2D(cl_context context, PLANE, size_t row, void *host, cl_int *status_ret) {
    return announce(real(context)->clCreateImage2D(context, flags, format, width, height, row,
                                                   host, status_ret));
}

cl_mem on_clCreateImage3D(cl_context context, PLANE, size_t depth, size_t row, size_t slice,
                          void *host, cl_int *status_ret) {
    return announce(real(context)->clCreateImage3D(context, flags, format, width, height, depth,
                                                   row, slice, host, status_ret));
}
