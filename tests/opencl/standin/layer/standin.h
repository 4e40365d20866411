/* A stand-in driver: an OpenCL loader layer that offers, on top of PoCL, the extensions and the
 * strictness of drivers that the tests cannot have. A memfd stands for a dma-buf. */
#pragma once

#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define EXPORTED __attribute__((visibility("default")))

/* control.c */

/* Settings, then counters. Tests reach them by name, through standin_value or $STANDIN. */
#define VALUES(X)                                                                                 \
    X(arm_host) X(arm_dma_buf) X(arm_protected)                                                   \
    X(arm_minor_version)    /* 0 is 1.0.0, and 1 is 1.1.0 */                                      \
    X(khr_dma_buf) X(nv_create_buffer)                                                            \
    X(copies_host_pointers) /* USE_HOST_PTR works on a copy, which only maps synchronise */       \
    X(discrete)             /* no unified memory, and sub-buffers at multiples of 512 bytes */    \
    X(gpu)                  /* the device's type */                                               \
    X(largest_buffer)       /* 0 leaves the driver's own */                                       \
    X(capacity)             /* device bytes, taken at a buffer's first use; 0 is no limit */      \
    X(fail_from) X(fail_to) /* calls fail while `fallible_calls` is in this half-open range */    \
    X(calls) X(fallible_calls) X(bytes_moved) X(bytes_committed) X(imports) X(live_buffers)       \
    X(live_events) X(live_queues)

#define AS_FIELD(name) atomic_long name;
extern struct Values { VALUES(AS_FIELD) } values;

extern const cl_icd_dispatch *driver;

/* One lock guards all records. It is never held across a call into the driver. */
void lock(void);
void unlock(void);

/* Append the rule's name to $STANDIN_LOG, and return `status`. */
cl_int broken(const char *rule, cl_int status);
/* Count a call that may run out of resources, and tell whether this one must. */
bool must_fail(void);
/* For a call that gives resources back. It fails only as the first, or nothing could be freed. */
bool must_fail_first(void);
/* Store `status` where the caller asked for it, and return NULL. */
void *refuse(cl_int status, cl_int *status_ret);
cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *size_ret);

/* Every record begins with its handle. A table is a tsearch tree. Hold the lock. */
void *find_record(void *const *table, const void *handle);
void *add_record(void **table, void *handle, size_t size);
void unlist_record(void **table, void *record);

/* device.c */

void install_device(cl_icd_dispatch *layer);
size_t sub_buffer_alignment(void);

/* memory.c */

typedef enum {
    PLAIN,
    HOST_POINTER,
    COPIED_HOST_POINTER, /* from here on, the layer pretends */
    HOST_LOCATED,
    ARM_HOST, /* from here on, imports */
    ARM_DMA_BUF,
    KHR_DMA_BUF,
} Kind;

typedef struct Mapping {
    struct Mapping *next;
    struct Memory *memory;
    char *pointer;
    size_t start, size; /* within the root */
    bool writes;
} Mapping;

typedef struct Memory {
    cl_mem handle;
    long references; /* the application's */
    long serial;
    struct Memory *root; /* itself, unless it is a sub-buffer */
    size_t origin, size;
    struct Destructor *destructors;
    /* The rest is set in roots only. */
    Kind kind;
    cl_mem_flags flags;
    char *host;
    Mapping *mappings;
    bool committed, is_protected, consistent_with_host, acquired, written;
    bool used; /* by any command. Until then, its last release is as good as its destruction */
    int fd;
    ino_t inode;
    char *snapshot; /* a KHR dma-buf's bytes when it was acquired */
    struct Memory *next_pinned;
} Memory;

void install_memory(cl_icd_dispatch *layer);
Memory *find_memory(cl_mem handle);
cl_int check_new_buffer(size_t size);
/* Make a buffer with the driver's `flags` and `host`, and a record like `model`. */
cl_mem create_root(cl_context, cl_mem_flags flags, void *host, Memory model, cl_int *status_ret);

/* imports.c */

void install_imports(cl_icd_dispatch *layer);
/* Let go of the pages and the descriptor behind a destroyed root. Hold the lock. */
void end_import(Memory *root);

/* rules.c */

typedef enum { KERNEL, DEVICE_TRANSFER, HOST_TRANSFER, MAP, MIGRATION } Command;
typedef struct {
    cl_mem handle;
    bool writes;
} Use;

cl_int check_uses(cl_command_queue, Command, const Use *uses, size_t count);
bool overlap(size_t start, size_t size, size_t other_start, size_t other_size);

/* queues.c */

/* The last three parameters of every enqueue. */
#define WAITS cl_uint wait_count, const cl_event *wait_list, cl_event *event
#define PASS_WAITS wait_count, wait_list, event

void install_queues(cl_icd_dispatch *layer);
cl_int check_waits(cl_command_queue, cl_uint wait_count, const cl_event *wait_list);
/* The same, and perhaps an injected failure. */
cl_int before_enqueue(cl_command_queue, cl_uint wait_count, const cl_event *wait_list);
cl_int after_enqueue(cl_int status, cl_command_queue, bool blocking, const cl_event *event);

/* commands.c, kernels.c */

void install_commands(cl_icd_dispatch *layer);
void install_kernels(cl_icd_dispatch *layer);
