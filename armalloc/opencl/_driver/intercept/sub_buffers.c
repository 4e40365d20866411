/* Creates sub-buffers, and keeps that apart from the region's commands where a driver needs it.
 *
 * When NVIDIA's driver submits a command, it walks the sub-buffers that overlap one another with no
 * lock, and crashes if another thread adds one meanwhile. It submits within the enqueue call, or
 * later on a thread of its own. So a new sub-buffer waits for both, while new calls wait for it. */
#include "records.h"

#include <unistd.h>

/* A wait ends after about 0.1 s. A command that is that late is blocked, perhaps by a user event
 * that this thread is to set, and the driver is not working on it. */
enum { PAUSE_MICROSECONDS = 50, MOST_PAUSES = 1000, FEW_PAUSES = 20 };

static void pause_without_lock(void) {
    unlock();
    usleep(PAUSE_MICROSECONDS);
    lock();
}

bool is_in_call(const Region *region, const Waiter *waiter) {
    while (waiter && !(waiter->buffer && waiter->buffer->region == region)) waiter = waiter->next;
    return waiter;
}

/* Turns come in order. One line serves all regions, or two calls that each name two regions could
 * wait for each other. A turn that outlasts the wait is ended, and the next gets its own time. */
static uint64_t last_turn, current_turn = 1;

void end_turn(uint64_t turn) { current_turn += current_turn == turn; }

uint64_t await_turn(void) {
    uint64_t mine = ++last_turn;
    for (uint64_t turn; (turn = current_turn) < mine; end_turn(turn))
        for (int pauses = MOST_PAUSES; current_turn == turn && pauses; pauses--)
            pause_without_lock();
    return mine;
}

cl_int begin_call(Buffer *buffer, Waiter **waiters) {
    Region *region = buffer->region;
    if (is_in_call(region, *waiters)) return 0;
    Waiter *waiter = malloc(sizeof *waiter);
    if (!waiter) return OUT_OF_HOST_MEMORY;
    while (region->creators) pause_without_lock();
    region->calls++, buffer->references++;
    *waiter = (Waiter){.buffer = buffer, .next = *waiters};
    *waiters = waiter;
    return 0;
}

void end_call(const Waiter *waiter) {
    lock();
    end_turn(waiter->turn);
    Region *region = waiter->buffer->region;
    Queue *caller = --region->calls ? NULL : region->caller;
    if (caller) region->caller = NULL;
    drop_buffer(waiter->buffer);
    unlock();
    drop_queue(caller);
}

/* Wait until the driver has submitted all that is on a queue. Returns the pauses that are left. */
static int await_submission(cl_command_queue queue, int pauses) {
    const Driver *driver = real(queue);
    cl_event marker;
    cl_int state;
    if (driver->clEnqueueMarkerWithWaitList(queue, 0, NULL, &marker)) return pauses;
    driver->clFlush(queue);
    while (!driver->clGetEventInfo(marker, EVENT_STATUS, sizeof state, &state, NULL) &&
           state > SUBMITTED && --pauses > 0)
        usleep(PAUSE_MICROSECONDS);
    driver->clReleaseEvent(marker);
    return pauses;
}

/* Call it with the lock, which it lets go of meanwhile. */
static void exclude_commands(Buffer *buffer) {
    Region *region = buffer->region;
    /* While a queue stays blocked, only the first of many sub-buffers waits long. */
    int pauses = region->is_blocked ? FEW_PAUSES : MOST_PAUSES;
    region->creators++;
    while (region->calls && --pauses > 0) pause_without_lock();
    unlock();
    Queue *known[MAX_QUEUES + 1];
    for (int count = region_queues(buffer, known); count--; drop_queue(known[count]))
        pauses = await_submission(queue_handle(known[count]), pauses);
    lock();
    region->is_blocked = pauses <= 0;
}

cl_mem on_clCreateSubBuffer(cl_mem parent, cl_ulong flags, cl_uint kind, const void *info,
                            cl_int *status_ret) {
    lock();
    Buffer *known = find(&buffers, parent); /* the caller's handle keeps it */
    bool excludes = known && known->region->quirks & RACES_WITH_CREATION;
    if (excludes) exclude_commands(known);
    unlock();
    cl_mem mem = real(parent)->clCreateSubBuffer(parent, flags, kind, info, status_ret);
    if (excludes) lock(), known->region->creators--, unlock();
    const size_t *range = info;
    return mem ? inherit(mem, parent, range[0], range[1], status_ret) : NULL;
}
