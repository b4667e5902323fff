/* Primary contexts, and each thread's stack of current ones. */
#include "driver.h"

#define FIRST_CONTEXT UINT64_C(0xc000)
#define CONTEXT_STRIDE 16

static _Thread_local int stack[64];
static _Thread_local size_t depth;

static long retains(int gpu) {
    return double_add(COUNT_RETAINS + gpu, 0);
}

CUcontext context_of_gpu(int gpu) {
    return FIRST_CONTEXT + (uint64_t)gpu * CONTEXT_STRIDE;
}

static CUresult gpu_of_context(CUcontext context, int *gpu) {
    for (*gpu = 0; *gpu < MAX_GPUS; ++*gpu)
        if (context == context_of_gpu(*gpu))
            return SUCCESS;
    return INVALID_CONTEXT;
}

CUresult context_check_current(void) {
    REQUIRE(depth > 0, INVALID_CONTEXT);
    return retains(current_gpu()) > 0 ? SUCCESS : CONTEXT_IS_DESTROYED;
}

int current_gpu(void) {
    return stack[depth - 1];
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, int device) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_ordinal(device, &gpu));
    double_add(COUNT_RETAINS + gpu, 1);
    double_add(COUNT_TOTAL_RETAINS + gpu, 1);
    *context = context_of_gpu(gpu);
    return SUCCESS;
}

/* The last release frees nothing, so that the counters still show what was leaked. */
EXPORT CUresult cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_ordinal(device, &gpu));
    if (retains(gpu) == 0) {
        double_violation("the context of GPU %d is released more often than retained", gpu);
        return INVALID_CONTEXT;
    }
    if (double_add(COUNT_RETAINS + gpu, -1) == 0) {
        queue_run_all(gpu);
        pins_check_context_destroyed(gpu);
    }
    return SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_ordinal(device, &gpu));
    *flags = 0;
    *active = retains(gpu) > 0;
    return SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_context(context, &gpu));
    if (depth == LENGTH(stack)) {
        double_violation("%zu contexts are pushed and not popped", depth);
        return OUT_OF_MEMORY;
    }
    stack[depth++] = gpu;
    return SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER(NEEDS_INIT);
    REQUIRE(depth > 0, INVALID_CONTEXT);
    if (context)
        *context = context_of_gpu(current_gpu());
    depth--;
    return SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(NEEDS_INIT);
    *context = depth > 0 ? context_of_gpu(current_gpu()) : 0;
    return SUCCESS;
}

/* Replaces the top of the stack, or pops it when given null. */
EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(NEEDS_INIT);
    int gpu = 0;
    if (context)
        TRY(gpu_of_context(context, &gpu));
    if (depth > 0)
        depth--;
    if (context)
        stack[depth++] = gpu;
    return SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(int *device) {
    ENTER(NEEDS_CONTEXT);
    *device = ordinal_of_gpu(current_gpu());
    return SUCCESS;
}

EXPORT CUresult cuCtxGetFlags(unsigned *flags) {
    ENTER(NEEDS_CONTEXT);
    *flags = 0;
    return SUCCESS;
}

EXPORT CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER(NEEDS_CONTEXT);
    if (least)
        *least = 0;
    if (greatest)
        *greatest = -5;
    return SUCCESS;
}

EXPORT CUresult cuCtxSynchronize(void) {
    ENTER(NEEDS_CONTEXT);
    TRY(capture_check_context(__func__));
    wait_for_gpu(__func__, current_gpu());
    return SUCCESS;
}

EXPORT CUresult cuFlushGPUDirectRDMAWrites(int target, int scope) {
    ENTER(NEEDS_CONTEXT);
    enum { CURRENT_CONTEXT = 0, TO_OWNER = 100, TO_ALL_DEVICES = 200 };
    REQUIRE(target == CURRENT_CONTEXT, INVALID_VALUE);
    REQUIRE(scope == TO_OWNER || scope == TO_ALL_DEVICES, INVALID_VALUE);
    return double_knob(KNOB_GEFORCE) ? NOT_SUPPORTED : SUCCESS;
}
