/* Windows, which are the CPU mappings of RM's maps. The real driver never takes one away, so a
 * window that outlives its map reaches whatever is put in that part of BAR1 next. */
#include "rm.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

struct window {
    struct map *map;  /* null once a counted violation has removed the map */
    bool inheritable; /* until MADV_DONTFORK */
    bool in_child;
};

pthread_mutex_t windows_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ranges windows;
/* The span of all windows so far, so that most other addresses need no lock. */
static _Atomic uint64_t lowest = UINT64_MAX, highest;

void window_add(struct map *map, const void *address, size_t length) {
    HOLD(&windows_lock);
    uint64_t start = (uint64_t)address;
    struct window *window = double_new(sizeof *window);
    *window = (struct window){.map = map, .inheritable = true};
    ranges_insert(&windows, start, length, window);
    map->windows++;
    lowest = smaller(lowest, start);
    if (start + length > highest)
        highest = start + length;
    double_add(COUNT_RM_WINDOWS, 1);
}

void windows_check_unmapped(struct map *map, const char *how) {
    HOLD(&windows_lock);
    for (size_t i = 0; i < windows.length && map->windows > map->calls; i++) {
        struct window *window = windows.items[i].owner;
        if (window->map != map)
            continue;
        double_violation("memory is %s in RM while its window at %#" PRIx64 " exists", how,
                         windows.items[i].start);
        window->map = NULL;
        map->windows--;
    }
}

/* The pages of a call. The kernel refuses an unaligned address, and then there are none. */
struct pages {
    uint64_t start, end;
};

static bool may_have_windows(const void *address, size_t length, struct pages *pages) {
    pages->start = (uint64_t)address;
    if (pages->start >= highest || pages->start % host_page() != 0)
        return false;
    pages->end = pages->start + round_up(length, host_page());
    return pages->end > pages->start && pages->end > lowest;
}

static bool is_among(struct pages pages, size_t index) {
    return index < windows.length && windows.items[index].start < pages.end;
}

static void check_whole(const char *function, struct pages pages, struct range window) {
    if (window.start < pages.start || window.start + window.size > pages.end)
        double_violation("%s of a part of the window at %#" PRIx64, function, window.start);
}

void windows_check_whole(const char *function, const void *address, size_t length) {
    struct pages pages;
    if (!may_have_windows(address, length, &pages))
        return;
    HOLD(&windows_lock);
    for (size_t i = ranges_seek(&windows, pages.start); is_among(pages, i); i++)
        check_whole(function, pages, windows.items[i]);
}

static void forget(struct range range) {
    struct window *window = range.owner;
    if (window->map)
        window->map->windows--;
    ranges_remove(&windows, range.start);
    free(window);
    double_add(COUNT_RM_WINDOWS, -1);
}

void windows_remove(const char *function, const void *address, size_t length) {
    struct pages pages;
    if (!may_have_windows(address, length, &pages))
        return;
    HOLD(&windows_lock);
    for (size_t i = ranges_seek(&windows, pages.start); is_among(pages, i);) {
        struct range range = windows.items[i];
        check_whole(function, pages, range);
        if (((const struct window *)range.owner)->in_child)
            double_violation("the window at %#" PRIx64 " lives on in a child", range.start);
        forget(range);
    }
}

/* No caller can stop another thread from forking between mmap and madvise, so that is forgiven. */
void windows_set_inheritable(const void *address, size_t length, bool inheritable) {
    struct pages pages;
    if (!may_have_windows(address, length, &pages))
        return;
    HOLD(&windows_lock);
    for (size_t i = ranges_seek(&windows, pages.start); is_among(pages, i); i++) {
        struct window *window = windows.items[i].owner;
        window->inheritable = inheritable;
        window->in_child = window->in_child && inheritable;
    }
}

void windows_forked(bool in_child) {
    for (size_t i = windows.length; i-- > 0;) {
        struct window *window = windows.items[i].owner;
        if (in_child)
            forget(windows.items[i]);
        else if (window->inheritable)
            window->in_child = true;
    }
}
