/* Virtual memory management: handles, reservations, and the segments that join them. */
#include "driver.h"

#include <inttypes.h>

enum { TYPE_PINNED = 1, LOCATION_DEVICE = 1, HANDLE_POSIX_FD = 1 };

struct location {
    int type, id;
};

struct properties {
    int type, handle_types;
    struct location location;
    void *win32_metadata;
    unsigned char compression, rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
};
_Static_assert(sizeof(struct properties) == 32, "CUmemAllocationProp");

struct access {
    struct location location;
    int flags;
};

/* The handles that the caller holds. Each owns one reference to its memory. */
static struct ranges handles;
static struct ranges reservations;

const struct range *reservation_at(CUdeviceptr address) {
    if (!ranges_overlap(&reservations, address, 1))
        return NULL;
    return &reservations.items[ranges_seek(&reservations, address)];
}

static CUresult gpu_of_location(struct location location, int *gpu) {
    REQUIRE(!double_knob(KNOB_NO_VMM), NOT_SUPPORTED);
    REQUIRE(location.type == LOCATION_DEVICE, INVALID_VALUE);
    return gpu_of_ordinal(location.id, gpu);
}

static CUresult memory_of_handle(uint64_t handle, struct memory **memory) {
    *memory = ranges_find(&handles, handle);
    if (*memory)
        return SUCCESS;
    double_violation("use of the dead memory handle %#" PRIx64, handle);
    return INVALID_VALUE;
}

/* Whether the range is exactly a run of whole segments. */
static bool is_whole_segments(CUdeviceptr start, uint64_t size) {
    if (size == 0 || !allocations_cover(start, size, 0))
        return false;
    const struct allocation *first = allocation_at(start), *last = allocation_at(start + size - 1);
    return first->kind == KIND_SEGMENT && first->start == start &&
           last->start + last->size == start + size;
}

EXPORT CUresult cuMemGetAllocationGranularity(size_t *granularity,
                                              const struct properties *properties, int option) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_location(properties->location, &gpu));
    REQUIRE(properties->type == TYPE_PINNED && (option == 0 || option == 1), INVALID_VALUE);
    *granularity = GRANULARITY;
    return SUCCESS;
}

EXPORT CUresult cuMemCreate(uint64_t *handle, size_t size, const struct properties *properties,
                            uint64_t flags) {
    ENTER(NEEDS_INIT);
    int gpu;
    TRY(gpu_of_location(properties->location, &gpu));
    REQUIRE(size > 0 && size % GRANULARITY == 0 && flags == 0, INVALID_VALUE);
    REQUIRE(properties->type == TYPE_PINNED && !properties->win32_metadata, INVALID_VALUE);
    REQUIRE((properties->handle_types & ~HANDLE_POSIX_FD) == 0, NOT_SUPPORTED);
    REQUIRE(!properties->rdma_capable || !double_knob(KNOB_GEFORCE), INVALID_DEVICE);
    struct memory *memory;
    TRY(memory_create(gpu, size, &memory));
    memory->rdma_capable = properties->rdma_capable;
    memory->exportable = properties->handle_types == HANDLE_POSIX_FD;
    memory->compressed = properties->compression;
    memory->retains = 1;
    *handle = memory->handle = handle_insert(&handles, memory);
    double_add(COUNT_HANDLES, 1);
    return SUCCESS;
}

EXPORT CUresult cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
    ENTER(NEEDS_INIT);
    const struct allocation *segment = allocation_at((uint64_t)address);
    if (!segment || segment->kind != KIND_SEGMENT)
        return INVALID_VALUE;
    struct memory *memory = segment->memory;
    if (memory->retains++ == 0)
        ranges_insert(&handles, memory->handle, 1, memory);
    memory->references++;
    double_add(COUNT_HANDLES, 1);
    *handle = memory->handle;
    return SUCCESS;
}

EXPORT CUresult cuMemRelease(uint64_t handle) {
    ENTER(NEEDS_INIT);
    struct memory *memory;
    TRY(memory_of_handle(handle, &memory));
    if (--memory->retains == 0)
        ranges_remove(&handles, handle);
    memory_release(memory);
    double_add(COUNT_HANDLES, -1);
    return SUCCESS;
}

EXPORT CUresult cuMemGetAllocationPropertiesFromHandle(struct properties *properties,
                                                       uint64_t handle) {
    ENTER(NEEDS_INIT);
    struct memory *memory;
    TRY(memory_of_handle(handle, &memory));
    *properties = (struct properties){
        .type = TYPE_PINNED,
        .handle_types = memory->exportable ? HANDLE_POSIX_FD : 0,
        .location = {LOCATION_DEVICE, ordinal_of_gpu(memory->gpu)},
        .compression = memory->compressed,
        .rdma_capable = memory->rdma_capable,
    };
    return SUCCESS;
}

EXPORT CUresult cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags) {
    ENTER(NEEDS_INIT);
    struct memory *memory;
    TRY(memory_of_handle(handle, &memory));
    REQUIRE(memory->exportable && type == HANDLE_POSIX_FD && flags == 0, INVALID_VALUE);
    if (rm_branch())
        return file_export(memory, fd);
    return new_descriptor("double-shareable", memory->size, fd);
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t align, CUdeviceptr hint,
                                    uint64_t flags) {
    ENTER(NEEDS_INIT);
    REQUIRE(!double_knob(KNOB_NO_VMM), NOT_SUPPORTED);
    REQUIRE(size > 0 && size % GRANULARITY == 0 && hint % GRANULARITY == 0, INVALID_VALUE);
    REQUIRE((align & (align - 1)) == 0 && flags == 0, INVALID_VALUE);
    TRY(addresses_take(size, align > GRANULARITY ? align : GRANULARITY, start));
    ranges_insert(&reservations, *start, size, NULL);
    double_add(COUNT_RESERVATIONS, 1);
    return SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    ENTER(NEEDS_INIT);
    const struct range *reservation = reservation_at(start);
    if (!reservation || reservation->start != start || reservation->size != size) {
        double_violation("%zu bytes at %#" PRIx64 " are not a reservation", size, start);
        return INVALID_VALUE;
    }
    REQUIRE(!ranges_overlap(&allocations, start, size), INVALID_VALUE);
    ranges_remove(&reservations, start);
    addresses_give_back(start, size);
    double_add(COUNT_RESERVATIONS, -1);
    return SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, uint64_t handle,
                         uint64_t flags) {
    ENTER(NEEDS_INIT);
    struct memory *memory;
    TRY(memory_of_handle(handle, &memory));
    REQUIRE(start % GRANULARITY == 0 && flags == 0, INVALID_VALUE);
    REQUIRE(offset == 0 && size == memory->size, NOT_SUPPORTED);
    const struct range *reservation = reservation_at(start);
    REQUIRE(reservation && start + size <= reservation->start + reservation->size, INVALID_VALUE);
    REQUIRE(!ranges_overlap(&allocations, start, size), INVALID_VALUE);
    struct allocation *segment = allocation_add(KIND_SEGMENT, memory->gpu, start, size);
    segment->memory = memory;
    segment->fd_offset = memory->fd_offset;
    memory->references++;
    return SUCCESS;
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const struct access *list,
                               size_t count) {
    ENTER(NEEDS_INIT);
    REQUIRE(count > 0 && is_whole_segments(start, size), INVALID_VALUE);
    if (double_knob(KNOB_WSL2))
        for (CUdeviceptr at = start; at < start + size; at += allocation_at(at)->size)
            REQUIRE(!allocation_at(at)->memory->rdma_capable, UNKNOWN);
    for (size_t i = 0; i < count; i++) {
        int gpu, flags = list[i].flags;
        TRY(gpu_of_location(list[i].location, &gpu));
        REQUIRE(flags == 0 || flags == ACCESS_READ || flags == ACCESS_READ_WRITE, INVALID_VALUE);
        for (CUdeviceptr at = start; at < start + size;) {
            struct allocation *segment = allocation_at(at);
            if (segment->gpu == gpu)
                segment->access = flags;
            at += segment->size;
        }
    }
    return SUCCESS;
}

EXPORT CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER(NEEDS_INIT);
    REQUIRE(is_whole_segments(start, size), INVALID_VALUE);
    for (CUdeviceptr at = start; at < start + size;) {
        struct allocation *segment = allocation_at(at);
        struct memory *memory = segment->memory;
        at += segment->size;
        allocation_remove(segment);
        memory_release(memory);
    }
    return SUCCESS;
}
