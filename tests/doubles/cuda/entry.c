/* What every CUDA call does first, and what a fork does to the driver. */
#include "driver.h"

#include <string.h>

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static bool forked_after_init;

/* Once a kernel has crashed, every call that uses the context gives that kernel's error. */
static CUresult context_error(const char *function) {
    static const char *const prefixes[] = {"cuMem",    "cuStream",         "cuEvent",
                                           "cuGraph",  "cuCtxSynchronize", "cuCtxRecordEvent",
                                           "cuModule", "cuIpc",            "cuLaunch"};
    CUresult error = (CUresult)double_knob(KNOB_CONTEXT_ERROR);
    for (size_t i = 0; error && i < LENGTH(prefixes); i++)
        if (strncmp(function, prefixes[i], strlen(prefixes[i])) == 0)
            return error;
    return SUCCESS;
}

CUresult enter(const char *function, enum needs needs) {
    TRY(double_call(function, UNKNOWN));
    REQUIRE(!forked_after_init, NOT_INITIALIZED);
    REQUIRE(needs == NEEDS_NOTHING || devices_ready(), NOT_INITIALIZED);
    TRY(context_error(function));
    return needs == NEEDS_CONTEXT ? context_check_current() : SUCCESS;
}

bool is_forked_after_init(void) {
    return forked_after_init;
}

static void before_fork(void) {
    pthread_mutex_lock(&driver_lock);
    pthread_mutex_lock(&windows_lock);
    pthread_mutex_lock(&functions_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&functions_lock);
    pthread_mutex_unlock(&windows_lock);
    pthread_mutex_unlock(&driver_lock);
}

static void after_fork_in_parent(void) {
    windows_forked(false);
    after_fork();
}

static void after_fork_in_child(void) {
    windows_forked(true);
    forked_after_init = devices_ready();
    after_fork();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
