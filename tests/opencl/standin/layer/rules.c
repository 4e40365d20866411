/* What the specifications ask of the buffers that one command uses. */
#include "standin.h"

#include <stdint.h>

bool overlap(size_t start, size_t size, size_t other_start, size_t other_size) {
    return start < other_start + other_size && other_start < start + size;
}

static bool is_arm_import(const Memory *root) {
    return root->kind == ARM_HOST || root->kind == ARM_DMA_BUF;
}

/* Each of these returns the rule that is broken, or NULL. */

static const char *against_mappings(const Memory *memory, bool writes) {
    for (const Mapping *mapping = memory->root->mappings; mapping; mapping = mapping->next) {
        const Memory *mapped = mapping->memory;
        if (!writes && !mapping->writes) continue;
        if (mapped == memory) return "buffer is mapped";
        if (mapped == memory->root) return "parent is mapped";
        if (memory == memory->root) return "sub-buffer is mapped";
        if (overlap(memory->origin, memory->size, mapping->start, mapping->size))
            return "overlapping sub-buffer is mapped";
    }
    return NULL;
}

static const char *against_one(const Memory *memory, Command command, bool writes, bool profiles) {
    const Memory *root = memory->root;
    if (root->is_protected && (command == MAP || command == HOST_TRANSFER))
        return "host access to protected memory";
    if (root->kind == ARM_DMA_BUF && values.arm_minor_version && !root->consistent_with_host &&
        (command == MAP || command == HOST_TRANSFER))
        return "host access to a dma-buf whose caches nobody keeps";
    if (root->is_protected && profiles) return "protected memory on a profiling queue";
    if (is_arm_import(root) && !values.arm_minor_version && command != KERNEL &&
        command != MIGRATION)
        return "transfer on an old Arm import";
    if (root->kind == KHR_DMA_BUF && !root->acquired) return "used without acquire";
    if (command == KERNEL && writes && root->flags & CL_MEM_READ_ONLY && root->kind >= ARM_HOST)
        return "kernel writes a read-only import";
    return command == MAP ? NULL : against_mappings(memory, writes);
}

/* One of the two is written. */
static const char *against_pair(const Memory *first, const Memory *second) {
    const Memory *root = first->root, *other = second->root;
    if (first == second) return NULL;
    if (root != other) {
        bool aliased =
            root->host && other->host &&
            overlap((uintptr_t)root->host, root->size, (uintptr_t)other->host, other->size);
        return aliased ? "buffers over the same host memory" : NULL;
    }
    if (is_arm_import(root)) return "parts of one Arm import read and written";
    bool shared = overlap(first->origin, first->size, second->origin, second->size);
    return shared ? "overlapping sub-buffers read and written" : NULL;
}

/* Device memory is taken at a buffer's first use. */
static bool commit(Memory *root) {
    if (root->committed || (root->kind != PLAIN && root->kind != COPIED_HOST_POINTER)) return true;
    if (root->flags & CL_MEM_ALLOC_HOST_PTR) return true;
    if (values.capacity && values.bytes_committed + (long)root->size > values.capacity)
        return false;
    values.bytes_committed += root->size;
    return root->committed = true;
}

static cl_int check_locked(Command command, const Use *uses, size_t count, bool profiles) {
    Memory *memories[count + 1];
    for (size_t i = 0; i < count; i++) {
        const Memory *memory = memories[i] = find_memory(uses[i].handle);
        const char *rule = "released buffer";
        if (memory && memory->references)
            rule = against_one(memory, command, uses[i].writes, profiles);
        for (size_t j = 0; !rule && j < i; j++)
            if (uses[i].writes || uses[j].writes) rule = against_pair(memory, memories[j]);
        if (rule) return broken(rule, CL_INVALID_OPERATION);
    }
    for (size_t i = 0; i < count; i++) {
        if (!commit(memories[i]->root)) return CL_MEM_OBJECT_ALLOCATION_FAILURE;
        memories[i]->root->used = true;
        memories[i]->root->written |= uses[i].writes;
    }
    return CL_SUCCESS;
}

cl_int check_uses(cl_command_queue queue, Command command, const Use *uses, size_t count) {
    cl_command_queue_properties properties = 0;
    driver->clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    lock();
    cl_int status = check_locked(command, uses, count, properties & CL_QUEUE_PROFILING_ENABLE);
    unlock();
    return status;
}
