/* The table of allocations of every kind, by address. */
#include "driver.h"

#include <inttypes.h>
#include <stdlib.h>

struct ranges allocations;

bool allocation_is_host(const struct allocation *allocation) {
    return allocation->kind == KIND_HOST || allocation->kind == KIND_REGISTERED;
}

bool allocation_is_rdma_capable(const struct allocation *allocation) {
    return allocation->memory && allocation->memory->rdma_capable && !double_knob(KNOB_GEFORCE);
}

static void count(const struct allocation *allocation, long sign) {
    if (allocation_is_host(allocation))
        double_add(COUNT_HOST_LOCKED_BYTES, sign * (long)allocation->size);
    else
        double_add(allocation->kind == KIND_SEGMENT ? COUNT_SEGMENTS : COUNT_ALLOCATIONS, sign);
}

struct allocation *allocation_add(enum kind kind, int gpu, uint64_t start, uint64_t size) {
    static uint64_t last_buffer_id;
    struct allocation *allocation = double_new(sizeof *allocation);
    *allocation = (struct allocation){
        .kind = kind,
        .gpu = gpu,
        .access = kind == KIND_SEGMENT ? 0 : ACCESS_READ_WRITE,
        .start = start,
        .size = size,
        .buffer_id = ++last_buffer_id,
    };
    ranges_insert(&allocations, start, size, allocation);
    count(allocation, 1);
    return allocation;
}

void allocation_remove(struct allocation *allocation) {
    if (queue_touches(allocation->start, allocation->size))
        double_violation("memory at %#" PRIx64 " is freed under a copy that nobody waited for",
                         allocation->start);
    ranges_remove(&allocations, allocation->start);
    pins_check_freed(allocation->start, allocation->size);
    count(allocation, -1);
    free(allocation);
}

struct allocation *allocation_at(uint64_t address) {
    return ranges_find(&allocations, address);
}

struct allocation *allocation_to_free(const char *function, uint64_t start, enum kind kind) {
    struct allocation *allocation = allocation_at(start);
    if (allocation && allocation->start == start && allocation->kind == kind)
        return allocation;
    double_violation("%s of %#" PRIx64 ", where nothing that it can free begins", function, start);
    return NULL;
}

const struct allocation *allocation_with_pages(uint64_t start, uint64_t size, uint64_t page) {
    for (size_t i = ranges_seek(&allocations, start); i < allocations.length; i++) {
        const struct range *range = &allocations.items[i];
        if (round_down(range->start, page) > start)
            break;
        if (size <= round_up(range->start + range->size, page) - start)
            return range->owner;
    }
    return NULL;
}

struct backing allocation_backing(const struct allocation *allocation, uint64_t address) {
    struct backing pooled = pool_backing(address);
    if (pooled.memory)
        return pooled;
    uint64_t offset = allocation->fd_offset - allocation->memory->fd_offset;
    return (struct backing){allocation->memory, allocation->start - offset};
}

bool allocations_cover(uint64_t start, uint64_t size, int access) {
    const struct allocation *allocation = allocation_at(start);
    while (allocation && (allocation->access & access) == access) {
        uint64_t end = allocation->start + allocation->size;
        if (size <= end - start)
            return true;
        const struct allocation *next = allocation_at(end);
        if (allocation->kind != KIND_SEGMENT || !next || next->kind != KIND_SEGMENT)
            break;
        allocation = next;
    }
    return false;
}
