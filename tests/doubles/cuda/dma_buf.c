/* The export of a range as a dma-buf, and the request that it sends to the kernel driver. */
#include "driver.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define EXPORT_ESCAPE 217
#define MAX_OBJECTS 128
#define LABEL_MAGIC UINT64_C(0x6675622d616d6421)
#define NONSENSICAL_SIZE UINT64_C(0xfffffffffe001000)

enum { LAYOUT_KNOWN, LAYOUT_UNKNOWN_SIZE, LAYOUT_WRONG_OFFSET, LAYOUT_NO_REQUEST };

struct header {
    int fd;
    uint32_t client, total_objects, objects, index, padding;
    uint64_t total_size;
};

/* The layout up to branch 565. */
struct old_request {
    struct header header;
    uint32_t handles[MAX_OBJECTS];
    uint64_t offsets[MAX_OBJECTS], sizes[MAX_OBJECTS];
    uint32_t status;
};
_Static_assert(sizeof(struct old_request) == 2600, "nv_ioctl_export_to_dma_buf_fd_t");

struct request {
    struct header header;
    uint8_t mapping_type;
    uint32_t handles[MAX_OBJECTS];
    uint64_t offsets[MAX_OBJECTS], sizes[MAX_OBJECTS];
    uint32_t status;
};
_Static_assert(sizeof(struct request) == 2608, "nv_ioctl_export_to_dma_buf_fd_t");

/* Lists the objects behind a range that begins in the pages of `allocation`. */
static void describe(struct request *request, const struct allocation *allocation, uint64_t start,
                     uint64_t size) {
    struct header *header = &request->header;
    *header = (struct header){.fd = -1, .client = LIBCUDA_CLIENT, .total_size = size};
    for (uint64_t at = start; at < start + size; header->total_objects++) {
        const struct allocation *here = allocation_at(at);
        struct backing backing = allocation_backing(here ? here : allocation, at);
        uint64_t end = smaller(start + size, backing.base + backing.memory->size);
        if (header->objects < MAX_OBJECTS) {
            request->handles[header->objects] = backing.memory->object;
            request->offsets[header->objects] = at - backing.base;
            request->sizes[header->objects++] = end - at;
        }
        at = end;
    }
}

static CUresult send_request(struct request *request) {
    long layout = double_knob(KNOB_EXPORT_LAYOUT);
    if (layout == LAYOUT_NO_REQUEST)
        return SUCCESS;
    if (layout == LAYOUT_WRONG_OFFSET)
        request->offsets[0] += 4 * KIB;
    if (layout == LAYOUT_UNKNOWN_SIZE) {
        unsigned char longer[sizeof *request + 16] = {0};
        memcpy(longer + 16, request, sizeof *request);
        return libcuda_request(EXPORT_ESCAPE, longer, sizeof longer);
    }
    if (rm_branch() >= 570)
        return libcuda_request(EXPORT_ESCAPE, request, sizeof *request);
    struct old_request old = {.header = request->header};
    memcpy(old.handles, request->handles, sizeof old.handles);
    memcpy(old.offsets, request->offsets, sizeof old.offsets);
    memcpy(old.sizes, request->sizes, sizeof old.sizes);
    return libcuda_request(EXPORT_ESCAPE, &old, sizeof old);
}

/* The real libcuda gets the size wrong for a range that starts inside an object of a pool. */
static CUresult ask_rm(const struct allocation *allocation, uint64_t start, uint64_t size,
                       uint8_t mapping_type) {
    struct request request = {.mapping_type = mapping_type};
    describe(&request, allocation, start, size);
    bool turned_down = double_knob(KNOB_FRAGMENTED_POOL) && allocation->kind == KIND_POOL &&
                       size < allocation_backing(allocation, start).memory->size;
    REQUIRE(!turned_down, INVALID_VALUE);
    bool wrong_size = allocation->kind == KIND_POOL && request.offsets[0] > 0;
    if (wrong_size)
        request.sizes[0] = NONSENSICAL_SIZE;
    TRY(send_request(&request));
    return wrong_size ? INVALID_VALUE : SUCCESS;
}

static bool can_export(const struct allocation *allocation) {
    return allocation_is_rdma_capable(allocation) || allocation->kind == KIND_POOL ||
           (allocation->kind == KIND_SEGMENT && rm_branch());
}

/* An exported file begins with this, so that any copy of its descriptor can be traced. */
struct label {
    uint64_t magic;
    struct dma_buf dma_buf;
};

static CUresult new_dma_buf(uint64_t start, uint64_t size, bool pcie_mapping, int *fd) {
    struct label label = {LABEL_MAGIC, {start, size, memory_newest_block_id(), pcie_mapping}};
    int created;
    TRY(new_descriptor("double-dma-buf", size, &created));
    if (pwrite(created, &label, sizeof label, 0) != sizeof label) {
        close(created);
        return OPERATING_SYSTEM;
    }
    *fd = created;
    return SUCCESS;
}

int double_dma_buf_describe(int fd, struct dma_buf *dma_buf) {
    struct label label = {0};
    if (pread(fd, &label, sizeof label, 0) < 0 && errno == EBADF)
        return EBADF;
    *dma_buf = label.dma_buf;
    return label.magic == LABEL_MAGIC ? 0 : EINVAL;
}

EXPORT CUresult cuMemGetHandleForAddressRange(int *fd, CUdeviceptr start, size_t size, int type,
                                              uint64_t flags) {
    ENTER(NEEDS_CONTEXT);
    enum { DMA_BUF_FD = 1, FLAG_PCIE = 1 };
    REQUIRE(!double_knob(KNOB_NO_DMA_BUF_EXPORT) && !double_knob(KNOB_GEFORCE), NOT_SUPPORTED);
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    REQUIRE(type == DMA_BUF_FD && flags <= FLAG_PCIE, INVALID_VALUE);
    REQUIRE(!flags || double_knob(KNOB_DRIVER_VERSION) >= 12080, INVALID_VALUE);
    REQUIRE(!flags || double_knob(KNOB_NEEDS_PCIE_MAPPING), NOT_SUPPORTED);
    REQUIRE(size > 0 && start % page == 0 && size % page == 0, INVALID_VALUE);
    const struct allocation *allocation = allocations_cover(start, size, 0)
                                              ? allocation_at(start)
                                              : allocation_with_pages(start, size, GPU_PAGE);
    /* A pool exports its objects' bytes whether or not they are allocated. */
    for (size_t i = ranges_seek(&allocations, start); !allocation && i < allocations.length; i++) {
        const struct allocation *next = allocations.items[i].owner;
        if (!rm_branch() || next->kind != KIND_POOL || next->start >= start + size)
            break;
        struct backing backing = allocation_backing(next, start > next->start ? start : next->start);
        if (backing.base == start && backing.memory->size == size)
            allocation = next;
    }
    if (!allocation || !can_export(allocation))
        return INVALID_VALUE;
    if (rm_branch())
        TRY(ask_rm(allocation, start, size, (uint8_t)flags));
    return new_dma_buf(start, size, flags == FLAG_PCIE, fd);
}
