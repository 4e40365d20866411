/* The entries of a driver's dispatch table that are used here, with their exact prototypes.
 * They are declared here so that building needs no OpenCL headers; a test compares them with
 * Khronos's. Each list has an entry's index, the OpenCL version that added it, and its type. */
#include <stddef.h>
#include <stdint.h>

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;
struct _cl_device_id;
struct _cl_image_format;
struct _cl_image_desc;

typedef struct {
    cl_uint type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    cl_uint mip_levels, samples;
    cl_mem mem_object;
} ImageDescription;

#define QUEUE cl_command_queue queue
#define EVENTS cl_uint wait_count, const cl_event *wait_list, cl_event *event
#define PASS_EVENTS wait_count, wait_list, event
#define BOX const size_t *origin, const size_t *extent
#define RECT const size_t *origin, const size_t *other_origin, const size_t *extent, size_t row, \
    size_t slice, size_t other_row, size_t other_slice
#define IMAGE cl_ulong flags, const struct _cl_image_format *format, \
    const struct _cl_image_desc *description, void *host, cl_int *status_ret
#define BUFFER cl_ulong flags, size_t size, void *host, cl_int *status_ret
#define PLANE cl_ulong flags, const struct _cl_image_format *format, size_t width, size_t height
#define INFO cl_uint name, size_t size, void *value, size_t *size_ret

/* Commands that are passed on unchanged. They also list their arguments, and their memory. */
#define PLAIN_COMMANDS(X) \
    X(48, 12, cl_int, clEnqueueReadBuffer, \
      (QUEUE, cl_mem mem, cl_uint blocking, size_t offset, size_t size, void *host, EVENTS), \
      (queue, mem, blocking, offset, size, host, PASS_EVENTS), &mem, 1) \
    X(49, 12, cl_int, clEnqueueWriteBuffer, \
      (QUEUE, cl_mem mem, cl_uint blocking, size_t offset, size_t size, const void *host, EVENTS), \
      (queue, mem, blocking, offset, size, host, PASS_EVENTS), &mem, 1) \
    X(50, 12, cl_int, clEnqueueCopyBuffer, \
      (QUEUE, cl_mem source, cl_mem target, size_t from, size_t to, size_t size, EVENTS), \
      (queue, source, target, from, to, size, PASS_EVENTS), ((cl_mem[]){source, target}), 2) \
    X(51, 12, cl_int, clEnqueueReadImage, \
      (QUEUE, cl_mem mem, cl_uint blocking, BOX, size_t row, size_t slice, void *host, EVENTS), \
      (queue, mem, blocking, origin, extent, row, slice, host, PASS_EVENTS), &mem, 1) \
    X(52, 12, cl_int, clEnqueueWriteImage, \
      (QUEUE, cl_mem mem, cl_uint blocking, BOX, size_t row, size_t slice, const void *host, \
       EVENTS), \
      (queue, mem, blocking, origin, extent, row, slice, host, PASS_EVENTS), &mem, 1) \
    X(53, 12, cl_int, clEnqueueCopyImage, \
      (QUEUE, cl_mem source, cl_mem target, const size_t *from, BOX, EVENTS), \
      (queue, source, target, from, origin, extent, PASS_EVENTS), ((cl_mem[]){source, target}), 2) \
    X(58, 12, cl_int, clEnqueueUnmapMemObject, (QUEUE, cl_mem mem, void *host, EVENTS), \
      (queue, mem, host, PASS_EVENTS), &mem, 1) \
    X(61, 12, cl_int, clEnqueueNativeKernel, \
      (QUEUE, void (*function)(void *), void *block, size_t size, cl_uint count, \
       const cl_mem *mems, const void **places, EVENTS), \
      (queue, function, block, size, count, mems, places, PASS_EVENTS), mems, count) \
    X(102, 12, cl_int, clEnqueueFillBuffer, \
      (QUEUE, cl_mem mem, const void *pattern, size_t length, size_t offset, size_t size, EVENTS), \
      (queue, mem, pattern, length, offset, size, PASS_EVENTS), &mem, 1) \
    X(103, 12, cl_int, clEnqueueFillImage, (QUEUE, cl_mem mem, const void *colour, BOX, EVENTS), \
      (queue, mem, colour, origin, extent, PASS_EVENTS), &mem, 1)

#define INTERCEPTED(X) \
    PLAIN_COMMANDS(X) \
    X(14, 12, cl_mem, clCreateBuffer, (cl_context, BUFFER)) \
    X(15, 12, cl_mem, clCreateImage2D, (cl_context, PLANE, size_t, void *, cl_int *)) \
    X(16, 12, cl_mem, clCreateImage3D, \
      (cl_context, PLANE, size_t, size_t, size_t, void *, cl_int *)) \
    X(17, 12, cl_int, clRetainMemObject, (cl_mem mem)) \
    X(18, 12, cl_int, clReleaseMemObject, (cl_mem mem)) \
    X(36, 12, cl_int, clRetainKernel, (cl_kernel kernel)) \
    X(37, 12, cl_int, clReleaseKernel, (cl_kernel kernel)) \
    X(38, 12, cl_int, clSetKernelArg, (cl_kernel, cl_uint, size_t, const void *)) \
    X(54, 12, cl_int, clEnqueueCopyImageToBuffer, (QUEUE, cl_mem, cl_mem, BOX, size_t, EVENTS)) \
    X(55, 12, cl_int, clEnqueueCopyBufferToImage, (QUEUE, cl_mem, cl_mem, size_t, BOX, EVENTS)) \
    X(56, 12, void *, clEnqueueMapBuffer, \
      (QUEUE, cl_mem, cl_uint, cl_ulong, size_t, size_t, EVENTS, cl_int *)) \
    X(57, 12, void *, clEnqueueMapImage, \
      (QUEUE, cl_mem, cl_uint, cl_ulong, BOX, size_t *, size_t *, EVENTS, cl_int *)) \
    X(59, 12, cl_int, clEnqueueNDRangeKernel, \
      (QUEUE, cl_kernel, cl_uint, const size_t *, const size_t *, const size_t *, EVENTS)) \
    X(60, 12, cl_int, clEnqueueTask, (QUEUE, cl_kernel, EVENTS)) \
    X(82, 12, cl_mem, clCreateSubBuffer, (cl_mem, cl_ulong, cl_uint, const void *, cl_int *)) \
    X(85, 12, cl_int, clSetUserEventStatus, (cl_event, cl_int)) \
    X(86, 12, cl_int, clEnqueueReadBufferRect, (QUEUE, cl_mem, cl_uint, RECT, void *, EVENTS)) \
    X(87, 12, cl_int, clEnqueueWriteBufferRect, \
      (QUEUE, cl_mem, cl_uint, RECT, const void *, EVENTS)) \
    X(88, 12, cl_int, clEnqueueCopyBufferRect, (QUEUE, cl_mem, cl_mem, RECT, EVENTS)) \
    X(96, 12, cl_mem, clCreateImage, (cl_context, IMAGE)) \
    X(104, 12, cl_int, clEnqueueMigrateMemObjects, \
      (QUEUE, cl_uint, const cl_mem *, cl_ulong, EVENTS)) \
    X(137, 21, cl_kernel, clCloneKernel, (cl_kernel, cl_int *)) \
    X(146, 30, cl_mem, clCreateBufferWithProperties, (cl_context, const cl_ulong *, BUFFER)) \
    X(147, 30, cl_mem, clCreateImageWithProperties, (cl_context, const cl_ulong *, IMAGE))

#define ONLY_CALLED(X) \
    X(8, 12, cl_int, clGetContextInfo, (cl_context, INFO)) \
    X(9, 12, cl_command_queue, clCreateCommandQueue, \
      (cl_context, struct _cl_device_id *, cl_ulong, cl_int *)) \
    X(10, 12, cl_int, clRetainCommandQueue, (QUEUE)) \
    X(11, 12, cl_int, clReleaseCommandQueue, (QUEUE)) \
    X(12, 12, cl_int, clGetCommandQueueInfo, (QUEUE, INFO)) \
    X(21, 12, cl_int, clGetImageInfo, (cl_mem, INFO)) \
    X(39, 12, cl_int, clGetKernelInfo, (cl_kernel, INFO)) \
    X(42, 12, cl_int, clGetEventInfo, (cl_event, INFO)) \
    X(44, 12, cl_int, clReleaseEvent, (cl_event)) \
    X(46, 12, cl_int, clFlush, (QUEUE)) \
    X(47, 12, cl_int, clFinish, (QUEUE)) \
    X(83, 12, cl_int, clSetMemObjectDestructorCallback, \
      (cl_mem, void (*)(cl_mem, void *), void *)) \
    X(105, 12, cl_int, clEnqueueMarkerWithWaitList, (QUEUE, EVENTS)) \
    X(106, 12, cl_int, clEnqueueBarrierWithWaitList, (QUEUE, EVENTS))

enum {
    OUT_OF_HOST_MEMORY = -6,
    EXEC_STATUS_ERROR = -14,
    INVALID_VALUE = -30,
    INVALID_OPERATION = -59,
    MEM_READ_WRITE = 1,
    MEM_USE_HOST_PTR = 8,
    MAP_READ = 1,
    OUT_OF_ORDER = 1,
    SUBMITTED = 2,
    CONTEXT_DEVICES = 0x1081,
    QUEUE_CONTEXT = 0x1090,
    QUEUE_DEVICE = 0x1091,
    QUEUE_REFERENCE_COUNT = 0x1092,
    QUEUE_PROPERTIES = 0x1093,
    IMAGE_3D = 0x10F2,
    IMAGE_ELEMENT_SIZE = 0x1111,
    KERNEL_REFERENCE_COUNT = 0x1192,
    EVENT_STATUS = 0x11D3,
};
