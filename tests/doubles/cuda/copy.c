/* The copy engine: copies and fills, and when each of them happens. */
#include "driver.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* How much of a copy from pageable memory can still be under way when the call returns. */
#define STAGING_BYTES (64 * KIB)

static unsigned char scratch[256 * KIB];

/* Returns where a device range is mapped, if it is within one physical memory; or else null. */
static char *mapped(CUdeviceptr device, uint64_t size) {
    const struct allocation *allocation = allocation_at(device);
    if (!allocation || !allocation->memory || size > allocation->start + allocation->size - device)
        return NULL;
    struct backing backing = allocation_backing(allocation, device);
    uint64_t offset = device - backing.base;
    if (size > backing.memory->size - offset)
        return NULL;
    return double_mapped_memory(backing.memory->fd_offset + offset, size);
}

/* Moves bytes between host memory and a device range, one physical memory at a time. */
void copy_raw(enum direction direction, CUdeviceptr device, void *host, uint64_t size) {
    char *bytes = host, *in_file = mapped(device, size);
    if (in_file) {
        memmove(direction == TO_DEVICE ? in_file : bytes, direction == TO_DEVICE ? bytes : in_file,
                size);
        return;
    }
    while (size > 0) {
        const struct allocation *allocation = allocation_at(device);
        ssize_t done = -1;
        if (allocation) {
            size_t length = smaller(size, allocation->start + allocation->size - device);
            if (allocation->memory) {
                struct backing backing = allocation_backing(allocation, device);
                uint64_t offset = device - backing.base;
                off_t position = (off_t)(backing.memory->fd_offset + offset);
                length = smaller(length, backing.memory->size - offset);
                done = direction == TO_DEVICE ? pwrite(memory_fd, bytes, length, position)
                                              : pread(memory_fd, bytes, length, position);
            } else {
                void *shared = (void *)device;
                memmove(direction == TO_DEVICE ? shared : bytes,
                        direction == TO_DEVICE ? bytes : shared, length);
                done = (ssize_t)length;
            }
        }
        if (done <= 0) {
            double_violation("a copy between %#" PRIx64 " and %p touches unmapped memory", device,
                             (void *)bytes);
            return;
        }
        device += (uint64_t)done;
        bytes += done;
        size -= (uint64_t)done;
    }
}

static void run_to_device(const struct work *work) {
    copy_raw(TO_DEVICE, work->dst, (void *)work->src, work->size);
}

static void run_to_host(const struct work *work) {
    copy_raw(FROM_DEVICE, work->src, (void *)work->dst, work->size);
}

static void run_within_device(const struct work *work) {
    char *source = mapped(work->src, work->size);
    if (source) {
        copy_raw(TO_DEVICE, work->dst, source, work->size);
        return;
    }
    for (uint64_t done = 0; done < work->size; done += sizeof scratch) {
        uint64_t length = smaller(work->size - done, sizeof scratch);
        copy_raw(FROM_DEVICE, work->src + done, scratch, length);
        copy_raw(TO_DEVICE, work->dst + done, scratch, length);
    }
}

static void run_fill(const struct work *work) {
    memset(scratch, work->value, smaller(work->size, sizeof scratch));
    for (uint64_t done = 0; done < work->size; done += sizeof scratch)
        copy_raw(TO_DEVICE, work->dst + done, scratch, smaller(work->size - done, sizeof scratch));
}

static CUresult check_device(CUdeviceptr start, uint64_t size, int access) {
    return allocations_cover(start, size, access) ? SUCCESS : INVALID_VALUE;
}

/* A host range must be wholly pageable, or lie wholly in one page-locked allocation. */
static CUresult check_host(uint64_t start, uint64_t size) {
    REQUIRE(start && !is_device_address(start), INVALID_VALUE);
    return allocation_at(start) ? check_device(start, size, 0) : SUCCESS;
}

CUresult copy_to_device(const char *function, CUdeviceptr dst, const void *host, uint64_t size,
                        CUstream stream) {
    struct mark end;
    TRY(stream_end(stream, &end));
    if (size == 0)
        return SUCCESS;
    struct work work = {.run = run_to_device, .dst = dst, .src = (uint64_t)host, .size = size};
    TRY(check_device(dst, size, ACCESS_READ_WRITE));
    TRY(check_host(work.src, size));
    if (!allocation_at(work.src)) {
        uint64_t staged = smaller(size, STAGING_BYTES), direct = size - staged;
        if (direct > 0) {
            wait_for_mark(function, end);
            copy_raw(TO_DEVICE, dst, (void *)work.src, direct);
        }
        work.staged = memcpy(double_new(staged), (const char *)host + direct, staged);
        work.dst += direct;
        work.src = (uint64_t)work.staged;
        work.size = staged;
    }
    queue_submit(end, work);
    return SUCCESS;
}

CUresult copy_to_host(const char *function, void *host, CUdeviceptr src, uint64_t size,
                        CUstream stream) {
    struct mark end;
    TRY(stream_end(stream, &end));
    if (size == 0)
        return SUCCESS;
    struct work work = {.run = run_to_host, .dst = (uint64_t)host, .src = src, .size = size};
    TRY(check_device(src, size, ACCESS_READ));
    TRY(check_host(work.dst, size));
    if (allocation_at(work.dst)) {
        queue_submit(end, work);
    } else {
        wait_for_mark(function, end);
        run_to_host(&work);
    }
    return SUCCESS;
}

static CUresult within_device(CUdeviceptr dst, CUdeviceptr src, uint64_t size, CUstream stream) {
    struct mark end;
    TRY(stream_end(stream, &end));
    if (size == 0)
        return SUCCESS;
    TRY(check_device(dst, size, ACCESS_READ_WRITE));
    TRY(check_device(src, size, ACCESS_READ));
    queue_submit(end,
                 (struct work){.run = run_within_device, .dst = dst, .src = src, .size = size});
    return SUCCESS;
}

static CUresult fill(CUdeviceptr dst, unsigned char value, uint64_t size, CUstream stream) {
    struct mark end;
    TRY(stream_end(stream, &end));
    if (size == 0)
        return SUCCESS;
    TRY(check_device(dst, size, ACCESS_READ_WRITE));
    queue_submit(end, (struct work){.run = run_fill, .dst = dst, .size = size, .value = value});
    return SUCCESS;
}

static CUresult finish(const char *function) {
    struct mark end;
    TRY(stream_end(DEFAULT_STREAM, &end));
    wait_for_mark(function, end);
    return SUCCESS;
}

/* Ends a blocking call that CUDA lets return before its bytes are in place. */
static CUresult finish_unless_lazy(const char *function, CUdeviceptr dst) {
    const struct allocation *allocation = allocation_at(dst);
    bool lazy = double_knob(KNOB_LAZY_BLOCKING_COPIES) && !double_knob(KNOB_KERNEL_SPINNING);
    return lazy && allocation && !allocation->sync_memops ? SUCCESS : finish(function);
}

EXPORT CUresult cuMemcpyHtoD_v2(CUdeviceptr dst, const void *src, size_t size) {
    ENTER(NEEDS_CONTEXT);
    TRY(copy_to_device(__func__, dst, src, size, DEFAULT_STREAM));
    return allocation_at((uint64_t)src) ? finish(__func__) : finish_unless_lazy(__func__, dst);
}

EXPORT CUresult cuMemcpyDtoH_v2(void *dst, CUdeviceptr src, size_t size) {
    ENTER(NEEDS_CONTEXT);
    TRY(copy_to_host(__func__, dst, src, size, DEFAULT_STREAM));
    return allocation_at((uint64_t)dst) ? finish(__func__) : SUCCESS;
}

EXPORT CUresult cuMemcpyDtoD_v2(CUdeviceptr dst, CUdeviceptr src, size_t size) {
    ENTER(NEEDS_CONTEXT);
    TRY(within_device(dst, src, size, DEFAULT_STREAM));
    return finish_unless_lazy(__func__, dst);
}

EXPORT CUresult cuMemsetD8_v2(CUdeviceptr dst, unsigned char value, size_t size) {
    ENTER(NEEDS_CONTEXT);
    TRY(fill(dst, value, size, DEFAULT_STREAM));
    return finish_unless_lazy(__func__, dst);
}

EXPORT CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t size,
                                     CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    return copy_to_device(__func__, dst, src, size, stream);
}

EXPORT CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t size, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    return copy_to_host(__func__, dst, src, size, stream);
}

EXPORT CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dst, CUdeviceptr src, size_t size,
                                     CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    return within_device(dst, src, size, stream);
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size,
                                CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    return fill(dst, value, size, stream);
}
