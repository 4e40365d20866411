/* Which memory objects are armalloc's, and which kernels have them as arguments. */
#include "records.h"

#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Table buffers, queues, kernels;

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Records by handle. */

static Node **bucket_of(const Table *table, const void *handle) {
    uint64_t hash = (uint64_t)(uintptr_t)handle * 0x9E3779B97F4A7C15 >> 32;
    return &table->buckets[hash & (table->capacity - 1)];
}

void *find(const Table *table, const void *handle) {
    Node *node = table->count ? *bucket_of(table, handle) : NULL;
    while (node && node->handle != handle) node = node->next;
    return node;
}

static void link_node(Table *table, Node *node) {
    Node **bucket = bucket_of(table, node->handle);
    node->next = *bucket;
    *bucket = node;
    table->count++;
}

void unlink_node(Table *table, Node *node) {
    Node **link = bucket_of(table, node->handle);
    while (*link && *link != node) link = &(*link)->next;
    if (!*link) return;
    *link = node->next;
    table->count--;
}

/* A new record of `size` bytes, or NULL. */
void *insert(Table *table, const void *handle, size_t size) {
    if (table->count == table->capacity) {
        Table larger = {.capacity = table->capacity ? 2 * table->capacity : 256};
        if (!(larger.buckets = calloc(larger.capacity, sizeof(Node *)))) return NULL;
        for (size_t index = 0; index < table->capacity; index++)
            for (Node *node = table->buckets[index], *next; node; node = next) {
                next = node->next;
                link_node(&larger, node);
            }
        free(table->buckets);
        *table = larger;
    }
    Node *node = calloc(1, size);
    if (!node) return NULL;
    node->handle = handle;
    link_node(table, node);
    return node;
}

/* Buffers and images. */

void drop_buffer(Buffer *buffer) {
    while (buffer && !--buffer->references) {
        Buffer *parent = buffer->parent;
        if (!parent) free(buffer->region);
        free(buffer);
        buffer = parent;
    }
}

static void on_destroyed(cl_mem mem, void *record) {
    (void)mem;
    lock();
    unlink_node(&buffers, record);
    drop_buffer(record);
    unlock();
}

/* A driver may give a handle out again before it reports the last owner of it destroyed. */
void forget_handle(cl_mem mem) {
    Buffer *stale = find(&buffers, mem);
    if (stale) unlink_node(&buffers, &stale->node);
}

/* Call it with the lock, which it lets go of. The record is a region's if `parent` is NULL. */
static cl_int add_buffer(cl_mem mem, Buffer *parent, size_t offset, size_t size, int quirks) {
    Region *region = parent ? parent->region : calloc(1, sizeof *region);
    Buffer *buffer = region ? insert(&buffers, mem, sizeof *buffer) : NULL;
    if (!buffer) {
        if (!parent) free(region);
        unlock();
        return OUT_OF_HOST_MEMORY;
    }
    buffer->references = buffer->holders = 1;
    buffer->parent = parent, buffer->region = region, buffer->offset = offset, buffer->size = size;
    if (parent) parent->references++;
    else *region = (Region){quirks, .failures = user_event_failures};
    unlock();
    /* PoCL 3.1 never reports such an image destroyed, so its record goes with its last handle. */
    if (parent && !size) return 0;
    cl_int status = real(mem)->clSetMemObjectDestructorCallback(mem, on_destroyed, buffer);
    if (status) on_destroyed(mem, buffer);
    return status;
}

cl_int on_clRetainMemObject(cl_mem mem) {
    lock();
    Buffer *buffer = find(&buffers, mem);
    if (buffer) buffer->holders++;
    unlock();
    return real(mem)->clRetainMemObject(mem);
}

cl_int on_clReleaseMemObject(cl_mem mem) {
    lock();
    Buffer *buffer = find(&buffers, mem);
    while (buffer && !--buffer->holders && buffer->parent && !buffer->size) {
        Buffer *image = buffer;
        buffer = image->parent; /* it outlives this loop: the driver's image still holds it */
        unlink_node(&buffers, &image->node);
        drop_buffer(image);
    }
    unlock();
    return real(mem)->clReleaseMemObject(mem);
}

/* Track a new sub-buffer, or an image if `size` is 0, if its parent is tracked. */
cl_mem inherit(cl_mem mem, cl_mem parent, size_t offset, size_t size, cl_int *status_ret) {
    lock();
    forget_handle(mem);
    Buffer *known = find(&buffers, parent);
    if (!known) return unlock(), mem;
    /* Only an image's own buffer has both a parent and parts. They count among its holders. */
    if (known->parent) size = 0;
    cl_int status = add_buffer(mem, known, offset, size, 0);
    if (status) {
        real(mem)->clReleaseMemObject(mem);
        if (status_ret) *status_ret = status;
        return NULL;
    }
    lock();
    known->holders += !size;
    unlock();
    return mem;
}

int mark_buffer(void *mem, int quirks) {
    lock();
    return find(&buffers, mem) ? unlock(), 0 : add_buffer(mem, NULL, 0, 0, quirks);
}

Buffer *as_block(void *mem) {
    lock();
    Buffer *block = find(&buffers, mem);
    if (block) block->is_block = block->region->is_pooled = true;
    unlock();
    return block;
}

long count_holders(void *mem) {
    lock();
    const Buffer *buffer = find(&buffers, mem);
    long holders = buffer ? buffer->holders : 0;
    unlock();
    return holders;
}

/* Kernels. */

/* Call it with the lock, which it may let go of meanwhile. */
static cl_int note_argument(cl_kernel handle, size_t index, cl_mem mem) {
    Kernel *kernel = find(&kernels, handle);
    if (!mem && (!kernel || index >= kernel->count)) return 0;
    if (!kernel) {
        cl_uint holders;
        unlock();
        cl_int status = real(handle)->clGetKernelInfo(handle, KERNEL_REFERENCE_COUNT,
                                                      sizeof holders, &holders, NULL);
        lock();
        if (status) return status;
        if (!(kernel = find(&kernels, handle))) kernel = insert(&kernels, handle, sizeof *kernel);
        if (!kernel) return OUT_OF_HOST_MEMORY;
        kernel->holders = holders;
    }
    if (index >= kernel->count) {
        cl_mem *longer = realloc(kernel->arguments, (index + 1) * sizeof mem);
        if (!longer) return OUT_OF_HOST_MEMORY;
        memset(longer + kernel->count, 0, (index - kernel->count) * sizeof mem);
        kernel->arguments = longer, kernel->count = index + 1;
    }
    kernel->arguments[index] = mem;
    return 0;
}

cl_int on_clSetKernelArg(cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    cl_int status = real(kernel)->clSetKernelArg(kernel, index, size, value);
    if (status || size != sizeof(cl_mem)) return status;
    cl_mem mem = NULL; /* a number that looks like a tracked handle costs a wait at worst */
    if (value) memcpy(&mem, value, sizeof mem);
    lock();
    status = note_argument(kernel, index, find(&buffers, mem) ? mem : NULL);
    unlock();
    return status;
}

cl_int on_clRetainKernel(cl_kernel handle) {
    lock();
    Kernel *kernel = find(&kernels, handle);
    if (kernel) kernel->holders++;
    unlock();
    return real(handle)->clRetainKernel(handle);
}

cl_int on_clReleaseKernel(cl_kernel handle) {
    lock();
    Kernel *kernel = find(&kernels, handle);
    if (kernel && !--kernel->holders) {
        unlink_node(&kernels, &kernel->node);
        free(kernel->arguments);
        free(kernel);
    }
    unlock();
    return real(handle)->clReleaseKernel(handle);
}

cl_kernel on_clCloneKernel(cl_kernel original, cl_int *status_ret) {
    cl_kernel clone = real(original)->clCloneKernel(original, status_ret);
    cl_int status = 0;
    lock();
    const Kernel *kernel = clone ? find(&kernels, original) : NULL;
    for (size_t index = 0; kernel && index < kernel->count && !status; index++)
        status = note_argument(clone, index, kernel->arguments[index]);
    unlock();
    if (!status) return clone;
    on_clReleaseKernel(clone);
    if (status_ret) *status_ret = status;
    return NULL;
}
