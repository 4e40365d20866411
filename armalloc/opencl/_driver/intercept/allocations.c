/* Tells callbacks of each buffer and image that takes memory of its own, whoever makes it. */
#include "records.h"

static void (*on_coming)(size_t size), (*on_created)(void *mem);

void set_allocation_callbacks(void (*before)(size_t size), void (*after)(void *mem)) {
    __atomic_store_n(&on_coming, before, __ATOMIC_RELEASE);
    __atomic_store_n(&on_created, after, __ATOMIC_RELEASE);
}

static void expect(size_t size) {
    void (*function)(size_t) = __atomic_load_n(&on_coming, __ATOMIC_ACQUIRE);
    if (function) function(size);
}

/* Most pixels have four bytes: one float, or four channels of a byte. */
void expect_image(size_t width, size_t height, size_t depth) {
    expect(4 * width * (height ?: 1) * depth);
}

cl_mem announce(cl_mem mem) {
    lock(), forget_handle(mem), unlock();
    void (*function)(void *) = __atomic_load_n(&on_created, __ATOMIC_ACQUIRE);
    if (mem && function) function(mem);
    return mem;
}

cl_mem on_clCreateBuffer(cl_context context, BUFFER) {
    expect(size);
    return announce(real(context)->clCreateBuffer(context, flags, size, host, status_ret));
}

cl_mem on_clCreateBufferWithProperties(cl_context context, const cl_ulong *properties, BUFFER) {
    expect(size);
    return announce(real(context)->clCreateBufferWithProperties(context, properties, flags, size,
                                                                host, status_ret));
}

cl_mem on_clCreateImage2D(cl_context context, PLANE, size_t row, void *host, cl_int *status_ret) {
    expect_image(width, height, 1);
    return announce(real(context)->clCreateImage2D(context, flags, format, width, height, row,
                                                   host, status_ret));
}

cl_mem on_clCreateImage3D(cl_context context, PLANE, size_t depth, size_t row, size_t slice,
                          void *host, cl_int *status_ret) {
    expect_image(width, height, depth);
    return announce(real(context)->clCreateImage3D(context, flags, format, width, height, depth,
                                                   row, slice, host, status_ret));
}
