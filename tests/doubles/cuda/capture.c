/* Graph captures, each thread's capture mode, and the calls that fail a capture. One capture can be
 * under way at a time, and it records nothing. */
#include "driver.h"

#include <inttypes.h>
#include <stdio.h>

enum { MODE_GLOBAL = 0, MODE_RELAXED = 2 };

static _Thread_local int thread_mode = MODE_GLOBAL;

static struct {
    bool active, invalidated;
    int mode;
    pthread_t thread;
    struct mark stream;
    uint64_t graph;
} capture;

/* Graphs are numbered in sequence, and a graph's handle is its number. */
static uint64_t last_graph;

static CUresult invalidate(const char *function, CUresult code) {
    capture.invalidated = true;
    double_violation("%s invalidates a graph capture", function);
    return code;
}

CUresult capture_check(const char *function) {
    bool is_own = capture.mode != MODE_RELAXED && pthread_equal(capture.thread, pthread_self());
    bool is_global = capture.mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL;
    bool forbids = double_knob(KNOB_GLOBAL_CAPTURE) || (capture.active && (is_own || is_global));
    if (!forbids || thread_mode == MODE_RELAXED)
        return SUCCESS;
    return invalidate(function, CAPTURE_UNSUPPORTED);
}

CUresult capture_check_context(const char *function) {
    if (!double_knob(KNOB_GLOBAL_CAPTURE) && !capture.active)
        return SUCCESS;
    return invalidate(function, CAPTURE_UNSUPPORTED);
}

static bool is_capturing(struct mark stream) {
    return capture.active && stream.stream == capture.stream.stream;
}

static bool depends_on_capture(struct mark stream) {
    return capture.active && capture.stream.blocking && stream.stream == DEFAULT_STREAM;
}

CUresult capture_check_stream(const char *function, struct mark stream) {
    if (is_capturing(stream))
        return invalidate(function, CAPTURE_UNSUPPORTED);
    return depends_on_capture(stream) ? invalidate(function, CAPTURE_IMPLICIT) : SUCCESS;
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(NEEDS_INIT);
    REQUIRE(*mode >= MODE_GLOBAL && *mode <= MODE_RELAXED, INVALID_VALUE);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

EXPORT CUresult cuStreamBeginCapture_v2(CUstream handle, int mode) {
    ENTER(NEEDS_INIT);
    REQUIRE(!capture.active, NOT_SUPPORTED);
    TRY(stream_end(handle, &capture.stream));
    REQUIRE(capture.stream.stream != DEFAULT_STREAM, CAPTURE_UNSUPPORTED);
    capture.active = true;
    capture.invalidated = false;
    capture.mode = mode;
    capture.thread = pthread_self();
    capture.graph = ++last_graph;
    return SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream handle, uint64_t *graph) {
    ENTER(NEEDS_INIT);
    struct mark stream;
    TRY(stream_end(handle, &stream));
    REQUIRE(is_capturing(stream), INVALID_VALUE);
    capture.active = false;
    *graph = capture.graph;
    return capture.invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

EXPORT CUresult cuStreamIsCapturing(CUstream handle, int *status) {
    ENTER(NEEDS_INIT);
    struct mark stream;
    TRY(stream_end(handle, &stream));
    REQUIRE(!depends_on_capture(stream), CAPTURE_IMPLICIT);
    *status = is_capturing(stream);
    return SUCCESS;
}

EXPORT CUresult cuGraphCreate(uint64_t *graph, unsigned flags) {
    ENTER(NEEDS_INIT);
    REQUIRE(flags == 0, INVALID_VALUE);
    /* The capture that the knob stands for has a graph too. */
    last_graph += double_knob(KNOB_GLOBAL_CAPTURE) ? 2 : 1;
    *graph = last_graph;
    return SUCCESS;
}

EXPORT CUresult cuGraphDestroy(uint64_t graph) {
    ENTER(NEEDS_INIT);
    return graph > 0 && graph <= last_graph ? SUCCESS : INVALID_VALUE;
}

EXPORT CUresult cuGraphDebugDotPrint(uint64_t graph, const char *path, unsigned flags) {
    ENTER(NEEDS_INIT);
    (void)flags;
    FILE *file = fopen(path, "we");
    if (!file)
        return OPERATING_SYSTEM;
    fprintf(file, "digraph dot {\nsubgraph cluster_%" PRIu64 " {\n", graph);
    fprintf(file, "label=\"graph_%" PRIu64 "\" graph[style=\"dashed\"];\n}\n}\n", graph);
    return fclose(file) == 0 ? SUCCESS : OPERATING_SYSTEM;
}
