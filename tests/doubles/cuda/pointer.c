/* Questions about a pointer, and the export of a range as a dma-buf. */
#include "driver.h"

#include <string.h>
#include <unistd.h>

enum attribute {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    DEVICE_POINTER = 3,
    HOST_POINTER = 4,
    SYNC_MEMOPS = 6,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    RANGE_START_ADDR = 11,
    RANGE_SIZE = 12,
    MAPPED = 13,
    ALLOWED_HANDLE_TYPES = 14,
    IS_GPU_DIRECT_RDMA_CAPABLE = 15,
    MEMPOOL_HANDLE = 17
};

enum { TYPE_HOST = 1, TYPE_DEVICE = 2, NO_ORDINAL = -2, FIRST_POOL = 0xb000 };

/* The size of an attribute's value, or 0 if it is unknown. */
static size_t width(int attribute) {
    switch (attribute) {
    case MEMORY_TYPE:
    case SYNC_MEMOPS:
    case IS_MANAGED:
    case DEVICE_ORDINAL:
    case MAPPED:
    case IS_GPU_DIRECT_RDMA_CAPABLE:
        return sizeof(uint32_t);
    case CONTEXT:
    case DEVICE_POINTER:
    case HOST_POINTER:
    case BUFFER_ID:
    case RANGE_START_ADDR:
    case RANGE_SIZE:
    case ALLOWED_HANDLE_TYPES:
    case MEMPOOL_HANDLE:
        return sizeof(uint64_t);
    default:
        return 0;
    }
}

static uint64_t value_of(int attribute, CUdeviceptr pointer) {
    const struct allocation *allocation = allocation_at(pointer);
    if (!allocation)
        return attribute == DEVICE_ORDINAL ? (uint64_t)NO_ORDINAL : 0;
    const struct range *reservation = reservation_at(pointer);
    bool pooled = allocation->kind == KIND_POOL;
    switch (attribute) {
    case CONTEXT:
        return reservation || pooled ? 0 : context_of_gpu(allocation->gpu);
    case MEMORY_TYPE:
        return allocation_is_host(allocation) ? TYPE_HOST : TYPE_DEVICE;
    case DEVICE_POINTER:
        return pointer;
    case HOST_POINTER:
        return allocation->memory ? 0 : pointer;
    case SYNC_MEMOPS:
        return allocation->sync_memops;
    case BUFFER_ID:
        return allocation->buffer_id;
    case IS_MANAGED:
        return allocation->kind == KIND_MANAGED;
    case DEVICE_ORDINAL:
        return (uint64_t)ordinal_of_gpu(allocation->gpu);
    case RANGE_START_ADDR:
        return reservation ? reservation->start : allocation->start;
    case RANGE_SIZE:
        return reservation ? reservation->size : allocation->size;
    case MAPPED:
        return 1;
    case ALLOWED_HANDLE_TYPES:
        return allocation->memory && allocation->memory->exportable;
    case IS_GPU_DIRECT_RDMA_CAPABLE:
        return allocation_is_rdma_capable(allocation);
    case MEMPOOL_HANDLE:
        return pooled ? FIRST_POOL + (uint64_t)allocation->gpu : 0;
    default:
        return 0;
    }
}

static CUresult get_attribute(void *out, int attribute, CUdeviceptr pointer) {
    REQUIRE(width(attribute) > 0, INVALID_VALUE);
    uint64_t wide = value_of(attribute, pointer);
    uint32_t narrow = (uint32_t)wide;
    if (width(attribute) == sizeof wide)
        memcpy(out, &wide, sizeof wide);
    else
        memcpy(out, &narrow, sizeof narrow);
    return SUCCESS;
}

EXPORT CUresult cuPointerGetAttribute(void *out, int attribute, CUdeviceptr pointer) {
    ENTER(NEEDS_INIT);
    REQUIRE(allocation_at(pointer), INVALID_VALUE);
    return get_attribute(out, attribute, pointer);
}

/* Unlike the call for one attribute, this succeeds on a pointer that CUDA does not know. */
EXPORT CUresult cuPointerGetAttributes(unsigned count, const int *attributes, void **out,
                                       CUdeviceptr pointer) {
    ENTER(NEEDS_INIT);
    for (unsigned i = 0; i < count; i++)
        TRY(get_attribute(out[i], attributes[i], pointer));
    return SUCCESS;
}

EXPORT CUresult cuPointerSetAttribute(const unsigned *value, int attribute, CUdeviceptr pointer) {
    ENTER(NEEDS_INIT);
    struct allocation *allocation = allocation_at(pointer);
    if (!allocation || attribute != SYNC_MEMOPS)
        return INVALID_VALUE;
    REQUIRE(allocation->kind != KIND_SEGMENT, NOT_SUPPORTED);
    allocation->sync_memops = *value != 0;
    return SUCCESS;
}

EXPORT CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr pointer) {
    ENTER(NEEDS_CONTEXT);
    const struct allocation *allocation = allocation_at(pointer);
    if (!allocation)
        return NOT_FOUND;
    if (start)
        *start = allocation->start;
    if (size)
        *size = allocation->size;
    return SUCCESS;
}

EXPORT CUresult cuMemGetHandleForAddressRange(int *fd, CUdeviceptr start, size_t size, int type,
                                              uint64_t flags) {
    ENTER(NEEDS_CONTEXT);
    enum { DMA_BUF_FD = 1, FLAG_PCIE = 1 };
    REQUIRE(!double_knob(KNOB_NO_DMA_BUF_EXPORT) && !double_knob(KNOB_GEFORCE), NOT_SUPPORTED);
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    REQUIRE(type == DMA_BUF_FD && flags <= FLAG_PCIE, INVALID_VALUE);
    REQUIRE(size > 0 && start % page == 0 && size % page == 0, INVALID_VALUE);
    const struct allocation *allocation = allocations_cover(start, size, 0)
                                              ? allocation_at(start)
                                              : allocation_with_pages(start, size, GPU_PAGE);
    if (!allocation || !(allocation_is_rdma_capable(allocation) || allocation->kind == KIND_POOL))
        return INVALID_VALUE;
    return new_descriptor("double-dma-buf", size, fd);
}
