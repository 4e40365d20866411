/* Kernels. A buffer argument counts as written unless it is const or constant. */
#include "standin.h"

#include <stdio.h>

enum { MOST_ARGUMENTS = 128 };

typedef struct {
    cl_kernel handle;
    Use uses[MOST_ARGUMENTS];
    long serials[MOST_ARGUMENTS]; /* 0 where the argument is no buffer */
} Kernel;

static void *kernels;

static cl_int build(cl_program program, cl_uint count, const cl_device_id *devices,
                    const char *options, void (*notify)(cl_program, void *), void *argument) {
    char *extended;
    values.calls++;
    if (asprintf(&extended, "%s -cl-kernel-arg-info", options ?: "") < 0) abort();
    cl_int status = driver->clBuildProgram(program, count, devices, extended, notify, argument);
    free(extended);
    return status;
}

static bool is_written(cl_kernel kernel, cl_uint index) {
    cl_kernel_arg_type_qualifier type = 0;
    driver->clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_TYPE_QUALIFIER, sizeof type, &type,
                               NULL);
    return !(type & CL_KERNEL_ARG_TYPE_CONST);
}

static cl_int set_argument(cl_kernel handle, cl_uint index, size_t size, const void *value) {
    values.calls++;
    cl_int status = driver->clSetKernelArg(handle, index, size, value);
    if (status || index >= MOST_ARGUMENTS) return status;
    Use use = {NULL, is_written(handle, index)};
    if (value && size == sizeof use.handle) memcpy(&use.handle, value, size);
    lock();
    Kernel *kernel = find_record(&kernels, handle) ?: add_record(&kernels, handle, sizeof *kernel);
    const Memory *memory = find_memory(use.handle);
    kernel->uses[index] = use;
    kernel->serials[index] = memory ? memory->serial : 0;
    unlock();
    return CL_SUCCESS;
}

/* A later kernel may have the same handle. */
static cl_int release(cl_kernel handle) {
    values.calls++;
    lock();
    Kernel *kernel = find_record(&kernels, handle);
    if (kernel) unlist_record(&kernels, kernel);
    unlock();
    free(kernel);
    return driver->clReleaseKernel(handle);
}

static size_t list_uses(cl_kernel handle, Use *uses) {
    size_t count = 0;
    lock();
    const Kernel *kernel = find_record(&kernels, handle);
    for (size_t i = 0; kernel && i < MOST_ARGUMENTS; i++) {
        if (!kernel->serials[i]) continue;
        /* An argument holds no reference, so its handle may be another buffer's by now. */
        const Memory *memory = find_memory(kernel->uses[i].handle);
        uses[count++] = memory && memory->serial == kernel->serials[i] ? kernel->uses[i] : (Use){0};
    }
    unlock();
    return count;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset,
                     const size_t *global, const size_t *local, WAITS) {
    Use uses[MOST_ARGUMENTS];
    cl_int status = before_enqueue(queue, wait_count, wait_list);
    if (!status) status = check_uses(queue, KERNEL, uses, list_uses(kernel, uses));
    if (status) return status;
    status = driver->clEnqueueNDRangeKernel(queue, kernel, rank, offset, global, local, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

void install_kernels(cl_icd_dispatch *layer) {
    layer->clBuildProgram = build;
    layer->clSetKernelArg = set_argument;
    layer->clReleaseKernel = release;
    layer->clEnqueueNDRangeKernel = launch;
}
