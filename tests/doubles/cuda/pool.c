/* The stream-ordered pool as RM sees it: objects of one size at adjoining addresses, with the
 * allocations packed across them. */
#include "driver.h"

#define OBJECT_SIZE (32 * MIB)
#define LEAST_ADDRESSES (32 * GIB)

/* A pool has addresses only while it has allocations. */
static struct pool { uint64_t start, size; } pools[MAX_GPUS];

/* The objects of all pools, by address. Each owner is the memory. */
static struct ranges objects;

struct backing pool_backing(uint64_t address) {
    return (struct backing){ranges_find(&objects, address), round_down(address, OBJECT_SIZE)};
}

static CUresult take_addresses(struct pool *pool) {
    uint64_t size = round_up(2 * (uint64_t)double_knob(KNOB_MEMORY_BYTES), OBJECT_SIZE);
    if (size < LEAST_ADDRESSES)
        size = LEAST_ADDRESSES;
    TRY(addresses_take(size, OBJECT_SIZE, &pool->start));
    pool->size = size;
    return SUCCESS;
}

static CUresult create_objects(int gpu, uint64_t start, uint64_t size) {
    REQUIRE(start + size <= pools[gpu].start + pools[gpu].size, OUT_OF_MEMORY);
    for (uint64_t at = round_down(start, OBJECT_SIZE); at < start + size; at += OBJECT_SIZE) {
        if (ranges_find(&objects, at))
            continue;
        struct memory *memory;
        TRY(memory_create(gpu, OBJECT_SIZE, &memory));
        ranges_insert(&objects, at, OBJECT_SIZE, memory);
    }
    return SUCCESS;
}

void pool_trim(int gpu, uint64_t start, uint64_t size) {
    struct pool *pool = &pools[gpu];
    uint64_t end = smaller(start + size, pool->start + pool->size);
    for (uint64_t at = round_down(start, OBJECT_SIZE); at < end; at += OBJECT_SIZE) {
        struct memory *memory = ranges_find(&objects, at);
        if (memory && !ranges_overlap(&allocations, at, OBJECT_SIZE)) {
            ranges_remove(&objects, at);
            memory_release(memory);
        }
    }
    if (!ranges_overlap(&objects, pool->start, pool->size)) {
        addresses_give_back(pool->start, pool->size);
        pool->size = 0;
    }
}

CUresult pool_allocate(int gpu, uint64_t size, CUdeviceptr *pointer) {
    REQUIRE(size <= (uint64_t)double_knob(KNOB_MEMORY_BYTES), OUT_OF_MEMORY);
    if (pools[gpu].size == 0)
        TRY(take_addresses(&pools[gpu]));
    uint64_t start = ranges_first_gap(&allocations, pools[gpu].start, size, ALLOCATION_ALIGNMENT);
    CUresult result = create_objects(gpu, start, size);
    if (result != SUCCESS) {
        pool_trim(gpu, start, size);
        return result;
    }
    struct backing first = pool_backing(start);
    struct allocation *allocation = allocation_add(KIND_POOL, gpu, start, size);
    allocation->memory = first.memory;
    allocation->fd_offset = first.memory->fd_offset + (start - first.base);
    *pointer = start;
    return SUCCESS;
}
