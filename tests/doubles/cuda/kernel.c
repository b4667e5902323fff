/* The one kernel that the double runs, which is the library's own: compiling, loading and launching
 * it. The model follows src/device/cuda/scatter.ptx. */
#include "driver.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define ENTRY "gdr_window_scatter"
enum { INPUT_PTX = 1, WARP = 32, RUNNING = 1, LEFT = 2 };

static const char code[] = "the code of " ENTRY;
/* The owners of these handles mean nothing. */
static struct ranges linkers, modules;

struct rect {
    uint64_t address, host, pitch;
    uint32_t width, height;
};

struct gate {
    atomic_uint is_open;
    _Alignas(64) atomic_uint states[];
};

struct block {
    const struct rect *table;
    struct gate *gate;
    uint32_t count, is_read, number, blocks, warps;
};

static CUresult check_handle(const struct ranges *live, uint64_t handle, const char *what) {
    if (ranges_find(live, handle))
        return SUCCESS;
    double_violation("use of a dead %s", what);
    return INVALID_HANDLE;
}

EXPORT CUresult cuLinkCreate_v2(unsigned count, const void *options, const void *values,
                                uint64_t *linker) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(count == 0 && !options && !values, INVALID_VALUE);
    *linker = handle_insert(&linkers, &linkers);
    double_add(COUNT_MODULES, 1);
    return SUCCESS;
}

EXPORT CUresult cuLinkAddData_v2(uint64_t linker, int kind, const char *data, size_t size) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&linkers, linker, "linker"));
    REQUIRE(kind == INPUT_PTX && size > 0 && data[size - 1] == 0, INVALID_VALUE);
    return strstr(data, ".entry " ENTRY "(") ? SUCCESS : NOT_SUPPORTED;
}

EXPORT CUresult cuLinkComplete(uint64_t linker, const void **image, size_t *size) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&linkers, linker, "linker"));
    *image = code;
    *size = sizeof code;
    return SUCCESS;
}

EXPORT CUresult cuLinkDestroy(uint64_t linker) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&linkers, linker, "linker"));
    ranges_remove(&linkers, linker);
    double_add(COUNT_MODULES, -1);
    return SUCCESS;
}

EXPORT CUresult cuModuleLoadData(uint64_t *module, const void *image) {
    ENTER(NEEDS_CONTEXT);
    *module = 0;
    REQUIRE(image == code, NOT_SUPPORTED);
    wait_for_gpu(__func__, current_gpu());
    *module = handle_insert(&modules, &modules);
    double_add(COUNT_MODULES, 1);
    return SUCCESS;
}

/* A function has the handle of its module. */
EXPORT CUresult cuModuleGetFunction(uint64_t *function, uint64_t module, const char *name) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&modules, module, "module"));
    REQUIRE(strcmp(name, ENTRY) == 0, NOT_FOUND);
    *function = module;
    return SUCCESS;
}

EXPORT CUresult cuModuleUnload(uint64_t module) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&modules, module, "module"));
    wait_for_gpu(__func__, current_gpu());
    ranges_remove(&modules, module);
    double_add(COUNT_MODULES, -1);
    return SUCCESS;
}

/* A kernel faults on any host memory that is not page-locked. */
static bool reaches(uint64_t start, uint64_t size) {
    const struct allocation *allocation = allocation_at(start);
    if (allocation && allocation_is_host(allocation) && allocations_cover(start, size, 0))
        return true;
    double_violation("the kernel touches host memory that is not page-locked");
    return false;
}

static void copy_share(const struct block *block) {
    uint32_t warps = block->blocks * block->warps;
    uint32_t share = (block->count + warps - 1) / warps;
    if (share > WARP)
        double_violation("a warp of the kernel gets %u rectangles", share);
    uint32_t first = block->number * block->warps * share;
    for (uint32_t i = first; i < smaller(first + block->warps * share, block->count); i++) {
        const struct rect *rect = &block->table[i];
        if (!reaches((uint64_t)rect, sizeof *rect) ||
            !reaches(rect->host, (uint64_t)rect->width * rect->height))
            return;
        for (uint64_t run = 0; run < rect->height; run++) {
            uint64_t address = rect->address + run * rect->pitch;
            int access = block->is_read ? ACCESS_READ : ACCESS_READ_WRITE;
            if (allocations_cover(address, rect->width, access))
                copy_raw(block->is_read ? FROM_DEVICE : TO_DEVICE, address,
                         (void *)(rect->host + run * rect->width), rect->width);
            else
                double_violation("the kernel touches GPU memory to which it has no such access");
        }
    }
}

static void run_block(const struct work *work) {
    const struct block *block = work->staged;
    atomic_uint *state = &block->gate->states[block->number];
    if (!reaches((uint64_t)state, sizeof *state))
        return;
    *state = RUNNING;
    if (block->gate->is_open)
        copy_share(block);
    *state = LEFT;
}

/* Blocks that have a multiprocessor run at once, since the library polls for them in memory. The
 * others stay queued behind the spinning kernel. */
EXPORT CUresult cuLaunchKernel(uint64_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                               unsigned threads, unsigned block_y, unsigned block_z,
                               unsigned shared, CUstream stream, void *const *arguments) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_handle(&modules, function, "function"));
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && shared == 0, INVALID_VALUE);
    REQUIRE(blocks > 0 && threads > 0 && threads <= 1024 && threads % WARP == 0, INVALID_VALUE);
    struct mark end;
    TRY(stream_end(stream, &end));
    if (end.behind_kernel)
        double_violation("a launch behind one that cannot start blocks a hardware queue");
    struct block block = {.table = *(struct rect **)arguments[0],
                          .gate = *(struct gate **)arguments[1],
                          .count = *(uint32_t *)arguments[2],
                          .is_read = *(uint32_t *)arguments[3],
                          .blocks = blocks,
                          .warps = threads / WARP};
    long room = double_knob(KNOB_KERNEL_SPINNING) ? double_knob(KNOB_ROOM_FOR_BLOCKS) : blocks;
    for (block.number = 0; block.number < blocks; block.number++) {
        void *own = memcpy(double_new(sizeof block), &block, sizeof block);
        queue_submit(end, (struct work){.run = run_block, .staged = own});
        end.sequence = queue_now();
        if (block.number < room)
            queue_run_until(end);
        else
            stream_stall(stream);
    }
    return SUCCESS;
}
