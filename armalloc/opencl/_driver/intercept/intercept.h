/* Sees which queues use armalloc's buffers, by standing in the driver's dispatch table.
 *
 * A region is a buffer that is no sub-buffer. Commands on it, on its sub-buffers and on images over
 * them are recorded and, where memory is reused, ordered. All others are passed on untouched.
 *
 * This is the interface, for tracking.pyx. A function that returns an int gives an OpenCL status,
 * unless it says otherwise. */
#include <stdbool.h>

typedef struct Buffer Buffer; /* the record of a tracked cl_mem */
typedef struct Queue Queue;   /* the record of a queue, which retains it */

/* The queues that one region records. Any further one is serialized with the first. */
enum { MAX_QUEUES = 16 };

enum Quirk {
    COPIES_BY_PARENT = 1, /* rectangular and image copies mishandle sub-buffers */
    FORGETS_FLUSHED = 2,  /* clFinish waits only if something was enqueued since the last flush */
    RUNS_AT_ONCE = 4,     /* a command has ended when its enqueue returns */
    IMAGES_BY_ADDRESS = 8, /* it makes no image over a sub-buffer, but has the host's addresses */
    MISREADS_IMAGES = 16,  /* an image over a sub-buffer shows the wrong bytes */
    RACES_WITH_CREATION = 32, /* making a sub-buffer may crash a command on its region */
    RACES_ACROSS_QUEUES = 64, /* two queues at work on parts of one region corrupt them */
};

/* Replace entries in the table of the driver that made `handle`, once. `version` is 12 for
 * OpenCL 1.2, and so on. Only a probe can tell whether the program's calls then come this way. */
bool intercept_driver(void *handle, int version, bool keeps_migration_lists);

/* Track a buffer, and all that is made from it from now on, until the driver destroys it. */
int mark_buffer(void *mem, int quirks);
/* The same, and record its queues until `stop_tracking`. NULL if there was no memory for it. */
Buffer *start_tracking(void *mem, int quirks);
void stop_tracking(Buffer *buffer);

int add_queue(Buffer *buffer, void *queue);
/* From now on, commands on the region from any other queue are serialized with this one.
 * Unless `may_replace`, a region that has a home queue keeps it. */
int set_home_queue(Buffer *buffer, void *queue, bool may_replace);

/* These fill `found`, which has room for MAX_QUEUES + 1, and return the count. Drop each. */
int region_queues(Buffer *buffer, Queue **found);
/* Those that the host must wait for before it uses the buffer, since the last call. */
int take_recent_queues(void *mem, Queue **found);
/* Those on which a fence must pass before a freed block is used again; -1 if it is still held. */
int end_use(Buffer *block, long holders_at_rest, bool may_reuse_at_once, Queue **found);

void *queue_handle(Queue *queue);
void drop_queue(Queue *queue);
/* Commands on this queue are neither recorded nor ordered, until the result is dropped. */
Queue *ignore_queue(void *queue);

/* Make a sub-buffer a pool's block. The result is valid for as long as the sub-buffer. */
Buffer *as_block(void *mem);
/* The program's handles to it, and the images over it. Commands do not count. */
long count_holders(void *mem);

/* Until the next call, this thread's commands on tracked buffers are serialized with `queue`,
 * which may be NULL. Returns the queue of the call before. */
void *exchange_run_queue(void *queue);

/* They are called before and after a buffer or image is made with memory of its own, in the thread
 * that makes it. An image's size is a guess. */
void set_allocation_callbacks(void (*before)(size_t size), void (*after)(void *mem));

extern unsigned user_event_failures;
/* After a user event has failed, wait for the region's queues. */
int recover(Buffer *buffer);
