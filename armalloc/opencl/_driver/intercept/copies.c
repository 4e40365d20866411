/* Rectangular copies and images, in which some drivers mishandle sub-buffers.
 *
 * For a copy, such a driver is given the parent and an offset. It then no longer checks the
 * sub-buffer's bounds, and NVIDIA's misses some too, so this checks them on every driver. */
#include "records.h"

/* The size of a tracked sub-buffer, or 0. If the driver needs it, `mem` becomes the parent. */
static size_t to_parent(cl_mem *mem, size_t *offset) {
    lock();
    const Buffer *buffer = find(&buffers, *mem);
    size_t size = buffer ? buffer->size : 0;
    *offset = 0;
    if (size && buffer->region->quirks & COPIES_BY_PARENT)
        *mem = (cl_mem)buffer->parent->node.handle, *offset = buffer->offset;
    unlock();
    return size;
}

typedef struct {
    cl_mem mem;
    size_t origin[3], row, slice;
    bool is_moved;
} Rect;

/* Add `count` times `step` to `sum`, and tell whether that fits. */
static bool advance(size_t *sum, size_t count, size_t step) {
    return !__builtin_mul_overflow(count, step, &step) && !__builtin_add_overflow(*sum, step, sum);
}

static cl_int place_rect(Rect *rect, cl_mem mem, const size_t *origin, const size_t *extent,
                         size_t row, size_t slice) {
    if (!origin || !extent) return INVALID_VALUE;
    *rect = (Rect){mem, {origin[0], origin[1], origin[2]}, row, slice};
    size_t offset, size = to_parent(&rect->mem, &offset), start = origin[0], end = extent[0];
    if (!row) row = extent[0];
    if (!slice && !advance(&slice, row, extent[1])) return INVALID_VALUE;
    if (!size) return 0;
    if (!advance(&start, origin[1], row) || !advance(&start, origin[2], slice) ||
        !advance(&end, extent[1] - 1, row) || !advance(&end, extent[2] - 1, slice) ||
        !advance(&end, 1, start) || end > size)
        return INVALID_VALUE;
    if (rect->mem != mem) *rect = (Rect){rect->mem, {offset + start}, row, slice, true};
    return 0;
}

#define TRANSFER_RECT(name, host_type) \
    cl_int on_##name(QUEUE, cl_mem mem, cl_uint blocking, RECT, host_type host, EVENTS) { \
        Rect rect; \
        ENQUEUE(place_rect(&rect, mem, origin, extent, row, slice) \
                    ?: before(queue, &mem, 1, &waiters), \
                real(queue)->name(queue, rect.mem, blocking, rect.origin, other_origin, extent, \
                                  rect.row, rect.slice, other_row, other_slice, host, \
                                  PASS_EVENTS)); \
    }
TRANSFER_RECT(clEnqueueReadBufferRect, void *)
TRANSFER_RECT(clEnqueueWriteBufferRect, const void *)

static cl_int make_spare(QUEUE, size_t size, cl_mem *spare) {
    cl_context context;
    cl_int status = ASK(queue, QUEUE_CONTEXT, context);
    if (!status) *spare = real(queue)->clCreateBuffer(context, MEM_READ_WRITE, size, NULL, &status);
    return status;
}

static cl_int copy_rect(QUEUE, const Rect *from, const Rect *to, const size_t *extent, EVENTS) {
    const Driver *driver = real(queue);
    if (from->mem != to->mem || !(from->is_moved || to->is_moved))
        return driver->clEnqueueCopyBufferRect(queue, from->mem, to->mem, from->origin, to->origin,
                                               extent, from->row, from->slice, to->row, to->slice,
                                               PASS_EVENTS);
    /* Within one buffer, OpenCL refuses unequal pitches and PoCL sees overlaps that are none. */
    cl_event packed;
    Rect spare = {0};
    cl_int status = make_spare(queue, extent[0] * extent[1] * extent[2], &spare.mem);
    if (status) return status;
    if (!(status = copy_rect(queue, from, &spare, extent, wait_count, wait_list, &packed))) {
        status = copy_rect(queue, &spare, to, extent, 1, &packed, event);
        driver->clReleaseEvent(packed);
    }
    driver->clReleaseMemObject(spare.mem);
    return status;
}

cl_int on_clEnqueueCopyBufferRect(QUEUE, cl_mem source, cl_mem target, RECT, EVENTS) {
    Rect from, to;
    ENQUEUE(place_rect(&from, source, origin, extent, row, slice)
                ?: place_rect(&to, target, other_origin, extent, other_row, other_slice)
                ?: before(queue, (cl_mem[]){source, target}, 2, &waiters),
            copy_rect(queue, &from, &to, extent, PASS_EVENTS));
}

/* The bytes of a buffer that a copy from or to an image touches. */
typedef struct {
    cl_mem mem;
    size_t start, size;
    bool is_moved;
} Span;

static cl_int place_pixels(Span *span, cl_mem mem, size_t start, cl_mem image,
                           const size_t *extent) {
    *span = (Span){mem, start};
    size_t offset, size = to_parent(&span->mem, &offset), pixel, line = 0, plane = 0, end = start;
    if (!size) return 0;
    if (!image || !extent) return INVALID_VALUE;
    cl_int status =
        real(mem)->clGetImageInfo(image, IMAGE_ELEMENT_SIZE, sizeof pixel, &pixel, NULL);
    if (status) return status;
    if (!advance(&line, extent[0], pixel) || !advance(&plane, extent[1], line) ||
        !advance(&end, extent[2], plane) || end > size)
        return INVALID_VALUE;
    *span = (Span){span->mem, offset + start, end - start, span->mem != mem};
    return 0;
}

cl_int on_clEnqueueCopyBufferToImage(QUEUE, cl_mem mem, cl_mem image, size_t start, BOX,
                                     EVENTS) {
    Span from;
    ENQUEUE(place_pixels(&from, mem, start, image, extent)
                ?: before(queue, (cl_mem[]){mem, image}, 2, &waiters),
            real(queue)->clEnqueueCopyBufferToImage(queue, from.mem, image, from.start, origin,
                                                    extent, PASS_EVENTS));
}

static cl_int copy_from_image(QUEUE, cl_mem image, const Span *to, BOX, EVENTS) {
    const Driver *driver = real(queue);
    if (!to->is_moved || !to->size)
        return driver->clEnqueueCopyImageToBuffer(queue, image, to->mem, origin, extent, to->start,
                                                  PASS_EVENTS);
    /* At any offset but 0, Rusticl 26 writes the wrong bytes, even in a whole buffer. */
    cl_mem spare;
    cl_event packed;
    cl_int status = make_spare(queue, to->size, &spare);
    if (status) return status;
    status = driver->clEnqueueCopyImageToBuffer(queue, image, spare, origin, extent, 0, wait_count,
                                                wait_list, &packed);
    if (!status) {
        status = driver->clEnqueueCopyBuffer(queue, spare, to->mem, 0, to->start, to->size, 1,
                                             &packed, event);
        driver->clReleaseEvent(packed);
    }
    driver->clReleaseMemObject(spare);
    return status;
}

cl_int on_clEnqueueCopyImageToBuffer(QUEUE, cl_mem image, cl_mem mem, BOX, size_t start,
                                     EVENTS) {
    Span to;
    ENQUEUE(place_pixels(&to, mem, start, image, extent)
                ?: before(queue, (cl_mem[]){mem, image}, 2, &waiters),
            copy_from_image(queue, image, &to, origin, extent, PASS_EVENTS));
}

static void release_part(cl_mem whole, void *part) {
    (void)whole;
    real(part)->clReleaseMemObject(part);
}

/* A whole buffer over a sub-buffer's bytes, or NULL. It is for PoCL's CPU devices alone, which keep
 * a buffer at one address, use a host pointer in place, and allow a release from a callback. */
static cl_mem whole_buffer_over(cl_context context, cl_mem part, const Buffer *buffer) {
    cl_mem parent = (cl_mem)buffer->parent->node.handle;
    const Driver *driver = real(part);
    struct _cl_device_id *devices[64];
    if (driver->clGetContextInfo(context, CONTEXT_DEVICES, sizeof devices, devices, NULL))
        return NULL;
    cl_command_queue queue = driver->clCreateCommandQueue(context, devices[0], 0, NULL);
    if (!queue) return NULL;
    char *host = driver->clEnqueueMapBuffer(queue, parent, true, MAP_READ, buffer->offset, 1, 0,
                                            NULL, NULL, NULL);
    if (host) driver->clEnqueueUnmapMemObject(queue, parent, host, 0, NULL, NULL);
    driver->clFinish(queue);
    driver->clReleaseCommandQueue(queue);
    cl_mem whole = host ? driver->clCreateBuffer(context, MEM_READ_WRITE | MEM_USE_HOST_PTR,
                                                 buffer->size, host, NULL) : NULL;
    if (whole && driver->clSetMemObjectDestructorCallback(whole, release_part, part)) {
        driver->clReleaseMemObject(whole);
        return NULL;
    }
    if (!whole) return NULL;
    driver->clRetainMemObject(part);
    /* The program can ask an image for its buffer and keep that, so it is tracked like one. */
    return inherit(whole, part, 0, 0, NULL);
}

/* An image over a tracked buffer is tracked too, and counts among that buffer's holders. */
static cl_mem create_image(cl_context context, const cl_ulong *const *properties, IMAGE) {
    const Driver *driver = real(context);
    ImageDescription changed = {0};
    if (description) memcpy(&changed, description, sizeof changed);
    cl_mem parent = changed.mem_object;
    lock();
    const Buffer *buffer = find(&buffers, parent);
    int quirks = buffer && buffer->size ? buffer->region->quirks : 0;
    unlock();
    if (quirks & MISREADS_IMAGES) {
        if (status_ret) *status_ret = INVALID_OPERATION;
        return NULL;
    }
    if (!parent)
        expect_image(changed.width, changed.height, changed.type == IMAGE_3D ? changed.depth : 1);
    cl_mem whole = quirks & IMAGES_BY_ADDRESS ? whole_buffer_over(context, parent, buffer) : NULL;
    if (whole) parent = changed.mem_object = whole, description = (void *)&changed;
    cl_mem image = properties
        ? driver->clCreateImageWithProperties(context, *properties, flags, format, description,
                                              host, status_ret)
        : driver->clCreateImage(context, flags, format, description, host, status_ret);
    image = image && parent ? inherit(image, parent, 0, 0, status_ret) : announce(image);
    if (whole) on_clReleaseMemObject(whole);
    return image;
}

cl_mem on_clCreateImage(cl_context context, IMAGE) {
    return create_image(context, NULL, flags, format, description, host, status_ret);
}

cl_mem on_clCreateImageWithProperties(cl_context context, const cl_ulong *properties, IMAGE) {
    return create_image(context, &properties, flags, format, description, host, status_ret);
}
