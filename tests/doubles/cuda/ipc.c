/* The IPC handle of a cuMemAlloc allocation, which names its RM object, and the request by which
 * libcuda shares that object with every process. */
#include "driver.h"

#include <string.h>
#include <unistd.h>

#define SHARE_ESCAPE 0x35
#define CONTROL_ESCAPE 0x2a

enum { SHARE_KNOWN, SHARE_BY_CONTROL, SHARE_UNSEEN };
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

struct share_request {
    uint32_t client, object, target, access_mask;
    uint16_t policy_type;
    uint8_t action;
    uint32_t status;
};
_Static_assert(sizeof(struct share_request) == 24, "NVOS57_PARAMETERS");

/* libcuda asks until a request has reached the driver, and then never again for that object. */
static CUresult share(struct memory *memory, uint32_t object) {
    enum { DUPLICATE = 1, WITH_ALL = 1 };
    if (memory->shared)
        return SUCCESS;
    struct share_request request = {LIBCUDA_CLIENT, object, LIBCUDA_CLIENT, DUPLICATE, WITH_ALL, 0, 0};
    long layout = double_knob(KNOB_SHARE_LAYOUT);
    if (layout != SHARE_UNSEEN)
        TRY(libcuda_request(layout == SHARE_KNOWN ? SHARE_ESCAPE : CONTROL_ESCAPE, &request,
                            sizeof request));
    memory->shared = true;
    double_add(COUNT_RM_GRANTS, 1);
    return SUCCESS;
}

EXPORT CUresult cuIpcGetMemHandle(unsigned char *out, CUdeviceptr pointer) {
    ENTER(NEEDS_CONTEXT);
    long layout = double_knob(KNOB_IPC_LAYOUT);
    REQUIRE(layout != LAYOUT_UNSUPPORTED, NOT_SUPPORTED);
    const struct allocation *allocation = allocation_at(pointer);
    if (!allocation || allocation->kind != KIND_DEVICE)
        return INVALID_VALUE;
    struct memory *memory = allocation->memory;
    struct ipc_handle handle = {
        .process = (uint32_t)getpid(),
        .length = allocation->size,
        .offset = (uint32_t)(allocation->start - allocation_backing(allocation, pointer).base),
        .block_id = (uint32_t)memory->block_id,
        .client = LIBCUDA_CLIENT,
        .object = layout == LAYOUT_WRONG_OBJECT ? libcuda_object_like(memory) : memory->object,
    };
    TRY(share(memory, handle.object));
    size_t shift = layout == LAYOUT_MOVED ? sizeof(uint32_t) : 0;
    memset(out, 0, shift);
    memcpy(out + shift, &handle, sizeof handle - shift);
    return SUCCESS;
}

/* Each process has its own GPU memory here, so this has the exporter's length but not its bytes. */
// cppcheck-suppress passedByValue ; CUDA fixes the type
EXPORT CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *pointer, struct ipc_handle handle,
                                      unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= 1 && handle.length > 0, INVALID_VALUE);
    REQUIRE(handle.process != (uint32_t)getpid(), INVALID_CONTEXT);
    return heap_allocate(KIND_IMPORTED, current_gpu(), handle.length, pointer);
}
