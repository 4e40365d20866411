/* The layer's entry points, its settings and counters, and what all its parts share. */
#include "standin.h"

#include <pthread.h>
#include <search.h>
#include <stdio.h>

struct Values values;
const cl_icd_dispatch *driver;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }

EXPORTED atomic_long *standin_value(const char *wanted) {
#define RETURN_IF_WANTED(name)                                                                     \
    if (!strcmp(wanted, #name)) return &values.name;
    VALUES(RETURN_IF_WANTED)
    fprintf(stderr, "the stand-in driver has no value named %s\n", wanted);
    abort();
}

/* $STANDIN is a list such as "arm_host=1 capacity=4096". */
static void read_environment(void) {
    const char *rest = getenv("STANDIN");
    char name[32];
    long value;
    for (int used; rest && sscanf(rest, " %31[^=]=%ld%n", name, &value, &used) == 2; rest += used)
        *standin_value(name) = value;
}

cl_int broken(const char *rule, cl_int status) {
    const char *path = getenv("STANDIN_LOG");
    FILE *log = fopen(path ? path : "/dev/stderr", "ae");
    if (!log) abort();
    fprintf(log, "%s\n", rule);
    fclose(log);
    return status;
}

bool must_fail(void) {
    values.calls++;
    long index = values.fallible_calls++;
    return values.fail_from <= index && index < values.fail_to;
}

bool must_fail_first(void) { return must_fail() && values.fallible_calls == values.fail_from + 1; }

void *refuse(cl_int status, cl_int *status_ret) {
    if (status_ret) *status_ret = status;
    return NULL;
}

cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *size_ret) {
    if (out && room < size) return CL_INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (size_ret) *size_ret = size;
    return CL_SUCCESS;
}

static int by_handle(const void *first, const void *second) {
    return memcmp(first, second, sizeof(void *));
}

void *find_record(void *const *table, const void *handle) {
    void **node = tfind(&handle, table, by_handle);
    return node ? *node : NULL;
}

void *add_record(void **table, void *handle, size_t size) {
    void **record = calloc(1, size);
    *record = handle;
    tsearch(record, table, by_handle);
    return record;
}

void unlist_record(void **table, void *record) { tdelete(record, table, by_handle); }

EXPORTED cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *out, size_t *size_ret) {
    cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    if (name != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
    return answer(&version, sizeof version, room, out, size_ret);
}

EXPORTED cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch *target, cl_uint *entries_ret,
                            const cl_icd_dispatch **layer_ret) {
    static cl_icd_dispatch layer; /* the loader passes its empty entries on */
    if (entries < sizeof layer / sizeof(void *)) return CL_INVALID_VALUE;
    driver = target;
    read_environment();
    pthread_atfork(lock, unlock, unlock);
    install_device(&layer);
    install_memory(&layer);
    install_sharing(&layer);
    install_imports(&layer);
    install_queues(&layer);
    install_commands(&layer);
    install_kernels(&layer);
    *entries_ret = sizeof layer / sizeof(void *);
    *layer_ret = &layer;
    return CL_SUCCESS;
}

/* Newer loaders silently skip a layer that lacks this. */
EXPORTED cl_int clInitLayerWithProperties(cl_uint entries, const cl_icd_dispatch *target,
                                          cl_uint *entries_ret, const cl_icd_dispatch **layer_ret,
                                          const cl_ulong *properties) {
    return clInitLayer(entries, target, entries_ret, layer_ret);
}
