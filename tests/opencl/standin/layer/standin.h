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
    X(picky_host_pointers)  /* likewise, unless page-aligned and a multiple of 64 bytes long */   \
    X(copies_above)         /* likewise, if it is longer than this; 0 is no limit */              \
    X(intel_force_host)     /* a flag with which USE_HOST_PTR shares all the same */              \
    X(copies_own_memory)    /* ALLOC_HOST_PTR and a buffer over SVM work on a copy too */         \
    X(non_coherent)         /* what shares is behind a cache that only maps keep in step */       \
    X(maps_always_discard)  /* a map for overwriting, too, drops what the host wrote before */    \
    X(mappings_move)        /* ALLOC_HOST_PTR gives another address at every other map */         \
    X(mappings_vanish)      /* its pages cannot be touched while nothing is mapped */             \
    X(no_svm)                                                                                     \
    X(refuses_imports)      /* the status with which host pointers and imports are refused */     \
    X(discrete)             /* no unified memory, and sub-buffers at multiples of 512 bytes */    \
    X(gpu)                  /* the device's type */                                               \
    X(largest_buffer)       /* 0 leaves the driver's own */                                       \
    X(capacity)             /* device bytes, taken at a buffer's first use; 0 is no limit */      \
    X(refuses_event_queries) /* asking an event for its status fails */                           \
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
    COPIED_OWN_MEMORY,
    NON_COHERENT, /* `host` stands for the host's cache, and PoCL's buffer for the memory */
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
    char *pages; /* the layer's own, behind `host`: twice `size`, so that `host` can move */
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

/* sharing.c */

#define FORCE_HOST_MEMORY_INTEL (1 << 20)
enum { CACHE_LINE = 64, HOST_CACHE = 4 << 20 };

void install_sharing(cl_icd_dispatch *layer);
/* Set the kind and host memory of a new buffer's record. Return the flags that PoCL is to get. */
cl_mem_flags decide_sharing(Memory *model, void *host);
void end_sharing(Memory *root); /* Hold the lock. */
/* Whether the host has bytes of its own, which only maps bring in step with the device's. */
bool has_two_copies(const Memory *root);
/* Before the first of a root's mappings, and after the last. */
void show_pages(Memory *root);
void hide_pages(Memory *root);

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
