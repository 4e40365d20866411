/* Queues and events: a queue must be flushed before another waits on one of its events. */
#include "standin.h"

/* A queue, with the tick of its last flush; or an event, with its queue and its own tick. */
typedef struct {
    void *handle;
    long references, tick;
    cl_command_queue queue;
} Stamp;

static void *queues, *events;
static long ticks;

static void add_stamp(void **table, atomic_long *live, void *handle, cl_command_queue queue) {
    lock();
    Stamp *stamp = add_record(table, handle, sizeof *stamp);
    *stamp = (Stamp){handle, 1, ++ticks, queue};
    ++*live;
    unlock();
}

static void count_reference(void **table, atomic_long *live, void *handle, int change) {
    values.calls++;
    lock();
    Stamp *stamp = find_record(table, handle);
    if (stamp && !(stamp->references += change)) {
        unlist_record(table, stamp);
        free(stamp);
        --*live;
    }
    unlock();
}

static void note_flush(cl_command_queue queue) {
    lock();
    Stamp *stamp = find_record(&queues, queue);
    if (stamp) stamp->tick = ++ticks;
    unlock();
}

/* The queue in which an event still waits for a flush, or NULL. The last release flushes too. */
static cl_command_queue unflushed_in(cl_event handle) {
    lock();
    const Stamp *event = find_record(&events, handle);
    const Stamp *queue = event ? find_record(&queues, event->queue) : NULL;
    cl_command_queue found = queue && queue->tick < event->tick ? queue->handle : NULL;
    unlock();
    return found;
}

cl_int check_waits(cl_command_queue queue, cl_uint wait_count, const cl_event *wait_list) {
    for (cl_uint i = 0; i < wait_count; i++) {
        cl_command_queue other = unflushed_in(wait_list[i]);
        if (other && other != queue) return broken("wait without flush", CL_INVALID_OPERATION);
    }
    return CL_SUCCESS;
}

cl_int before_enqueue(cl_command_queue queue, cl_uint wait_count, const cl_event *wait_list) {
    return must_fail() ? CL_MEM_OBJECT_ALLOCATION_FAILURE
                       : check_waits(queue, wait_count, wait_list);
}

cl_int after_enqueue(cl_int status, cl_command_queue queue, bool blocking, const cl_event *event) {
    if (!status && event) add_stamp(&events, &values.live_events, *event, queue);
    if (!status && blocking) note_flush(queue);
    return status;
}

static cl_command_queue record(cl_command_queue queue) {
    values.calls++;
    if (queue) add_stamp(&queues, &values.live_queues, queue, NULL);
    return queue;
}

static cl_command_queue create(cl_context context, cl_device_id device,
                               cl_command_queue_properties properties, cl_int *status_ret) {
    return record(driver->clCreateCommandQueue(context, device, properties, status_ret));
}

static cl_command_queue create_with(cl_context context, cl_device_id device,
                                    const cl_queue_properties *properties, cl_int *status_ret) {
    return record(
        driver->clCreateCommandQueueWithProperties(context, device, properties, status_ret));
}

static cl_int retain_queue(cl_command_queue queue) {
    count_reference(&queues, &values.live_queues, queue, 1);
    return driver->clRetainCommandQueue(queue);
}

static cl_int release_queue(cl_command_queue queue) {
    count_reference(&queues, &values.live_queues, queue, -1);
    return driver->clReleaseCommandQueue(queue);
}

static cl_int retain_event(cl_event event) {
    count_reference(&events, &values.live_events, event, 1);
    return driver->clRetainEvent(event);
}

static cl_int release_event(cl_event event) {
    count_reference(&events, &values.live_events, event, -1);
    return driver->clReleaseEvent(event);
}

static cl_int flush(cl_command_queue queue) {
    values.calls++;
    note_flush(queue);
    return driver->clFlush(queue);
}

static cl_int finish(cl_command_queue queue) {
    values.calls++;
    note_flush(queue);
    return driver->clFinish(queue);
}

static cl_int wait_for_events(cl_uint count, const cl_event *list) {
    values.calls++;
    for (cl_uint i = 0; i < count; i++) note_flush(unflushed_in(list[i]));
    return driver->clWaitForEvents(count, list);
}

static cl_int get_queue_info(cl_command_queue queue, cl_command_queue_info name, size_t room,
                             void *out, size_t *size_ret) {
    values.calls++;
    return driver->clGetCommandQueueInfo(queue, name, room, out, size_ret);
}

/* Asking does not flush, so to one who only asks, an unflushed command never starts. */
static cl_int get_event_info(cl_event event, cl_event_info name, size_t room, void *out,
                             size_t *size_ret) {
    values.calls++;
    if (values.refuses_event_queries) return CL_OUT_OF_HOST_MEMORY;
    if (name == CL_EVENT_COMMAND_EXECUTION_STATUS && unflushed_in(event))
        return answer(&(cl_int){CL_QUEUED}, sizeof(cl_int), room, out, size_ret);
    return driver->clGetEventInfo(event, name, room, out, size_ret);
}

static cl_int marker(cl_command_queue queue, WAITS) {
    cl_int status = before_enqueue(queue, wait_count, wait_list);
    if (!status) status = driver->clEnqueueMarkerWithWaitList(queue, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

static cl_int barrier(cl_command_queue queue, WAITS) {
    cl_int status = before_enqueue(queue, wait_count, wait_list);
    if (!status) status = driver->clEnqueueBarrierWithWaitList(queue, PASS_WAITS);
    return after_enqueue(status, queue, false, event);
}

void install_queues(cl_icd_dispatch *layer) {
    layer->clCreateCommandQueue = create;
    layer->clCreateCommandQueueWithProperties = create_with;
    layer->clRetainCommandQueue = retain_queue;
    layer->clReleaseCommandQueue = release_queue;
    layer->clRetainEvent = retain_event;
    layer->clReleaseEvent = release_event;
    layer->clFlush = flush;
    layer->clFinish = finish;
    layer->clWaitForEvents = wait_for_events;
    layer->clGetCommandQueueInfo = get_queue_info;
    layer->clGetEventInfo = get_event_info;
    layer->clEnqueueMarkerWithWaitList = marker;
    layer->clEnqueueBarrierWithWaitList = barrier;
}
