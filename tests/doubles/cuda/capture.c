/* Each thread's capture mode, and the calls that it forbids while a graph is captured. */
#include "driver.h"

enum { MODE_GLOBAL = 0, MODE_RELAXED = 2 };

static _Thread_local int thread_mode = MODE_GLOBAL;

CUresult capture_check(const char *function) {
    if (!double_knob(KNOB_GLOBAL_CAPTURE) || thread_mode == MODE_RELAXED)
        return SUCCESS;
    double_violation("%s invalidates another thread's graph capture", function);
    return CAPTURE_UNSUPPORTED;
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(NEEDS_INIT);
    REQUIRE(*mode >= MODE_GLOBAL && *mode <= MODE_RELAXED, INVALID_VALUE);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}
