#include "ranges.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

size_t ranges_seek(const struct ranges *set, uint64_t address) {
    size_t low = 0, high = set->length;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (set->items[middle].start + set->items[middle].size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void *ranges_find(const struct ranges *set, uint64_t address) {
    size_t i = ranges_seek(set, address);
    return i < set->length && set->items[i].start <= address ? set->items[i].owner : NULL;
}

bool ranges_overlap(const struct ranges *set, uint64_t start, uint64_t size) {
    size_t i = ranges_seek(set, start);
    return i < set->length && set->items[i].start < start + size;
}

uint64_t ranges_first_gap(const struct ranges *set, uint64_t floor, uint64_t size, uint64_t align) {
    uint64_t start = round_up(floor, align);
    for (size_t i = ranges_seek(set, start); i < set->length; i++) {
        if (set->items[i].start >= start + size)
            break;
        start = round_up(set->items[i].start + set->items[i].size, align);
    }
    return start;
}

void ranges_insert(struct ranges *set, uint64_t start, uint64_t size, void *owner) {
    if (set->length == set->capacity) {
        set->capacity = 2 * set->capacity + 16;
        struct range *items = realloc(set->items, set->capacity * sizeof *items);
        if (!items)
            abort();
        set->items = items;
    }
    size_t i = ranges_seek(set, start);
    memmove(set->items + i + 1, set->items + i, (set->length - i) * sizeof *set->items);
    set->items[i] = (struct range){start, size, owner};
    set->length++;
}

void ranges_remove(struct ranges *set, uint64_t start) {
    size_t i = ranges_seek(set, start);
    set->length--;
    memmove(set->items + i, set->items + i + 1, (set->length - i) * sizeof *set->items);
}

uint64_t handle_insert(struct ranges *set, void *owner) {
    static atomic_ulong next = 0x10000;
    uint64_t handle = atomic_fetch_add(&next, 16);
    ranges_insert(set, handle, 1, owner);
    return handle;
}
