/* Page-locked host memory. Nothing is really locked. */
#include "driver.h"

#include <string.h>
#include <sys/mman.h>

static CUresult check_lock_limit(uint64_t size) {
    long room = double_knob(KNOB_HOST_LOCK_LIMIT) - double_add(COUNT_HOST_LOCKED_BYTES, 0);
    return room >= 0 && size <= (uint64_t)room ? SUCCESS : OUT_OF_MEMORY;
}

EXPORT CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    TRY(capture_check(__func__));
    REQUIRE(flags < 8, INVALID_VALUE);
    TRY(check_lock_limit(size));
    *pointer = NULL;
    if (size == 0)
        return SUCCESS;
    void *memory;
    TRY(new_host_pages(size, &memory));
    /* Locked pages are resident at once. Touched later, they would look like a leak. */
    if (rm_branch())
        memset(memory, 0, size);
    allocation_add(KIND_HOST, current_gpu(), (uint64_t)memory, size);
    *pointer = memory;
    return SUCCESS;
}

EXPORT CUresult cuMemFreeHost(void *pointer) {
    ENTER(NEEDS_CONTEXT);
    TRY(capture_check(__func__));
    if (!pointer)
        return SUCCESS;
    struct allocation *allocation = allocation_to_free(__func__, (uint64_t)pointer, KIND_HOST);
    if (!allocation)
        return INVALID_VALUE;
    wait_for_gpu(__func__, -1);
    munmap(pointer, allocation->size);
    allocation_remove(allocation);
    return SUCCESS;
}

EXPORT CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    uint64_t start = (uint64_t)pointer;
    REQUIRE(start && size > 0 && flags < 16 && !is_device_address(start), INVALID_VALUE);
    TRY(check_lock_limit(size));
    REQUIRE(!ranges_overlap(&allocations, start, size), ALREADY_REGISTERED);
    allocation_add(KIND_REGISTERED, current_gpu(), start, size);
    return SUCCESS;
}

EXPORT CUresult cuMemHostUnregister(void *pointer) {
    ENTER(NEEDS_CONTEXT);
    struct allocation *allocation =
        allocation_to_free(__func__, (uint64_t)pointer, KIND_REGISTERED);
    if (!allocation)
        return NOT_REGISTERED;
    wait_for_gpu(__func__, -1);
    allocation_remove(allocation);
    return SUCCESS;
}

EXPORT CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *device, void *host, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    const struct allocation *allocation = allocation_at((uint64_t)host);
    REQUIRE(flags == 0 && allocation && allocation_is_host(allocation), INVALID_VALUE);
    *device = (uint64_t)host;
    return SUCCESS;
}
