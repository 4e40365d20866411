/* Stands in a driver's dispatch table, and passes each command on. */
#include "records.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_DRIVERS = 32 };

static Driver drivers[MAX_DRIVERS]; /* only added to, so it is read without the lock */
static int driver_count;

/* A handle's first word is its driver's table. Under ICD 2, the loader's copy follows it. */
static void **table_of(const void *handle) {
    void **const *words = handle;
    bool is_icd2 = (uint64_t)(uintptr_t)words[0][0] == 0x4F50454E434C3331 && words[1];
    return words[is_icd2];
}

const Driver *real(const void *handle) {
    int index = __atomic_load_n(&driver_count, __ATOMIC_ACQUIRE) - 1;
    while (index > 0 && drivers[index].table != table_of(handle)) index--;
    return &drivers[index];
}

static bool make_writable(void **entry) {
    uintptr_t page = sysconf(_SC_PAGESIZE);
    return !mprotect((void *)((uintptr_t)entry & -page), page, PROT_READ | PROT_WRITE);
}

static bool patch(void **table, int version, bool keeps_migration_lists) {
    for (int index = 0; index < driver_count; index++)
        if (drivers[index].table == table) return true;
    if (driver_count == MAX_DRIVERS || version < 12) return false;
    Driver *driver = &drivers[driver_count];
    *driver = (Driver){table, keeps_migration_lists};
#define SAVE(index, since, result, name, ...) if (version >= since) driver->name = table[index];
#define REQUIRE(index, since, result, name, ...) if (!(driver->name = table[index])) return false;
    INTERCEPTED(SAVE)
    ONLY_CALLED(REQUIRE)
#define OPEN(index, since, result, name, ...) \
    if (driver->name && !make_writable(&table[index])) return false;
    INTERCEPTED(OPEN)
    __atomic_store_n(&driver_count, driver_count + 1, __ATOMIC_RELEASE);
#define REPLACE(index, since, result, name, ...) \
    if (driver->name) __atomic_store_n(&table[index], (void *)on_##name, __ATOMIC_RELEASE);
    INTERCEPTED(REPLACE)
    return true;
}

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(lock, unlock, unlock);
}

bool intercept_driver(void *handle, int version, bool keeps_migration_lists) {
    lock();
    bool is_patched = patch(table_of(handle), version, keeps_migration_lists);
    unlock();
    return is_patched;
}

#define PLAIN(index, since, result, name, parameters, arguments, mems, count) \
    result on_##name parameters { \
        ENQUEUE(before(queue, mems, count, &waiters), real(queue)->name arguments); \
    }
PLAIN_COMMANDS(PLAIN)

cl_int on_clEnqueueNDRangeKernel(QUEUE, cl_kernel kernel, cl_uint rank, const size_t *offset,
                                 const size_t *global, const size_t *local, EVENTS) {
    ENQUEUE(before_launch(queue, kernel, &waiters),
            real(queue)->clEnqueueNDRangeKernel(queue, kernel, rank, offset, global, local,
                                                PASS_EVENTS));
}

cl_int on_clEnqueueTask(QUEUE, cl_kernel kernel, EVENTS) {
    ENQUEUE(before_launch(queue, kernel, &waiters),
            real(queue)->clEnqueueTask(queue, kernel, PASS_EVENTS));
}

/* A list of one handle that is never freed. Any later object at that address shares it. */
static const cl_mem *lasting_list(cl_mem mem) {
    static Table lists;
    lock();
    Node *node = find(&lists, mem);
    if (!node) node = insert(&lists, mem, sizeof *node);
    unlock();
    return node ? (const cl_mem *)&node->handle : NULL;
}

/* On a busy queue, NVIDIA's driver reads the list after this call has returned, and again after the
 * command's callback. So no copy may ever be freed. Buffers go one at a time, each after the one
 * before, so that lists can be shared and do not pile up. */
static cl_int migrate(QUEUE, cl_uint count, const cl_mem *mems, cl_ulong flags, EVENTS) {
    const Driver *driver = real(queue);
    if (!driver->keeps_migration_lists || !count || !mems)
        return driver->clEnqueueMigrateMemObjects(queue, count, mems, flags, PASS_EVENTS);
    cl_int status = 0;
    cl_event earlier = NULL, latest = NULL;
    for (cl_uint index = 0; index < count && !status; index++) {
        const cl_mem *list = lasting_list(mems[index]);
        cl_event *done = index + 1 < count ? &latest : event;
        status = OUT_OF_HOST_MEMORY;
        if (list)
            status = driver->clEnqueueMigrateMemObjects(queue, 1, list, flags, wait_count,
                                                        wait_list, done);
        if (earlier) driver->clReleaseEvent(earlier);
        earlier = latest, wait_count = 1, wait_list = &earlier;
    }
    return status;
}

cl_int on_clEnqueueMigrateMemObjects(QUEUE, cl_uint count, const cl_mem *mems, cl_ulong flags,
                                     EVENTS) {
    ENQUEUE(before(queue, mems, count, &waiters), migrate(queue, count, mems, flags, PASS_EVENTS));
}

#define MAP(call) \
    Waiter *waiters = NULL; \
    cl_int status = before(queue, &mem, 1, &waiters); \
    void *host = status ? NULL : call; \
    if (status_ret) *status_ret = status; \
    after(queue, waiters, status); \
    return host

void *on_clEnqueueMapBuffer(QUEUE, cl_mem mem, cl_uint blocking, cl_ulong flags,
                            size_t offset, size_t size, EVENTS, cl_int *status_ret) {
    MAP(real(queue)->clEnqueueMapBuffer(queue, mem, blocking, flags, offset, size, PASS_EVENTS,
                                        &status));
}

void *on_clEnqueueMapImage(QUEUE, cl_mem mem, cl_uint blocking, cl_ulong flags, BOX,
                           size_t *row, size_t *slice, EVENTS, cl_int *status_ret) {
    MAP(real(queue)->clEnqueueMapImage(queue, mem, blocking, flags, origin, extent, row, slice,
                                       PASS_EVENTS, &status));
}
