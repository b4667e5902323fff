/* Submitted work. It runs as late as CUDA allows: only when something waits for it. */
#include "driver.h"

#include <stdlib.h>

struct item {
    struct mark place;
    struct work work;
    struct item *next;
};

/* In order of submission. */
static struct item *head, **tail = &head;
static uint64_t last_sequence;

uint64_t queue_now(void) {
    return last_sequence;
}

void queue_submit(struct mark stream, struct work work) {
    struct item *item = double_new(sizeof *item);
    item->place = stream;
    item->place.sequence = ++last_sequence;
    item->work = work;
    *tail = item;
    tail = &item->next;
    double_add(COUNT_PENDING, 1);
}

/* The default stream and the blocking streams of its GPU wait for each other. */
static bool streams_ordered(struct mark a, struct mark b) {
    bool with_default = a.stream == DEFAULT_STREAM || b.stream == DEFAULT_STREAM;
    bool same = a.stream == b.stream || a.whole_context || b.whole_context;
    return a.gpu == b.gpu && (same || (a.blocking && b.blocking && with_default));
}

static struct item *first_before(struct mark mark) {
    for (struct item *item = head; item && item->place.sequence <= mark.sequence; item = item->next)
        if (streams_ordered(item->place, mark))
            return item;
    return NULL;
}

static void run(struct item *item) {
    struct item **link = &head;
    while (*link != item)
        link = &(*link)->next;
    *link = item->next;
    if (!item->next)
        tail = link;

    queue_run_until(item->place);
    queue_run_until(item->work.after);
    if (item->work.run)
        item->work.run(&item->work);
    free(item->work.staged);
    free(item);
    double_add(COUNT_PENDING, -1);
}

bool queue_reached(struct mark mark) {
    return !first_before(mark);
}

void queue_run_until(struct mark mark) {
    struct item *item;
    while ((item = first_before(mark)))
        run(item);
}

static struct item *first_on(int gpu) {
    struct item *item = head;
    while (item && gpu >= 0 && item->place.gpu != gpu)
        item = item->next;
    return item;
}

void queue_run_all(int gpu) {
    struct item *item;
    while ((item = first_on(gpu)))
        run(item);
}

bool queue_touches(uint64_t start, uint64_t size) {
    for (const struct item *item = head; item; item = item->next) {
        const struct work *work = &item->work;
        if (work->size > 0 && ((work->dst < start + size && start < work->dst + work->size) ||
                               (work->src < start + size && start < work->src + work->size)))
            return true;
    }
    return false;
}

void wait_for_mark(const char *function, struct mark mark) {
    if (mark.behind_kernel && double_knob(KNOB_KERNEL_SPINNING))
        double_violation("%s waits for the default stream while a kernel spins", function);
    queue_run_until(mark);
}

void wait_for_gpu(const char *function, int gpu) {
    if (double_knob(KNOB_KERNEL_SPINNING))
        double_violation("%s waits for the whole context while a kernel spins", function);
    queue_run_all(gpu);
}
