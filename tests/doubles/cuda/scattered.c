/* The calls that give the copy engine many ranges at once. */
#include "driver.h"

#include <stdlib.h>

enum { ON_HOST = 1, ON_DEVICE = 2, IN_STREAM_ORDER = 1 };

struct attributes {
    // cppcheck-suppress unusedStructMember
    unsigned access_order, hints[4], flags;
};

struct side {
    uint64_t x, y;
    unsigned kind;
    // cppcheck-suppress unusedStructMember
    uint64_t host, device, array, pitch;
};

struct copy_2d {
    struct side from, to;
    uint64_t width, height;
};

static CUresult copy(const char *function, uint64_t dst, uint64_t src, uint64_t size,
                     CUstream stream) {
    return is_device_address(dst) ? copy_to_device(function, dst, (void *)src, size, stream)
                                  : copy_to_host(function, (void *)dst, src, size, stream);
}

static void check_apart(const uint64_t *dsts, const uint64_t *sizes, size_t count) {
    struct ranges seen = {0};
    for (size_t i = 0; i < count; i++) {
        if (ranges_overlap(&seen, dsts[i], sizes[i]))
            double_violation("two copies of one batch have the same destination");
        else
            ranges_insert(&seen, dsts[i], sizes[i], &seen);
    }
    free(seen.items);
}

/* CUDA keeps no order within a batch, so this goes from the last copy to the first. */
static CUresult batch(const char *function, const uint64_t *dsts, const uint64_t *srcs,
                      const uint64_t *sizes, size_t count, const struct attributes *attributes,
                      const size_t *firsts, size_t sets, CUstream stream) {
    REQUIRE(count > 0 && stream > DEFAULT_STREAM, INVALID_VALUE);
    REQUIRE(sets == 1 && firsts[0] == 0 && attributes->flags <= 1, INVALID_VALUE);
    REQUIRE(attributes->access_order == IN_STREAM_ORDER, INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        REQUIRE(sizes[i] > 0, INVALID_VALUE);
    check_apart(dsts, sizes, count);
    for (size_t i = count; i-- > 0;)
        TRY(copy(function, dsts[i], srcs[i], sizes[i], stream));
    return SUCCESS;
}

/* This is the form of CUDA 12.8. An older driver has neither function. */
EXPORT CUresult cuMemcpyBatchAsync(const uint64_t *dsts, const uint64_t *srcs,
                                   const uint64_t *sizes, size_t count,
                                   const struct attributes *attributes, const size_t *firsts,
                                   size_t sets, size_t *failed, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(double_knob(KNOB_DRIVER_VERSION) >= 12080, NOT_SUPPORTED);
    *failed = SIZE_MAX;
    return batch(__func__, dsts, srcs, sizes, count, attributes, firsts, sets, stream);
}

EXPORT CUresult cuMemcpyBatchAsync_v2(const uint64_t *dsts, const uint64_t *srcs,
                                      const uint64_t *sizes, size_t count,
                                      const struct attributes *attributes, const size_t *firsts,
                                      size_t sets, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    REQUIRE(double_knob(KNOB_DRIVER_VERSION) >= 13000, NOT_SUPPORTED);
    return batch(__func__, dsts, srcs, sizes, count, attributes, firsts, sets, stream);
}

static CUresult check_side(const struct side *side, uint64_t width) {
    REQUIRE(side->kind == ON_HOST || side->kind == ON_DEVICE, INVALID_VALUE);
    REQUIRE(side->pitch >= side->x + width && side->pitch <= INT32_MAX, INVALID_VALUE);
    return SUCCESS;
}

static uint64_t run_of(const struct side *side, uint64_t run) {
    uint64_t start = side->kind == ON_HOST ? side->host : side->device;
    return start + side->x + (side->y + run) * side->pitch;
}

EXPORT CUresult cuMemcpy2DAsync_v2(const struct copy_2d *rect, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    TRY(check_side(&rect->from, rect->width));
    TRY(check_side(&rect->to, rect->width));
    REQUIRE(rect->from.kind != rect->to.kind, NOT_SUPPORTED);
    for (uint64_t run = 0; run < rect->height; run++)
        TRY(copy(__func__, run_of(&rect->to, run), run_of(&rect->from, run), rect->width, stream));
    return SUCCESS;
}
