/* cuMemAlloc, the stream-ordered pool and managed memory. */
#include "driver.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LARGEST_PACKED MIB
/* A real driver's pool does not work under an RLIMIT_AS of this much. */
#define TOO_LITTLE_FOR_POOLS (64 * GIB)

/* Memory with an address. It holds one large allocation, or small ones of one kind. */
struct block {
    uint64_t start;
    struct memory *memory;
    enum kind kind;
    bool packed;
};

static struct ranges blocks;

static CUresult block_create(enum kind kind, int gpu, uint64_t size, struct block **block) {
    REQUIRE(size <= memory_free_bytes(gpu), OUT_OF_MEMORY);
    struct memory *memory;
    TRY(memory_create(gpu, round_up(size, GRANULARITY), &memory));
    CUdeviceptr start;
    CUresult result = addresses_take(memory->size, GRANULARITY, &start);
    if (result != SUCCESS) {
        memory_release(memory);
        return result;
    }
    memory->rdma_capable = kind == KIND_DEVICE;
    *block = double_new(sizeof **block);
    **block = (struct block){start, memory, kind, size <= LARGEST_PACKED};
    ranges_insert(&blocks, start, memory->size, *block);
    return SUCCESS;
}

static struct block *block_with_room(enum kind kind, int gpu, uint64_t size, CUdeviceptr *start) {
    for (size_t i = 0; i < blocks.length; i++) {
        struct block *block = blocks.items[i].owner;
        if (!block->packed || block->kind != kind || block->memory->gpu != gpu)
            continue;
        *start = ranges_first_gap(&allocations, block->start, size, ALLOCATION_ALIGNMENT);
        if (*start + size <= block->start + block->memory->size)
            return block;
    }
    return NULL;
}

CUresult heap_allocate(enum kind kind, int gpu, uint64_t size, CUdeviceptr *pointer) {
    if (kind == KIND_POOL && rm_branch())
        return pool_allocate(gpu, size, pointer);
    CUdeviceptr start = 0;
    struct block *block = size <= LARGEST_PACKED ? block_with_room(kind, gpu, size, &start) : NULL;
    if (!block) {
        TRY(block_create(kind, gpu, size, &block));
        start = block->start;
    }
    struct allocation *allocation = allocation_add(kind, gpu, start, size);
    allocation->memory = block->memory;
    allocation->fd_offset = block->memory->fd_offset + (start - block->start);
    *pointer = start;
    return SUCCESS;
}

static void heap_free(struct allocation *allocation) {
    uint64_t start = allocation->start, size = allocation->size;
    int gpu = allocation->gpu;
    allocation_remove(allocation);
    struct block *block = ranges_find(&blocks, start);
    if (pool_backing(start).memory) {
        pool_trim(gpu, start, size);
    } else if (!block) {
        munmap((void *)start, size); /* managed memory */
    } else if (!ranges_overlap(&allocations, block->start, block->memory->size)) {
        ranges_remove(&blocks, block->start);
        addresses_give_back(block->start, block->memory->size);
        memory_release(block->memory);
        free(block);
    }
}

/* cuMemFree and cuMemFreeAsync each take what any of this file's calls allocated. */
static struct allocation *heap_allocation(const char *function, CUdeviceptr pointer) {
    const struct allocation *found = allocation_at(pointer);
    bool other_kind = found && (found->kind == KIND_POOL || found->kind == KIND_MANAGED);
    return allocation_to_free(function, pointer, other_kind ? found->kind : KIND_DEVICE);
}

static CUresult check_pool(void) {
    REQUIRE(!double_knob(KNOB_NO_POOLS), NOT_SUPPORTED);
    return address_space_limit() > TOO_LITTLE_FOR_POOLS ? SUCCESS : OUT_OF_MEMORY;
}

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size > 0, INVALID_VALUE);
    TRY(capture_check(__func__));
    return heap_allocate(KIND_DEVICE, current_gpu(), size, pointer);
}

EXPORT CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    struct mark end;
    TRY(stream_end(stream, &end));
    TRY(check_pool());
    *pointer = 0;
    return size > 0 ? heap_allocate(KIND_POOL, end.gpu, size, pointer) : SUCCESS;
}

EXPORT CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    enum { ATTACH_GLOBAL = 1, ATTACH_HOST = 2 };
    REQUIRE(size > 0 && (flags == ATTACH_GLOBAL || flags == ATTACH_HOST), INVALID_VALUE);
    void *memory;
    TRY(new_host_pages(size, &memory));
    *pointer = allocation_add(KIND_MANAGED, current_gpu(), (uint64_t)memory, size)->start;
    return SUCCESS;
}

EXPORT CUresult cuMemFree_v2(CUdeviceptr pointer) {
    ENTER(NEEDS_CONTEXT);
    if (!pointer)
        return SUCCESS;
    TRY(capture_check(__func__));
    const struct allocation *found = allocation_at(pointer);
    if (found)
        wait_for_gpu(__func__, found->gpu);
    /* Looked up again, since the wait may have run a cuMemFreeAsync of the same pointer. */
    struct allocation *allocation = heap_allocation(__func__, pointer);
    if (!allocation)
        return INVALID_VALUE;
    heap_free(allocation);
    return SUCCESS;
}

static void run_free(const struct work *work) {
    struct allocation *allocation = heap_allocation("cuMemFreeAsync", work->dst);
    if (allocation)
        heap_free(allocation);
}

EXPORT CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    struct mark end;
    TRY(stream_end(stream, &end));
    TRY(check_pool());
    if (!pointer)
        return SUCCESS;
    REQUIRE(heap_allocation(__func__, pointer), INVALID_VALUE);
    struct work work = {.run = run_free, .dst = pointer};
    if (queue_reached(end))
        run_free(&work);
    else
        queue_submit(end, work);
    return SUCCESS;
}
