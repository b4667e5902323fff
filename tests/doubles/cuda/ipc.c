/* The IPC handle of a cuMemAlloc allocation, which names its RM object. */
#include "driver.h"

#include <string.h>
#include <unistd.h>

enum { LAYOUT_KNOWN, LAYOUT_MOVED, LAYOUT_WRONG_OBJECT, LAYOUT_UNSUPPORTED };

struct ipc_handle {
    uint32_t unknown_0[2];
    uint32_t process;
    uint32_t unknown_3;
    uint64_t length;
    uint32_t unknown_6;
    uint32_t offset;
    uint32_t unknown_8[2];
    uint32_t block_id;
    uint32_t unknown_11;
    uint32_t client, object;
    uint32_t unknown_14[2];
};
_Static_assert(sizeof(struct ipc_handle) == 64, "CUipcMemHandle");

EXPORT CUresult cuIpcGetMemHandle(unsigned char *out, CUdeviceptr pointer) {
    ENTER(NEEDS_CONTEXT);
    long layout = double_knob(KNOB_IPC_LAYOUT);
    REQUIRE(layout != LAYOUT_UNSUPPORTED, NOT_SUPPORTED);
    const struct allocation *allocation = allocation_at(pointer);
    if (!allocation || allocation->kind != KIND_DEVICE)
        return INVALID_VALUE;
    const struct memory *memory = allocation->memory;
    struct ipc_handle handle = {
        .process = (uint32_t)getpid(),
        .length = allocation->size,
        .offset = (uint32_t)(allocation->start - allocation_backing(allocation, pointer).base),
        .block_id = (uint32_t)memory->block_id,
        .client = LIBCUDA_CLIENT,
        .object = layout == LAYOUT_WRONG_OBJECT ? libcuda_object_like(memory) : memory->object,
    };
    size_t shift = layout == LAYOUT_MOVED ? sizeof(uint32_t) : 0;
    memset(out, 0, shift);
    memcpy(out + shift, &handle, sizeof handle - shift);
    return SUCCESS;
}
