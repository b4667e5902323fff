/* What calls do first: look for another thread, and check their handles. */
#include "gdrapi.h"

#include <inttypes.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

pthread_mutex_t tables_lock = PTHREAD_MUTEX_INITIALIZER;
struct ranges connections, handles;

static atomic_int threads_inside;

static long micros_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

const char *exclusive_begin(const char *function) {
    if (atomic_fetch_add(&threads_inside, 1) > 0)
        double_violation("%s overlaps another thread's pin, map, unmap, unpin or close", function);
    long micros = double_knob(KNOB_RACE_MICROS), start = micros_now();
    while (micros_now() - start < micros)
        sched_yield();
    return function;
}

void exclusive_end(const char *const *function) {
    (void)function;
    atomic_fetch_sub(&threads_inside, 1);
}

int find_connection(gdr_t g, struct connection **connection) {
    *connection = ranges_find(&connections, g);
    if (*connection)
        return (*connection)->opener == getpid() ? 0 : EACCES;
    double_violation("use of the dead gdr_t %#" PRIx64, g);
    return EINVAL;
}

int find_handle(gdr_mh_t mh, struct handle **handle) {
    *handle = ranges_find(&handles, mh.h);
    if (*handle)
        return 0;
    double_violation("use of the dead gdr_mh_t %#lx", mh.h);
    return EINVAL;
}

int find_handle_of(gdr_t g, gdr_mh_t mh, struct handle **handle) {
    struct connection *connection;
    TRY(find_connection(g, &connection));
    TRY(find_handle(mh, handle));
    if ((*handle)->connection == connection)
        return 0;
    double_violation("the gdr_mh_t %#lx belongs to another gdr_t", mh.h);
    return EINVAL;
}

static void before_fork(void) {
    pthread_mutex_lock(&tables_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&tables_lock);
}

static void after_fork_in_child(void) {
    threads_inside = 0;
    after_fork();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}
