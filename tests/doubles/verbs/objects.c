/* The life of every object, and what each call does first. */
#include "fabric.h"

#include <stdlib.h>

#define LIVE_MAGIC UINT64_C(0x6c6976656f626a21)

/* This precedes each object in memory. */
struct header {
    _Alignas(max_align_t) uint64_t magic;
    enum kind kind;
    bool removed;
    struct link link;
};

static const struct {
    const char *name;
    enum counter counter; /* COUNT_END for none */
} kinds[] = {
    [KIND_CONTEXT] = {"device context", COUNT_END},
    [KIND_DOMAIN] = {"protection domain", COUNT_NIC_DOMAINS},
    [KIND_REGION] = {"memory region", COUNT_NIC_REGIONS},
    [KIND_COMP_CHANNEL] = {"completion channel", COUNT_NIC_CHANNELS},
    [KIND_CQ] = {"completion queue", COUNT_NIC_CQS},
    [KIND_QP] = {"queue pair", COUNT_NIC_QPS},
    [KIND_EVENT_CHANNEL] = {"event channel", COUNT_NIC_CHANNELS},
    [KIND_ID] = {"identifier", COUNT_NIC_IDS},
    [KIND_EVENT] = {"event", COUNT_END},
};

pthread_mutex_t fabric_lock = PTHREAD_MUTEX_INITIALIZER;
static struct link live = {&live, &live, NULL};

/* The latest dead objects keep their memory, so that their addresses are not used again. */
static struct header *dead[1 << 14];
static size_t deaths;

static struct header *header_of(const void *object) {
    return (struct header *)object - 1;
}

static void count(const struct header *header, long delta) {
    if (!header->removed && kinds[header->kind].counter != COUNT_END)
        double_add(kinds[header->kind].counter, delta);
}

void *object_new(enum kind kind, size_t size) {
    struct header *header = double_new(sizeof *header + size);
    header->magic = LIVE_MAGIC;
    header->kind = kind;
    list_append(&live, &header->link, header);
    count(header, 1);
    return header + 1;
}

void object_free(void *object) {
    struct header *header = header_of(object), **place = &dead[deaths++ % LENGTH(dead)];
    count(header, -1);
    list_remove(&header->link);
    header->magic = 0;
    free(*place);
    *place = header;
}

int object_check(const char *function, const void *object, enum kind kind) {
    if (object && header_of(object)->magic == LIVE_MAGIC && header_of(object)->kind == kind)
        return 0;
    double_violation("%s of the dead %s %p", function, kinds[kind].name, object);
    return EINVAL;
}

int enter(const char *function, const void *object, enum kind kind) {
    int injected = double_call(function, EIO);
    TRY(object_check(function, object, kind));
    return injected;
}

int enter_kernel(const char *function, const void *object, enum kind kind) {
    TRY(enter(function, object, kind));
    return object_is_removed(object) ? EIO : 0;
}

void object_mark_removed(void *object) {
    count(header_of(object), -1);
    header_of(object)->removed = true;
}

bool object_is_removed(const void *object) {
    return header_of(object)->removed;
}

void objects_visit(enum kind kind, void (*visit)(void *object)) {
    for (struct header *header = list_next(&live); header; header = list_next(&header->link))
        if (header->kind == kind && !header->removed)
            visit(header + 1);
}

static void before_fork(void) {
    pthread_mutex_lock(&fabric_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&fabric_lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}
