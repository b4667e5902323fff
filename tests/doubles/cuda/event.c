/* Events. Each is the mark of its last record; one that was never recorded is complete. */
#include "driver.h"

#include <inttypes.h>
#include <stdlib.h>

static struct ranges events;

static CUresult find(CUevent handle, struct mark **event) {
    *event = ranges_find(&events, handle);
    if (*event)
        return SUCCESS;
    double_violation("use of the dead event %#" PRIx64, handle);
    return INVALID_HANDLE;
}

CUresult event_mark(CUevent handle, struct mark *mark) {
    struct mark *event;
    TRY(find(handle, &event));
    *mark = *event;
    return SUCCESS;
}

EXPORT CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags < 8, INVALID_VALUE);
    struct mark *event = double_new(sizeof *event);
    event->gpu = current_gpu();
    *handle = handle_insert(&events, event);
    double_add(COUNT_EVENTS, 1);
    return SUCCESS;
}

EXPORT CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER(NEEDS_INIT);
    struct mark *event;
    TRY(find(handle, &event));
    ranges_remove(&events, handle);
    free(event);
    double_add(COUNT_EVENTS, -1);
    return SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent handle, CUstream stream) {
    ENTER(NEEDS_INIT);
    struct mark *event, end;
    TRY(find(handle, &event));
    TRY(stream_end(stream, &end));
    REQUIRE(end.gpu == event->gpu, INVALID_HANDLE);
    *event = end;
    return SUCCESS;
}

/* A driver before CUDA 12.5 has no such function. No capture mode makes it safe in a capture. */
EXPORT CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
    ENTER(NEEDS_INIT);
    REQUIRE(double_knob(KNOB_DRIVER_VERSION) >= 12050, NOT_SUPPORTED);
    struct mark *event;
    TRY(find(handle, &event));
    REQUIRE(context == context_of_gpu(event->gpu), INVALID_HANDLE);
    TRY(capture_check_context(__func__));
    *event = (struct mark){.gpu = event->gpu,
                           .behind_kernel = double_knob(KNOB_KERNEL_SPINNING),
                           .whole_context = true,
                           .sequence = queue_now()};
    return SUCCESS;
}

EXPORT CUresult cuEventQuery(CUevent handle) {
    ENTER(NEEDS_INIT);
    TRY(capture_check(__func__));
    struct mark mark;
    TRY(event_mark(handle, &mark));
    return query_mark(mark);
}

EXPORT CUresult cuEventSynchronize(CUevent handle) {
    ENTER(NEEDS_INIT);
    TRY(capture_check(__func__));
    struct mark mark;
    TRY(event_mark(handle, &mark));
    wait_for_mark(__func__, mark);
    return SUCCESS;
}
