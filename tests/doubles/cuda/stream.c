/* Streams. The spinning kernel, when there is one, is in the default stream. */
#include "driver.h"

#include <inttypes.h>
#include <stdlib.h>

enum { PER_THREAD_STREAM = 2, NON_BLOCKING = 1 };

/* Each owner is the stream's mark, without a sequence. */
static struct ranges streams;

static CUresult find(CUstream handle, struct mark **stream) {
    *stream = ranges_find(&streams, handle);
    if (*stream)
        return SUCCESS;
    double_violation("use of the dead stream %#" PRIx64, handle);
    return INVALID_HANDLE;
}

CUresult stream_end(CUstream handle, struct mark *mark) {
    if (handle <= PER_THREAD_STREAM) {
        TRY(context_check_current());
        CUstream own = handle == PER_THREAD_STREAM ? (CUstream)pthread_self() : DEFAULT_STREAM;
        *mark = (struct mark){.stream = own, .gpu = current_gpu(), .blocking = true};
    } else {
        struct mark *stream;
        TRY(find(handle, &stream));
        REQUIRE(double_add(COUNT_RETAINS + stream->gpu, 0) > 0, CONTEXT_IS_DESTROYED);
        if (!double_knob(KNOB_KERNEL_SPINNING))
            stream->behind_kernel = false;
        *mark = *stream;
    }
    if (mark->blocking && double_knob(KNOB_KERNEL_SPINNING))
        mark->behind_kernel = true;
    mark->sequence = queue_now();
    return SUCCESS;
}

CUresult query_mark(struct mark mark) {
    REQUIRE(!mark.behind_kernel || !double_knob(KNOB_KERNEL_SPINNING), NOT_READY);
    queue_run_until(mark);
    return SUCCESS;
}

void stream_stall(CUstream handle) {
    struct mark *stream = ranges_find(&streams, handle);
    if (stream)
        stream->behind_kernel = true;
}

static CUresult create(CUstream *handle, unsigned flags) {
    REQUIRE(flags <= NON_BLOCKING, INVALID_VALUE);
    struct mark *stream = double_new(sizeof *stream);
    stream->gpu = current_gpu();
    stream->blocking = flags != NON_BLOCKING;
    *handle = stream->stream = handle_insert(&streams, stream);
    double_add(COUNT_STREAMS, 1);
    return SUCCESS;
}

EXPORT CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    return create(handle, flags);
}

EXPORT CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER(NEEDS_CONTEXT);
    (void)priority;
    return create(handle, flags);
}

/* Destroying a stream does not wait for its work, which stays in the queue. */
EXPORT CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER(NEEDS_INIT);
    struct mark *stream;
    TRY(find(handle, &stream));
    ranges_remove(&streams, handle);
    free(stream);
    double_add(COUNT_STREAMS, -1);
    return SUCCESS;
}

EXPORT CUresult cuStreamSynchronize(CUstream handle) {
    ENTER(NEEDS_INIT);
    TRY(capture_check(__func__));
    struct mark end;
    TRY(stream_end(handle, &end));
    TRY(capture_check_stream(__func__, end));
    wait_for_mark(__func__, end);
    return SUCCESS;
}

EXPORT CUresult cuStreamQuery(CUstream handle) {
    ENTER(NEEDS_INIT);
    TRY(capture_check(__func__));
    struct mark end;
    TRY(stream_end(handle, &end));
    TRY(capture_check_stream(__func__, end));
    return query_mark(end);
}

EXPORT CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    ENTER(NEEDS_INIT);
    REQUIRE(flags == 0, INVALID_VALUE);
    struct mark end, after;
    TRY(stream_end(handle, &end));
    TRY(event_mark(event, &after));
    if (after.behind_kernel)
        stream_stall(handle);
    if (!queue_reached(after))
        queue_submit(end, (struct work){.after = after});
    return SUCCESS;
}

EXPORT CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    ENTER(NEEDS_INIT);
    struct mark end;
    TRY(stream_end(handle, &end));
    *context = context_of_gpu(end.gpu);
    return SUCCESS;
}
