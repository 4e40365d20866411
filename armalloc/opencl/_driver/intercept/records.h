/* What this folder's files share. One mutex guards all records. The driver is never called under
 * it, and Python never at all. */
#include <stdlib.h>
#include <string.h>

#include "dispatch_table.h"
#include "intercept.h"

#pragma GCC visibility push(hidden)

typedef uint32_t Slots; /* a set of a region's queues, one bit for each */

typedef struct Node {
    const void *handle;
    struct Node *next;
} Node;

typedef struct {
    Node **buckets;
    size_t capacity, count;
} Table;

struct Queue {
    Node node;
    long references; /* to this record */
    void *context, *device;
    unsigned failures; /* of user events, as of the last time that it was empty */
    bool is_in_order, is_ignored, is_draining;
};

typedef struct {
    int quirks;
    long trackers; /* queues are recorded, and retained, only while there is one */
    Queue *queues[MAX_QUEUES], *home;
    int count;
    Slots outside_blocks; /* they used it by a handle that is no block's, so any block may be hit */
    Slots backlog;        /* the queue that may have work on blocks that were reused at once */
    Slots caught_up;      /* those that are ordered after that work */
    Slots lone_user;      /* `backlog`, while more of its blocks may be reused with no lock */
    uint64_t reuses;      /* counts the blocks that were reused at once */
    uint64_t cooldown;    /* frees to go before that is done again */
    unsigned waits;       /* counts the queues that had to catch up */
    unsigned failures;    /* of user events, as of the last time that all its queues were empty */
    int calls, creators;  /* threads that are enqueueing on it, and making a sub-buffer of it */
    bool is_blocked;      /* the last of those gave up waiting for its commands */
    Queue *caller;        /* where queues race, that of the latest call, while any is under way */
    bool is_pooled;
} Region;

struct Buffer {
    Node node;
    long references; /* to this record: the cl_mem's until it is destroyed, and each child's */
    long holders;
    Buffer *parent;
    Region *region; /* owned by the record that has no parent */
    size_t offset, size; /* of a sub-buffer; an image has no size */
    Slots users;
    bool is_block;
};

typedef struct {
    Node node;
    long holders; /* at least the program's, so the record never goes before the kernel */
    size_t count;
    cl_mem *arguments; /* NULL where an argument is no tracked buffer */
} Kernel;

/* What waits for a command's enqueue: a queue that must then be ordered after it, or else the new
 * sub-buffers of a buffer's region. */
typedef struct Waiter {
    Queue *queue;
    int quirks;
    Buffer *buffer;
    uint64_t turn; /* not 0 if the call's turn ends with this one */
    struct Waiter *next;
} Waiter;

#define FIELD(index, since, result, name, parameters, ...) result(*name) parameters;
typedef struct {
    void **table;
    bool keeps_migration_lists;
    INTERCEPTED(FIELD)
    ONLY_CALLED(FIELD)
} Driver;

/* records.c */
extern Table buffers, queues, kernels;
void lock(void);
void unlock(void);
cl_mem inherit(cl_mem mem, cl_mem parent, size_t offset, size_t size, cl_int *status_ret);
/* Call these five with the lock. */
void *find(const Table *table, const void *handle);
void *insert(Table *table, const void *handle, size_t size);
void unlink_node(Table *table, Node *node);
void drop_buffer(Buffer *buffer);
void forget_handle(cl_mem mem);

/* ordering.c. Every command is between one of the first two and `after`. */
cl_int before(cl_command_queue queue, const cl_mem *mems, size_t count, Waiter **waiters);
cl_int before_launch(cl_command_queue queue, cl_kernel kernel, Waiter **waiters);
cl_int after(cl_command_queue queue, Waiter *waiters, cl_int status);

#define ENQUEUE(admission, call) \
    Waiter *waiters = NULL; \
    cl_int status = admission; \
    return after(queue, waiters, status ? status : call)

/* sub_buffers.c. Call all but the last with the lock, which they may let go of meanwhile. */
bool is_in_call(const Region *region, const Waiter *waiters);
uint64_t await_turn(void);
void end_turn(uint64_t turn);
cl_int begin_call(Buffer *buffer, Waiter **waiters);
void end_call(const Waiter *waiter);

/* allocations.c. The second returns `mem`, which may be NULL. */
void expect_image(size_t width, size_t height, size_t depth);
cl_mem announce(cl_mem mem);

/* calls.c. The driver's own functions, for any of its handles. */
const Driver *real(const void *handle);

#define ASK(queue, name, value) \
    real(queue)->clGetCommandQueueInfo(queue, name, sizeof(value), &(value), NULL)

/* What stands in the table for each. */
#define DECLARE(index, since, result, name, parameters, ...) result on_##name parameters;
INTERCEPTED(DECLARE)

#pragma GCC visibility pop
