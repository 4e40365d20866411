/* cl_arm_import_memory, cl_khr_external_memory_dma_buf and cl_nv_create_buffer. */
#include "standin.h"

#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MEM_LOCATION_HOST_NV = 1 };
#define HOST_POINTER_FLAGS (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR)

static Memory *pinned; /* the Arm host imports that do not start a page */

static bool shares_a_page(const Memory *import) {
    uintptr_t page = getpagesize(), start = (uintptr_t)import->host;
    uintptr_t low = start / page * page, high = (start + import->size + page - 1) / page * page;
    for (const Memory *other = pinned; other; other = other->next_pinned)
        if (overlap(low, high - low, (uintptr_t)other->host, other->size)) return true;
    return false;
}

void end_import(Memory *root) {
    for (Memory **link = &pinned; *link; link = &(*link)->next_pinned) {
        if (*link == root) {
            *link = root->next_pinned;
            break;
        }
    }
    if (root->kind == ARM_DMA_BUF || root->kind == KHR_DMA_BUF) {
        /* The KHR driver owns the descriptor. Arm's specification is silent, so keep it open. */
        struct stat file;
        bool is_open = !fstat(root->fd, &file) && file.st_ino == root->inode;
        if (is_open && root->kind == KHR_DMA_BUF) close(root->fd);
        if (!is_open && (root->used || root->kind == KHR_DMA_BUF))
            broken("descriptor closed under the driver", 0);
        if (root->acquired) broken("destroyed while acquired", 0);
        free(root->snapshot);
    }
    if (root->kind == ARM_DMA_BUF || root->kind == KHR_DMA_BUF || root->kind == HOST_LOCATED)
        munmap(root->host, root->size);
}

/* `model.host` is a mapping of the layer's own. KHR memory works on a copy of it, so that a
 * missing acquire or release shows in the data. */
static cl_mem create_over_pages(cl_context context, Memory model, cl_int *status_ret) {
    if (model.host == MAP_FAILED) return refuse(CL_OUT_OF_HOST_MEMORY, status_ret);
    cl_mem made = model.kind == KHR_DMA_BUF
                      ? create_root(context, model.flags, NULL, model, status_ret)
                      : create_root(context, model.flags | CL_MEM_USE_HOST_PTR, model.host, model,
                                    status_ret);
    if (!made) munmap(model.host, model.size);
    return made;
}

static cl_mem import_dma_buf(cl_context context, Memory model, cl_int *status_ret) {
    struct stat file;
    if (fstat(model.fd, &file) || (size_t)file.st_size < model.size)
        return refuse(broken("no such dma-buf", CL_INVALID_VALUE), status_ret);
    bool writable = (fcntl(model.fd, F_GETFL) & O_ACCMODE) == O_RDWR;
    if (!writable) model.flags = CL_MEM_READ_ONLY; /* the descriptor's mode overrides the flags */
    model.inode = file.st_ino;
    model.host = mmap(NULL, model.size, PROT_READ | PROT_WRITE * writable, MAP_SHARED, model.fd, 0);
    values.imports++;
    return create_over_pages(context, model, status_ret);
}

static cl_mem import_host(cl_context context, Memory model, cl_int *status_ret) {
    if ((uintptr_t)model.host % CACHE_LINE)
        return refuse(broken("import off a cache line", CL_INVALID_OPERATION), status_ret);
    /* Mali's kernel driver says ENOMEM. Only a try can tell, so it breaks no rule. */
    if (values.non_coherent && model.size % CACHE_LINE)
        return refuse(CL_OUT_OF_HOST_MEMORY, status_ret);
    bool unaligned = (uintptr_t)model.host % getpagesize();
    lock();
    bool refused = unaligned && shares_a_page(&model);
    unlock();
    if (refused) return refuse(broken("imports share a page", CL_INVALID_OPERATION), status_ret);
    values.imports++;
    cl_mem_flags flags = model.flags | CL_MEM_USE_HOST_PTR;
    cl_mem made = create_root(context, flags, model.host, model, status_ret);
    if (made && unaligned) {
        lock();
        Memory *memory = find_memory(made);
        memory->next_pinned = pinned;
        pinned = memory;
        unlock();
    }
    return made;
}

static cl_mem import_memory_arm(cl_context context, cl_mem_flags flags, const intptr_t *properties,
                                void *memory, size_t size, cl_int *status_ret) {
    cl_int status = check_new_buffer(size) ?: values.refuses_imports;
    if (status) return refuse(status, status_ret);
    if (!memory || flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR))
        return refuse(broken("import arguments", CL_INVALID_VALUE), status_ret);
    Memory model = {.size = size, .flags = flags & ~CL_MEM_USE_HOST_PTR};
    intptr_t type = CL_IMPORT_TYPE_HOST_ARM;
    bool known = true;
    for (; properties && *properties; properties += 2) {
        if (properties[0] == CL_IMPORT_TYPE_ARM)
            type = properties[1];
        else if (properties[0] == CL_IMPORT_TYPE_PROTECTED_ARM && values.arm_protected)
            model.is_protected = properties[1];
        else if (properties[0] == CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM &&
                 values.arm_minor_version)
            model.consistent_with_host = properties[1];
        else
            known = false;
    }
    if (known && type == CL_IMPORT_TYPE_DMA_BUF_ARM && values.arm_dma_buf) {
        model.kind = ARM_DMA_BUF;
        model.fd = *(int *)memory;
        return import_dma_buf(context, model, status_ret);
    }
    if (known && type == CL_IMPORT_TYPE_HOST_ARM && values.arm_host && !model.is_protected) {
        model.kind = ARM_HOST;
        model.host = memory;
        return import_host(context, model, status_ret);
    }
    return refuse(broken("import properties", CL_INVALID_PROPERTY), status_ret);
}

static cl_mem create_with_properties(cl_context context, const cl_mem_properties *properties,
                                     cl_mem_flags flags, size_t size, void *host,
                                     cl_int *status_ret) {
    cl_int status = check_new_buffer(size) ?: values.refuses_imports;
    if (status) return refuse(status, status_ret);
    if (!values.khr_dma_buf || !properties ||
        properties[0] != CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR || properties[2])
        return refuse(broken("import properties", CL_INVALID_PROPERTY), status_ret);
    if (host || flags & HOST_POINTER_FLAGS)
        return refuse(broken("import arguments", CL_INVALID_VALUE), status_ret);
    Memory model = {.kind = KHR_DMA_BUF, .size = size, .flags = flags, .fd = properties[1]};
    return import_dma_buf(context, model, status_ret);
}

static cl_int check_handover(Memory *memory, bool acquire) {
    if (!memory || memory->kind != KHR_DMA_BUF)
        return broken("not external memory", CL_INVALID_MEM_OBJECT);
    if (memory->acquired == acquire)
        return broken(acquire ? "acquired twice" : "released twice", CL_INVALID_OPERATION);
    if (!acquire && memcmp(memory->snapshot, memory->host, memory->size))
        broken("written from outside while acquired", 0);
    memory->acquired = acquire;
    return CL_SUCCESS;
}

static cl_int hand_over(bool acquire, cl_command_queue queue, cl_uint count, const cl_mem *handles,
                        WAITS) {
    if (count != 1) abort(); /* more than the layer offers */
    if (acquire ? must_fail() : must_fail_first()) return CL_OUT_OF_RESOURCES;
    cl_int status = check_waits(queue, wait_count, wait_list);
    lock();
    Memory *memory = find_memory(*handles);
    if (!status) status = check_handover(memory, acquire);
    unlock();
    if (status) return status;
    size_t size = memory->size;
    if (acquire) {
        memory->snapshot = memcpy(memory->snapshot ?: malloc(size), memory->host, size);
        memory->written = false;
        status =
            driver->clEnqueueWriteBuffer(queue, *handles, false, 0, size, memory->host, PASS_WAITS);
    } else if (memory->written) {
        status =
            driver->clEnqueueReadBuffer(queue, *handles, false, 0, size, memory->host, PASS_WAITS);
    } else {
        status = driver->clEnqueueMarkerWithWaitList(queue, PASS_WAITS);
    }
    return after_enqueue(status, queue, false, event);
}

static cl_int acquire(cl_command_queue queue, cl_uint count, const cl_mem *handles, WAITS) {
    return hand_over(true, queue, count, handles, PASS_WAITS);
}

static cl_int release(cl_command_queue queue, cl_uint count, const cl_mem *handles, WAITS) {
    return hand_over(false, queue, count, handles, PASS_WAITS);
}

static cl_mem create_buffer_nv(cl_context context, cl_mem_flags flags, cl_bitfield location,
                               size_t size, void *host, cl_int *status_ret) {
    cl_int status = check_new_buffer(size);
    if (status) return refuse(status, status_ret);
    if (!values.nv_create_buffer || location != MEM_LOCATION_HOST_NV || host ||
        flags & HOST_POINTER_FLAGS)
        return refuse(broken("import arguments", CL_INVALID_VALUE), status_ret);
    Memory model = {.kind = HOST_LOCATED, .size = size, .flags = flags};
    model.host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return create_over_pages(context, model, status_ret);
}

/* As on real drivers, an address proves nothing: the extension may be switched off. */
static void *find_function(cl_platform_id platform, const char *name) {
    values.calls++;
    if (!strcmp(name, "clImportMemoryARM")) return import_memory_arm;
    if (!strcmp(name, "clEnqueueAcquireExternalMemObjectsKHR")) return acquire;
    if (!strcmp(name, "clEnqueueReleaseExternalMemObjectsKHR")) return release;
    if (!strcmp(name, "clCreateBufferNV")) return create_buffer_nv;
    return driver->clGetExtensionFunctionAddressForPlatform(platform, name);
}

void install_imports(cl_icd_dispatch *layer) {
    layer->clCreateBufferWithProperties = create_with_properties;
    layer->clGetExtensionFunctionAddressForPlatform = find_function;
}
