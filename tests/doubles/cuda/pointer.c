/* Questions about a pointer. */
#include "driver.h"

#include <string.h>

enum attribute {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    DEVICE_POINTER = 3,
    HOST_POINTER = 4,
    SYNC_MEMOPS = 6,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    IS_LEGACY_IPC_CAPABLE = 10,
    RANGE_START_ADDR = 11,
    RANGE_SIZE = 12,
    MAPPED = 13,
    ALLOWED_HANDLE_TYPES = 14,
    IS_GPU_DIRECT_RDMA_CAPABLE = 15,
    ACCESS_FLAGS = 16,
    MEMPOOL_HANDLE = 17,
    MAPPING_SIZE = 18,
    MAPPING_BASE_ADDR = 19,
    MEMORY_BLOCK_ID = 20
};

enum { TYPE_HOST = 1, TYPE_DEVICE = 2, NO_ORDINAL = -2, FIRST_POOL = 0xb000 };

/* The size of an attribute's value, or 0 if it is unknown. */
static size_t width(int attribute) {
    switch (attribute) {
    case MEMORY_TYPE:
    case SYNC_MEMOPS:
    case IS_MANAGED:
    case DEVICE_ORDINAL:
    case IS_LEGACY_IPC_CAPABLE:
    case MAPPED:
    case IS_GPU_DIRECT_RDMA_CAPABLE:
    case ACCESS_FLAGS:
        return sizeof(uint32_t);
    case CONTEXT:
    case DEVICE_POINTER:
    case HOST_POINTER:
    case BUFFER_ID:
    case RANGE_START_ADDR:
    case RANGE_SIZE:
    case ALLOWED_HANDLE_TYPES:
    case MEMPOOL_HANDLE:
    case MAPPING_SIZE:
    case MAPPING_BASE_ADDR:
    case MEMORY_BLOCK_ID:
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
    struct backing backing = {NULL, allocation->start};
    if (allocation->memory)
        backing = allocation_backing(allocation, pointer);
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
    case IS_LEGACY_IPC_CAPABLE:
        return allocation->kind == KIND_DEVICE;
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
    case ACCESS_FLAGS:
        return (uint64_t)allocation->access;
    case MEMPOOL_HANDLE:
        return pooled ? FIRST_POOL + (uint64_t)allocation->gpu : 0;
    case MAPPING_SIZE:
        return backing.memory ? backing.memory->size : allocation->size;
    case MAPPING_BASE_ADDR:
        return backing.base;
    case MEMORY_BLOCK_ID:
        return backing.memory ? backing.memory->block_id : 0;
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
    TRY(capture_check(__func__));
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
