/* A sorted set of disjoint ranges, each with an owner. A handle is a range of length 1. */
#ifndef RANGES_H
#define RANGES_H

#include "double.h"

struct range {
    uint64_t start, size;
    void *owner;
};

struct ranges {
    struct range *items;
    size_t length, capacity;
};

/* The index of the first range that ends after `address`; `length` if there is none. */
size_t ranges_seek(const struct ranges *set, uint64_t address);
/* The owner of the range that holds `address`, or null. */
void *ranges_find(const struct ranges *set, uint64_t address);
bool ranges_overlap(const struct ranges *set, uint64_t start, uint64_t size);
/* The lowest aligned address from `floor` up that has `size` free bytes. */
uint64_t ranges_first_gap(const struct ranges *set, uint64_t floor, uint64_t size, uint64_t align);
void ranges_insert(struct ranges *set, uint64_t start, uint64_t size, void *owner);
void ranges_remove(struct ranges *set, uint64_t start);

/* Files `owner` under a handle that is never reused, so a dead handle is always recognised. */
uint64_t handle_insert(struct ranges *set, void *owner);

#endif
