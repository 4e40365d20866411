/* Transfers and maps. A buffer counts as mapped from the enqueue of a map to that of its unmap. */
#include "standin.h"

static cl_int admit(cl_command_queue queue, Command command, const Use *uses, size_t count,
                    cl_uint wait_count, const cl_event *wait_list) {
    return before_enqueue(queue, wait_count, wait_list) ?: check_uses(queue, command, uses, count);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                          size_t size, void *host, WAITS) {
    cl_int status = admit(queue, HOST_TRANSFER, &(Use){buffer, false}, 1, wait_count, wait_list);
    if (status) return status;
    values.bytes_moved += size;
    status = driver->clEnqueueReadBuffer(queue, buffer, blocking, offset, size, host, PASS_WAITS);
    return after_enqueue(status, queue, blocking, event);
}

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                           size_t size, const void *host, WAITS) {
    cl_int status = admit(queue, HOST_TRANSFER, &(Use){buffer, true}, 1, wait_count, wait_list);
    if (status) return status;
    values.bytes_moved += size;
    status = driver->clEnqueueWriteBuffer(queue, buffer, blocking, offset, size, host, PASS_WAITS);
    return after_enqueue(status, queue, blocking, event);
}

static cl_int copy_buffer(cl_command_queue queue, cl_mem source, cl_mem target, size_t from,
                          size_t to, size_t size, WAITS) {
    Use uses[] = {{source, false}, {target, true}};
    cl_int status = admit(queue, DEVICE_TRANSFER, uses, 2, wait_count, wait_list);
    if (status) return status;
    values.bytes_moved += size;
    status = driver->clEnqueueCopyBuffer(queue, source, target, from, to, size, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

static cl_int fill_buffer(cl_command_queue queue, cl_mem buffer, const void *pattern, size_t width,
                          size_t offset, size_t size, WAITS) {
    cl_int status = admit(queue, DEVICE_TRANSFER, &(Use){buffer, true}, 1, wait_count, wait_list);
    if (status) return status;
    status = driver->clEnqueueFillBuffer(queue, buffer, pattern, width, offset, size, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

static cl_int migrate(cl_command_queue queue, cl_uint count, const cl_mem *buffers,
                      cl_mem_migration_flags flags, WAITS) {
    Use uses[count + 1];
    for (cl_uint i = 0; i < count; i++) uses[i] = (Use){buffers[i], false};
    cl_int status = admit(queue, MIGRATION, uses, count, wait_count, wait_list);
    if (status) return status;
    status = driver->clEnqueueMigrateMemObjects(queue, count, buffers, flags, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

static bool collides(const Mapping *wanted) {
    for (const Mapping *open = wanted->memory->root->mappings; open; open = open->next)
        if (open->writes || wanted->writes)
            if (overlap(open->start, open->size, wanted->start, wanted->size)) return true;
    return false;
}

static cl_int skip_transfer(cl_command_queue queue, cl_bool blocking, WAITS) {
    cl_int status = driver->clEnqueueMarkerWithWaitList(queue, PASS_WAITS);
    return status || !blocking ? status : driver->clFinish(queue);
}

/* Keeping a cache in step moves no bytes. */
static bool maps_copy(const Memory *root) {
    return has_two_copies(root) && root->kind != NON_COHERENT;
}

static void *map(cl_command_queue queue, cl_mem buffer, cl_bool blocking, cl_map_flags flags,
                 size_t offset, size_t size, WAITS, cl_int *status_ret) {
    Use use = {buffer, flags != CL_MAP_READ};
    cl_int status = admit(queue, MAP, &use, 1, wait_count, wait_list);
    if (status) return refuse(status, status_ret);
    lock();
    Memory *memory = find_memory(buffer), *root = memory->root;
    Mapping made = {NULL, memory, NULL, memory->origin + offset, size, use.writes};
    bool refused = collides(&made), is_first = !root->mappings;
    unlock();
    if (refused) return refuse(broken("overlapping maps", CL_INVALID_OPERATION), status_ret);

    if (has_two_copies(root)) {
        if (is_first) show_pages(root);
        made.pointer = root->host + made.start;
        bool keeps = root->kind == NON_COHERENT && flags == CL_MAP_WRITE_INVALIDATE_REGION &&
                     !values.maps_always_discard;
        status = keeps ? skip_transfer(queue, blocking, PASS_WAITS)
                       : driver->clEnqueueReadBuffer(queue, buffer, blocking, offset, size,
                                                     made.pointer, PASS_WAITS);
    } else {
        made.pointer = driver->clEnqueueMapBuffer(queue, buffer, blocking, flags, offset, size,
                                                  PASS_WAITS, &status);
    }
    if (status_ret) *status_ret = status;
    if (after_enqueue(status, queue, blocking, event)) return NULL;
    /* NVIDIA's driver copies to map a sub-buffer, even of memory that is on the host. */
    if (maps_copy(root) || (root->kind == HOST_LOCATED && memory != root))
        values.bytes_moved += size;
    lock();
    made.next = root->mappings;
    root->mappings = memcpy(malloc(sizeof made), &made, sizeof made);
    unlock();
    return made.pointer;
}

static Mapping *take_mapping(const Memory *memory, const void *pointer) {
    for (Mapping **link = &memory->root->mappings, *open; (open = *link); link = &open->next) {
        if (open->memory == memory && open->pointer == pointer) {
            *link = open->next;
            return open;
        }
    }
    return NULL;
}

static cl_int unmap(cl_command_queue queue, cl_mem buffer, void *pointer, WAITS) {
    if (must_fail_first()) return CL_OUT_OF_RESOURCES;
    cl_int status = check_waits(queue, wait_count, wait_list);
    if (status) return status;
    lock();
    const Memory *memory = find_memory(buffer);
    Mapping *open = memory ? take_mapping(memory, pointer) : NULL;
    bool is_last = open && !memory->root->mappings;
    unlock();
    if (!open) return broken("unmap without map", CL_INVALID_VALUE);
    Memory *root = memory->root;
    size_t published = open->writes ? open->size : 0;
    /* Whatever the host wrote and its cache could not hold has reached the memory by itself. */
    if (!open->writes && root->kind == NON_COHERENT && open->size > HOST_CACHE)
        published = open->size - HOST_CACHE;
    if (!has_two_copies(root)) {
        status = driver->clEnqueueUnmapMemObject(queue, buffer, pointer, PASS_WAITS);
    } else if (published) {
        if (maps_copy(root)) values.bytes_moved += published;
        status = driver->clEnqueueWriteBuffer(queue, buffer, root->pages && values.mappings_vanish,
                                              open->start - memory->origin, published, pointer,
                                              PASS_WAITS);
    } else {
        status = driver->clEnqueueMarkerWithWaitList(queue, PASS_WAITS);
    }
    if (is_last) hide_pages(root);
    free(open);
    return after_enqueue(status, queue, false, event);
}

void install_commands(cl_icd_dispatch *layer) {
    layer->clEnqueueReadBuffer = read_buffer;
    layer->clEnqueueWriteBuffer = write_buffer;
    layer->clEnqueueCopyBuffer = copy_buffer;
    layer->clEnqueueFillBuffer = fill_buffer;
    layer->clEnqueueMigrateMemObjects = migrate;
    layer->clEnqueueMapBuffer = map;
    layer->clEnqueueUnmapMemObject = unmap;
}
