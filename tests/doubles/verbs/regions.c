/* Memory regions: the three ways to register memory, and the check of a key. */
#include "fabric.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* The header has a macro of this name, which chooses between two of the functions below. */
#undef ibv_reg_mr

/* The kernel's own ENOTSUPP, which has no name in user space. */
#define KERNEL_NOT_SUPPORTED 524
#define MLX5_DATA_DIRECT 1

/* Each region has two keys, so that using one in place of the other fails. */
static struct ranges keys;
static long locked_bytes;

/* What a caller asks to register. */
struct registration {
    struct ibv_pd *pd;
    uint64_t start; /* an address, or an offset in the dma-buf */
    uint64_t length, iova;
    unsigned access;
    bool is_dma_buf;
    int fd, mlx5_access;
};

static uint64_t host_page(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static int lock_host_pages(struct region *region, const struct registration *asked) {
    uint64_t start = round_down(asked->start, host_page());
    uint64_t size = round_up(asked->start + asked->length, host_page()) - start;
    REQUIRE(size <= INT64_MAX, ENOMEM);
    REQUIRE((long)size <= double_knob(KNOB_MEMLOCK_BYTES) - locked_bytes, ENOMEM);
    /* This call only tells whether every page is mapped. */
    REQUIRE(msync((void *)(uintptr_t)start, size, MS_ASYNC) == 0, EFAULT);
    region->locked_bytes = (long)size;
    locked_bytes += region->locked_bytes;
    return 0;
}

static int pin_by_peermem(struct region *region, const struct registration *asked) {
    REQUIRE(double_knob(KNOB_PEERMEM) && !double_knob(KNOB_NEEDS_PCIE_MAPPING), EFAULT);
    struct pin *pin;
    REQUIRE(double_pin(asked->start, asked->length, GPU_PAGE, &pin) == 0, EFAULT);
    ranges_insert(&region->pins, pin->start, pin->size, pin);
    return 0;
}

static int check_mapping_type(const struct dma_buf *dma_buf, const struct registration *asked) {
    bool is_direct = asked->mlx5_access == MLX5_DATA_DIRECT;
    REQUIRE(is_direct || asked->mlx5_access == 0, EINVAL);
    if (!double_knob(KNOB_NEEDS_PCIE_MAPPING))
        return is_direct ? EINVAL : 0;
    REQUIRE(!is_direct || asked->iova % host_page() == 0, EOPNOTSUPP);
    return is_direct && dma_buf->pcie_mapping ? 0 : KERNEL_NOT_SUPPORTED;
}

/* All of a dma-buf takes BAR1 space, however little of it is registered. */
static int pin_dma_buf(struct region *region, const struct registration *asked) {
    REQUIRE(double_knob(KNOB_DMA_BUF), EOPNOTSUPP);
    struct dma_buf dma_buf;
    TRY(double_dma_buf_describe(asked->fd, &dma_buf));
    REQUIRE(asked->start + asked->length <= dma_buf.size, EINVAL);
    TRY(check_mapping_type(&dma_buf, asked));
    region->address = dma_buf.start + asked->start;
    for (uint64_t offset = 0; offset < dma_buf.size;) {
        struct pin *pin;
        TRY(double_pin_dma_buf(&dma_buf, offset, &pin));
        ranges_insert(&region->pins, pin->start, pin->size, pin);
        offset += pin->size;
    }
    return 0;
}

static int check_arguments(const struct registration *asked) {
    const unsigned writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    const unsigned known =
        writes | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_OPTIONAL_RANGE;
    REQUIRE(!(asked->access & ~known), EINVAL);
    REQUIRE(!(asked->access & writes) || (asked->access & IBV_ACCESS_LOCAL_WRITE), EINVAL);
    REQUIRE(asked->length > 0 && asked->length <= UINT64_MAX - asked->start, EINVAL);
    REQUIRE(asked->start % host_page() == asked->iova % host_page(), EINVAL);
    return 0;
}

void region_release(struct region *region) {
    if (region->public.lkey)
        ranges_remove(&keys, region->public.lkey);
    for (size_t i = 0; i < region->pins.length; i++)
        double_unpin(region->pins.items[i].owner);
    free(region->pins.items);
    locked_bytes -= region->locked_bytes;
}

static void give_keys(struct region *region) {
    static uint32_t next_key = 0x1000;
    region->public.lkey = next_key + LOCAL_KEY;
    region->public.rkey = next_key + REMOTE_KEY;
    ranges_insert(&keys, next_key, 2, region);
    next_key += 2;
}

static struct region *region_new(const char *function, const struct registration *asked) {
    HOLD(&fabric_lock);
    TRY_OR_NULL(enter_kernel(function, asked->pd, KIND_DOMAIN));
    TRY_OR_NULL(check_arguments(asked));
    struct region draft = {
        .public = {.context = asked->pd->context,
                   .pd = asked->pd,
                   .addr = (void *)(uintptr_t)asked->start,
                   .length = asked->length},
        .iova = asked->iova,
        .address = asked->start,
        .access = asked->access,
        .on_gpu = asked->is_dma_buf || double_is_device_address(asked->start),
    };
    int error = asked->is_dma_buf ? pin_dma_buf(&draft, asked)
                : draft.on_gpu    ? pin_by_peermem(&draft, asked)
                                  : lock_host_pages(&draft, asked);
    if (error)
        region_release(&draft);
    TRY_OR_NULL(error);

    struct region *region = object_new(KIND_REGION, sizeof *region);
    *region = draft;
    give_keys(region);
    ((struct domain *)asked->pd)->users++;
    double_add(COUNT_NIC_GPU_REGISTRATIONS, region->on_gpu);
    double_add(COUNT_NIC_DMA_BUF_REGISTRATIONS, asked->is_dma_buf);
    double_add(COUNT_NIC_RELAXED_REGIONS, (asked->access & IBV_ACCESS_RELAXED_ORDERING) != 0);
    return region;
}

static struct ibv_mr *register_memory(const char *function, struct registration asked) {
    struct region *region = region_new(function, &asked);
    long micros = double_knob(KNOB_REGISTER_MICROS);
    if (region && region->on_gpu && micros > 0) {
        struct timespec left = {micros / 1000000, micros % 1000000 * 1000};
        while (nanosleep(&left, &left) != 0 && errno == EINTR) {
        }
    }
    return (struct ibv_mr *)region;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    uint64_t start = (uintptr_t)address;
    return register_memory(
        __func__, (struct registration){pd, start, length, start, (unsigned)access, .fd = -1});
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                       uint64_t iova, unsigned access) {
    return register_memory(
        __func__, (struct registration){pd, (uintptr_t)address, length, iova, access, .fd = -1});
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                        uint64_t iova, int fd, int access) {
    return register_memory(
        __func__, (struct registration){pd, offset, length, iova, (unsigned)access, true, fd, 0});
}

EXPORT struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                           uint64_t iova, int fd, int access, int mlx5_access) {
    struct registration asked = {pd, offset, length, iova, (unsigned)access, true, fd, mlx5_access};
    return register_memory(__func__, asked);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr) {
    HOLD(&fabric_lock);
    TRY(enter_kernel(__func__, mr, KIND_REGION));
    region_release((struct region *)mr);
    ((struct domain *)mr->pd)->users--;
    object_free(mr);
    return 0;
}

bool region_resolve(const struct ibv_pd *pd, enum key key, struct ibv_sge sge, unsigned access,
                    struct span *span) {
    *span = (struct span){0};
    /* A NIC does not look at the key of an empty request. */
    if (sge.length == 0)
        return true;
    const struct region *region = ranges_find(&keys, sge.lkey);
    if (!region || sge.lkey != (key == LOCAL_KEY ? region->public.lkey : region->public.rkey))
        return false;
    uint64_t offset = sge.addr - region->iova, length = region->public.length;
    if (region->public.pd != pd || (region->access & access) != access || offset > length ||
        sge.length > length - offset)
        return false;
    *span = (struct span){region, region->address + offset};
    return true;
}
