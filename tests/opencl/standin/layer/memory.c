/* Buffers and sub-buffers. A record lives until the driver destroys its buffer. */
#include "standin.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void (*Notify)(cl_mem, void *);

typedef struct Destructor {
    struct Destructor *next;
    Notify notify;
    void *argument;
} Destructor;

static void *memories;
static long last_serial;

Memory *find_memory(cl_mem handle) { return find_record(&memories, handle); }

static bool is_still_mapped(char *host, size_t size) {
    size_t into_page = (uintptr_t)host % getpagesize();
    return !msync(host - into_page, size + into_page, MS_ASYNC);
}

/* The application's destructors run last, so that they find the pages and descriptor let go. */
static void on_destroyed(cl_mem handle, void *record) {
    Memory *memory = record;
    lock();
    unlist_record(&memories, memory);
    if (memory->used && memory->host && !is_still_mapped(memory->host, memory->size))
        broken("host memory freed before its buffer", 0);
    if (memory->committed) values.bytes_committed -= memory->size;
    end_import(memory);
    end_sharing(memory);
    unlock();
    values.live_buffers--;
    for (Destructor *next, *each = memory->destructors; each; each = next) {
        each->notify(handle, each->argument);
        next = each->next;
        free(each);
    }
    free(memory);
}

static cl_mem record(cl_mem handle, Memory model) {
    if (!handle) return NULL;
    lock();
    Memory *memory = add_record(&memories, handle, sizeof *memory);
    model.handle = handle;
    model.references = 1;
    model.serial = ++last_serial;
    if (!model.root) model.root = memory;
    *memory = model;
    unlock();
    values.live_buffers++;
    driver->clSetMemObjectDestructorCallback(handle, on_destroyed, memory);
    return handle;
}

cl_int check_new_buffer(size_t size) {
    if (must_fail()) return CL_MEM_OBJECT_ALLOCATION_FAILURE;
    if (!size || (values.largest_buffer && size > (size_t)values.largest_buffer))
        return broken("buffer size", CL_INVALID_BUFFER_SIZE);
    return CL_SUCCESS;
}

cl_mem create_root(cl_context context, cl_mem_flags flags, void *host, Memory model,
                   cl_int *status_ret) {
    return record(driver->clCreateBuffer(context, flags, model.size, host, status_ret), model);
}

static cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host,
                            cl_int *status_ret) {
    cl_int status = check_new_buffer(size);
    if (status) return refuse(status, status_ret);
    if (flags & CL_MEM_USE_HOST_PTR && values.refuses_imports)
        return refuse(values.refuses_imports, status_ret);
    if (flags & FORCE_HOST_MEMORY_INTEL && !values.intel_force_host)
        return refuse(broken("unknown flag", CL_INVALID_VALUE), status_ret);
    Memory model = {.size = size, .flags = flags};
    flags = decide_sharing(&model, host);
    cl_mem made = create_root(context, flags, host, model, status_ret);
    lock();
    if (!made) end_sharing(&model);
    unlock();
    return made;
}

static cl_mem create_sub_buffer(cl_mem parent, cl_mem_flags flags, cl_buffer_create_type type,
                                const void *info, cl_int *status_ret) {
    const cl_buffer_region *region = info;
    if (must_fail()) return refuse(CL_OUT_OF_RESOURCES, status_ret);
    if (region->origin % sub_buffer_alignment())
        return refuse(broken("sub-buffer alignment", CL_MISALIGNED_SUB_BUFFER_OFFSET), status_ret);
    lock();
    Memory model = {.root = find_memory(parent), .origin = region->origin, .size = region->size};
    unlock();
    return record(driver->clCreateSubBuffer(parent, flags, type, info, status_ret), model);
}

static void count_reference(cl_mem handle, int change) {
    values.calls++;
    lock();
    Memory *memory = find_memory(handle); /* images have no record */
    if (memory && !(memory->references += change))
        for (const Mapping *open = memory->root->mappings; open; open = open->next)
            if (open->memory == memory) broken("released while mapped", 0);
    unlock();
}

static cl_int retain(cl_mem handle) {
    count_reference(handle, 1);
    return driver->clRetainMemObject(handle);
}

static cl_int release(cl_mem handle) {
    count_reference(handle, -1);
    return driver->clReleaseMemObject(handle);
}

static cl_int set_destructor(cl_mem handle, Notify notify, void *argument) {
    if (must_fail()) return CL_OUT_OF_HOST_MEMORY;
    lock();
    Memory *memory = find_memory(handle);
    if (memory) {
        Destructor *added = malloc(sizeof *added);
        *added = (Destructor){memory->destructors, notify, argument};
        memory->destructors = added;
    }
    unlock();
    return memory ? CL_SUCCESS : driver->clSetMemObjectDestructorCallback(handle, notify, argument);
}

/* Hides how the layer made the buffer. */
static cl_int get_info(cl_mem handle, cl_mem_info name, size_t room, void *out, size_t *size_ret) {
    values.calls++;
    lock();
    const Memory *memory = find_memory(handle);
    unlock();
    if (memory && memory->root->kind > HOST_POINTER) {
        const Memory *root = memory->root;
        char *host = root->flags & CL_MEM_USE_HOST_PTR ? root->host + memory->origin : NULL;
        if (name == CL_MEM_HOST_PTR) return answer(&host, sizeof host, room, out, size_ret);
        if (name == CL_MEM_FLAGS)
            return answer(&root->flags, sizeof root->flags, room, out, size_ret);
    }
    return driver->clGetMemObjectInfo(handle, name, room, out, size_ret);
}

void install_memory(cl_icd_dispatch *layer) {
    layer->clCreateBuffer = create_buffer;
    layer->clCreateSubBuffer = create_sub_buffer;
    layer->clRetainMemObject = retain;
    layer->clReleaseMemObject = release;
    layer->clSetMemObjectDestructorCallback = set_destructor;
    layer->clGetMemObjectInfo = get_info;
}
