/* Records the queues that use a region, and orders them where its memory is reused.
 *
 * - A drop-in pool reuses a block at once if only one in-order queue has used it. That queue may
 *   still have work on the block, so any other first waits for it.
 * - A planned pool reuses memory in the order of its home queue, and a network's run has a queue
 *   too. A command on any other is serialized: it waits for that queue, which then waits for it. */
#include "records.h"

#include <pthread.h>
#include <unistd.h>

enum {
    /* When a second queue uses a region, so many of its frees are fenced before one queue's blocks
     * are reused at once again. It doubles each time, so queues that share it soon stop waiting. */
    FIRST_COOLDOWN = 16,
    /* clFinish never returns while the queue waits for a user event that this thread is to set. */
    RECOVERY_MILLISECONDS = 10000,
    /* Time for idle queues to be found idle, before the program can give them work that blocks. */
    HEAD_START_MILLISECONDS = 100,
};

static _Thread_local cl_command_queue run_queue;
unsigned user_event_failures;

/* Queues. Call these without the lock. */

void *queue_handle(Queue *queue) { return (void *)queue->node.handle; }

/* A known queue is not retained again, since each release flushes it. With a flush after each
 * command, Zink gives wrong results now and then. */
static Queue *hold_queue(cl_command_queue handle) {
    lock();
    Queue *known = find(&queues, handle);
    if (known) known->references++;
    unlock();
    if (known) return known;
    cl_ulong properties;
    void *context, *device;
    if (ASK(handle, QUEUE_PROPERTIES, properties) || ASK(handle, QUEUE_CONTEXT, context) ||
        ASK(handle, QUEUE_DEVICE, device) || real(handle)->clRetainCommandQueue(handle))
        return NULL;
    lock();
    Queue *queue = find(&queues, handle);
    bool is_new = !queue && (queue = insert(&queues, handle, sizeof *queue));
    if (is_new) {
        queue->context = context, queue->device = device;
        queue->is_in_order = !(properties & OUT_OF_ORDER);
        queue->failures = user_event_failures;
    }
    if (queue) queue->references++;
    unlock();
    if (!is_new) real(handle)->clReleaseCommandQueue(handle);
    return queue;
}

void drop_queue(Queue *queue) {
    if (!queue) return;
    lock();
    bool is_last = !--queue->references;
    if (is_last) unlink_node(&queues, &queue->node);
    unlock();
    if (!is_last) return;
    real(queue_handle(queue))->clReleaseCommandQueue(queue_handle(queue));
    free(queue);
}

Queue *ignore_queue(void *handle) {
    Queue *queue = hold_queue(handle);
    lock();
    if (queue) queue->is_ignored = true;
    unlock();
    return queue;
}

/* Hold later work on `waiting` back until the work now on `earlier` is done. */
static cl_int order(cl_command_queue earlier, cl_command_queue waiting, int quirks) {
    if (quirks & RUNS_AT_ONCE) return 0;
    const Driver *driver = real(earlier);
    cl_event marker;
    cl_int status = driver->clEnqueueMarkerWithWaitList(earlier, 0, NULL, &marker);
    if (status) return status;
    status = driver->clFlush(earlier);
    if (!status && quirks & FORGETS_FLUSHED)
        status = driver->clEnqueueMarkerWithWaitList(earlier, 0, NULL, NULL);
    if (!status) status = driver->clEnqueueBarrierWithWaitList(waiting, 1, &marker, NULL);
    driver->clReleaseEvent(marker);
    return status;
}

/* Regions. Call these with the lock. Those that return a status may let go of it meanwhile. */

static Queue *share(Queue *queue) {
    queue->references++;
    return queue;
}

static int list_queues(const Region *region, Slots slots, Queue **found) {
    int count = 0;
    for (int slot = 0; slot < region->count; slot++)
        if (slots >> slot & 1) found[count++] = share(region->queues[slot]);
    return count;
}

static int list_all_queues(const Region *region, Queue **found) {
    int count = list_queues(region, ~(Slots)0, found);
    if (region->home) found[count++] = share(region->home);
    return count;
}

static int slot_of(const Region *region, cl_command_queue handle) {
    int slot = region->count - 1;
    while (slot >= 0 && region->queues[slot]->node.handle != handle) slot--;
    return slot;
}

static void cool_down(Region *region) {
    __atomic_store_n(&region->lone_user, 0, __ATOMIC_SEQ_CST);
    region->cooldown = (uint64_t)FIRST_COOLDOWN << region->waits;
    region->waits += region->waits < 32;
}

/* Give `queue` the slot of one that the program has released. It waits for that one, so whatever
 * is recorded of the slot stays true. */
static cl_int inherit_slot(Region *region, Queue *queue) {
    cl_int status = 0;
    for (int slot = 1; slot < region->count && slot_of(region, queue_handle(queue)) < 0; slot++) {
        Queue *old = share(region->queues[slot]);
        unlock();
        cl_uint references = 0;
        ASK(queue_handle(old), QUEUE_REFERENCE_COUNT, references);
        if (references == 1) status = order(queue_handle(old), queue_handle(queue), region->quirks);
        lock();
        if (references == 1 && !status && region->queues[slot] == old &&
            slot_of(region, queue_handle(queue)) < 0) {
            region->queues[slot] = share(queue);
            cool_down(region);
            old->references--;
        }
        unlock();
        drop_queue(old);
        lock();
        if (status) break;
    }
    return status;
}

/* Give a queue a slot, if there is one. */
static cl_int learn(Region *region, cl_command_queue handle) {
    unlock();
    Queue *queue = hold_queue(handle);
    lock();
    if (!queue) return OUT_OF_HOST_MEMORY;
    cl_int status = 0;
    bool is_invalid = region->count && queue->context != region->queues[0]->context;
    if (region->trackers && !is_invalid && slot_of(region, handle) < 0) {
        if (region->count && !region->cooldown) region->cooldown = FIRST_COOLDOWN;
        /* A driver moves whole regions between devices, so those must never work at once. On some
         * drivers no two queues may. */
        if (region->count && !region->home &&
            (queue->device != region->queues[0]->device || region->quirks & RACES_ACROSS_QUEUES))
            region->home = share(region->queues[0]);
        if (region->count < MAX_QUEUES) region->queues[region->count++] = share(queue);
        else status = inherit_slot(region, queue);
    }
    unlock();
    drop_queue(queue);
    lock();
    return status;
}

/* Make `queue` wait for `home` now, and `home` wait for it after the command. */
static cl_int serialize(const Region *region, cl_command_queue queue, cl_command_queue home,
                        Waiter **waiters) {
    for (Waiter *waiter = *waiters; waiter; waiter = waiter->next)
        if (waiter->queue && waiter->queue->node.handle == home) return 0;
    Queue *known = find(&queues, home); /* or else it is the run's, which its caller keeps */
    if (known) share(known);
    unlock();
    Queue *held = known ? known : hold_queue(home);
    Waiter *waiter = held ? malloc(sizeof *waiter) : NULL;
    void *context = NULL;
    cl_int status = waiter ? ASK(queue, QUEUE_CONTEXT, context) : OUT_OF_HOST_MEMORY;
    if (!status && context == held->context && !(status = order(home, queue, region->quirks))) {
        *waiter = (Waiter){held, region->quirks, .next = *waiters};
        *waiters = waiter;
    } else {
        free(waiter);
        drop_queue(held);
    }
    lock();
    return status;
}

/* Make a queue wait for work on blocks that were reused at once. `bit` is 0 if it has no slot. */
static cl_int catch_up(Region *region, Queue *waiting, Slots bit) {
    Queue *earlier = share(region->queues[__builtin_ctz(region->backlog)]);
    uint64_t reuses = region->reuses;
    share(waiting);
    cool_down(region);
    unlock();
    cl_int status = order(queue_handle(earlier), queue_handle(waiting), region->quirks);
    drop_queue(earlier);
    drop_queue(waiting);
    lock();
    if (!status && reuses == region->reuses) region->caught_up |= bit;
    return status;
}

/* A command that fails lets later ones on its queue overtake earlier ones, markers included.
 * Only clFinish waits for those, so it runs on a thread for which others can stop waiting. */
static void *drain(void *record) {
    Queue *queue = record;
    lock();
    unsigned failures = user_event_failures;
    unlock();
    real(queue_handle(queue))->clFinish(queue_handle(queue));
    lock();
    queue->failures = failures, queue->is_draining = false;
    unlock();
    drop_queue(queue);
    return NULL;
}

/* Whether it has been empty since the last failure. If not, this sets about finding it so. */
static bool is_drained(Queue *queue) {
    if (!queue || queue->is_ignored || queue->failures == user_event_failures) return true;
    pthread_t thread;
    if (!queue->is_draining && !pthread_create(&thread, NULL, drain, queue)) {
        pthread_detach(thread);
        share(queue)->is_draining = true;
    }
    return false;
}

static bool are_all_drained(void) {
    bool all = true;
    for (size_t index = 0; index < queues.capacity; index++)
        for (Node *node = queues.buckets[index]; node; node = node->next)
            all &= is_drained((Queue *)node);
    return all;
}

static void sleep_a_millisecond(void) {
    unlock();
    usleep(1000);
    lock();
}

static cl_int await_drain(Region *region) {
    for (int waited = 0; waited < RECOVERY_MILLISECONDS; waited++) {
        bool all = is_drained(region->home);
        for (int slot = 0; slot < region->count; slot++) all &= is_drained(region->queues[slot]);
        if (all) return region->failures = user_event_failures, 0;
        sleep_a_millisecond();
    }
    return EXEC_STATUS_ERROR;
}

/* Record that `queue` is about to use a buffer, and order it as the buffer's region needs. */
static cl_int admit(Buffer *buffer, cl_command_queue queue, Waiter **waiters) {
    Region *region = buffer->region;
    bool is_home = region->home && region->home->node.handle == queue;
    int slot = slot_of(region, queue);
    Queue *known = is_home ? region->home : slot < 0 ? find(&queues, queue) : region->queues[slot];
    if (known && known->is_ignored) return 0;

    cl_int status = 0;
    if (region->failures != user_event_failures && (region->home || region->is_pooled))
        status = await_drain(region);
    if (!status && run_queue && run_queue != queue)
        status = serialize(region, queue, run_queue, waiters);
    if (!status && slot < 0 && region->trackers && !region->home) status = learn(region, queue);
    if (status || !(region->count || region->home)) return status;

    /* A command that is serialized with another queue is recorded as that queue's. */
    cl_command_queue counted = region->home ? queue_handle(region->home) : queue;
    slot = slot_of(region, counted);
    if (slot < 0 && !region->home) counted = queue_handle(region->queues[slot = 0]);
    Slots bit = slot < 0 ? 0 : (Slots)1 << slot;
    if (region->backlog && !(bit & region->caught_up))
        status = catch_up(region, slot < 0 ? region->home : region->queues[slot], bit);
    if (!status && counted != queue && find(&queues, counted))
        status = serialize(region, queue, counted, waiters);
    bool is_in_block = false;
    for (; buffer; buffer = buffer->parent) buffer->users |= bit, is_in_block |= buffer->is_block;
    if (!is_in_block) region->outside_blocks |= bit;
    return status;
}

/* Where queues race, calls take turns, since a command is ordered only as its call returns. One
 * that outlasts the wait is blocking. Its command is on its queue by then, so this one follows. */
static cl_int take_turn(Buffer *buffer, cl_command_queue handle, Waiter **waiters) {
    Region *region = buffer->region;
    if (is_in_call(region, *waiters)) return 0;
    unlock();
    Queue *queue = hold_queue(handle), *earlier = NULL;
    lock();
    if (!queue) return OUT_OF_HOST_MEMORY;
    const Waiter *holder = *waiters;
    while (holder && !holder->turn) holder = holder->next;
    uint64_t turn = holder ? 0 : await_turn();
    int quirks = region->quirks;
    cl_int status = begin_call(buffer, waiters);
    if (status) end_turn(turn);
    else (*waiters)->turn = turn; /* later waiters end before it, so the turn covers them all */
    if (!status && !queue->is_ignored) earlier = region->caller, region->caller = share(queue);
    unlock();
    if (earlier && earlier != queue) status = order(queue_handle(earlier), handle, quirks);
    drop_queue(earlier);
    drop_queue(queue);
    lock();
    return status;
}

static cl_int admit_handle(cl_mem mem, cl_command_queue queue, Waiter **waiters) {
    Buffer *buffer = mem ? find(&buffers, mem) : NULL;
    if (!buffer) return 0;
    buffer->references++;
    /* First, so that the call includes its ordering, and no other thread's comes in between. */
    int quirks = buffer->region->quirks;
    cl_int status = quirks & RACES_ACROSS_QUEUES ? take_turn(buffer, queue, waiters) : 0;
    if (!status) status = admit(buffer, queue, waiters);
    if (!status && quirks & RACES_WITH_CREATION) status = begin_call(buffer, waiters);
    drop_buffer(buffer);
    return status;
}

/* Commands. Call these, and the rest, without the lock. */

cl_int before(cl_command_queue queue, const cl_mem *mems, size_t count, Waiter **waiters) {
    cl_int status = 0;
    lock();
    for (size_t index = 0; mems && index < count && !status; index++)
        status = admit_handle(mems[index], queue, waiters);
    unlock();
    return status;
}

cl_int before_launch(cl_command_queue queue, cl_kernel handle, Waiter **waiters) {
    cl_int status = 0;
    lock();
    const Kernel *kernel = find(&kernels, handle);
    for (size_t index = 0; kernel && index < kernel->count && !status; index++)
        status = admit_handle(kernel->arguments[index], queue, waiters);
    unlock();
    return status;
}

cl_int after(cl_command_queue queue, Waiter *waiter, cl_int status) {
    for (Waiter *next; waiter; waiter = next) {
        if (waiter->buffer) end_call(waiter);
        /* The command cannot be taken back, so if it cannot be ordered, it must end first. */
        else if (!status && order(queue, queue_handle(waiter->queue), waiter->quirks))
            real(queue)->clFinish(queue);
        drop_queue(waiter->queue);
        next = waiter->next;
        free(waiter);
    }
    return status;
}

/* It counts on both sides, since a region may be drained just before the failure takes effect. */
cl_int on_clSetUserEventStatus(cl_event event, cl_int state) {
    if (state >= 0) return real(event)->clSetUserEventStatus(event, state);
    lock(), user_event_failures++, unlock();
    cl_int status = real(event)->clSetUserEventStatus(event, state);
    lock();
    user_event_failures++;
    for (int waited = 0; waited < HEAD_START_MILLISECONDS && !are_all_drained(); waited++)
        sleep_a_millisecond();
    unlock();
    return status;
}

Buffer *start_tracking(void *mem, int quirks) {
    if (mark_buffer(mem, quirks)) return NULL;
    lock();
    Buffer *buffer = find(&buffers, mem);
    if (buffer) buffer->references++, buffer->region->trackers++;
    unlock();
    return buffer;
}

void stop_tracking(Buffer *buffer) {
    Queue *known[MAX_QUEUES + 1];
    int count = 0;
    lock();
    Region *region = buffer->region;
    if (!--region->trackers) {
        memcpy(known, region->queues, sizeof region->queues);
        count = region->count;
        known[count++] = region->home;
        *region = (Region){region->quirks, .calls = region->calls, .creators = region->creators,
                           .caller = region->caller};
    }
    drop_buffer(buffer);
    unlock();
    while (count--) drop_queue(known[count]);
}

int add_queue(Buffer *buffer, void *queue) {
    lock();
    cl_int status = slot_of(buffer->region, queue) < 0 ? learn(buffer->region, queue) : 0;
    unlock();
    return status;
}

int set_home_queue(Buffer *buffer, void *handle, bool may_replace) {
    Queue *queue = hold_queue(handle);
    if (!queue) return OUT_OF_HOST_MEMORY;
    lock();
    Queue *unused = buffer->region->home;
    if (may_replace || !unused) buffer->region->home = queue;
    else unused = queue;
    unlock();
    drop_queue(unused);
    return 0;
}

int region_queues(Buffer *buffer, Queue **found) {
    lock();
    int count = list_all_queues(buffer->region, found);
    unlock();
    return count;
}

int take_recent_queues(void *mem, Queue **found) {
    lock();
    Buffer *buffer = find(&buffers, mem);
    int count = 0;
    if (buffer && !buffer->is_block) {
        const Region *region = buffer->region;
        count = list_queues(region, region->backlog | (region->home ? 0 : buffer->users), found);
        if (region->home) found[count++] = share(region->home);
        buffer->users = 0;
    }
    unlock();
    return count;
}

int end_use(Buffer *block, long holders_at_rest, bool may_reuse_at_once, Queue **found) {
    Region *region = block->region;
    /* With no other holder, no command can name the block, so its record is this thread's. */
    if (__atomic_load_n(&block->holders, __ATOMIC_ACQUIRE) != holders_at_rest) return -1;
    Slots users = block->users | __atomic_load_n(&region->outside_blocks, __ATOMIC_RELAXED);
    block->users = 0;
    /* A queue that catches up clears `lone_user` first, so its marker covers this block. */
    if (!users || (may_reuse_at_once &&
                   users == __atomic_load_n(&region->lone_user, __ATOMIC_SEQ_CST)))
        return 0;
    int count = 0;
    lock();
    bool is_one_queue = !(users & (users - 1));
    if (may_reuse_at_once && is_one_queue && !region->cooldown &&
        region->queues[__builtin_ctz(users)]->is_in_order &&
        (!region->backlog || region->caught_up & users)) {
        region->backlog = region->caught_up = users;
        region->reuses++;
        __atomic_store_n(&region->lone_user, users, __ATOMIC_SEQ_CST);
    } else {
        region->cooldown -= region->cooldown > 0;
        count = list_queues(region, users, found);
    }
    unlock();
    return count;
}

void *exchange_run_queue(void *queue) {
    void *outer = run_queue;
    run_queue = queue;
    return outer;
}

int recover(Buffer *buffer) {
    lock();
    cl_int status = await_drain(buffer->region);
    unlock();
    return status;
}
