/* The BAR1 aperture of each GPU: the driver's side of a pin. */
#include "driver.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* BAR1 space. A pin shares the extents that it overlaps, and gets new ones for the gaps between
 * them. An extent stays whole until its last pin has gone. A dma-buf shares nothing. */
struct extent {
    uint64_t start, end;
    const void *space; /* the memory, or a dma-buf's own record */
    long pins;
    struct extent *next;
};

struct record {
    struct pin pin; /* first, so that a pin's address is its record's */
    struct memory *memory;
    const void *space;
    void *revocable;
    size_t revocable_size;
    bool freed, may_overlap;
    struct record *next;
};

static struct record *records;
static struct extent *extents;
static long pinned_bytes[MAX_GPUS];

static bool overlaps(const struct record *record, uint64_t start, uint64_t size) {
    return !record->freed && record->pin.start < start + size &&
           start < record->pin.start + record->pin.size;
}

static void check_disjoint(uint64_t start, uint64_t size) {
    for (const struct record *record = records; record; record = record->next) {
        const struct pin *pin = &record->pin;
        if (!record->may_overlap && overlaps(record, start, size) &&
            (pin->start != start || pin->size != size)) {
            double_violation("a pin of %" PRIu64 " bytes at %#" PRIx64 " overlaps one of %" PRIu64
                             " bytes at %#" PRIx64,
                             size, start, pin->size, pin->start);
            return;
        }
    }
}

static void count(const struct record *record, long bytes) {
    pinned_bytes[record->memory->gpu] += bytes;
    count_with_peak(COUNT_PINNED_BYTES, COUNT_PEAK_PINNED_BYTES, bytes);
}

uint64_t pins_bar1_bytes(int gpu) {
    return (uint64_t)pinned_bytes[gpu];
}

/* The lowest of a pin's extents that ends after `at`. */
static struct extent *next_extent(const struct record *record, uint64_t at) {
    struct extent *lowest = NULL;
    for (struct extent *extent = extents; extent; extent = extent->next)
        if (extent->space == record->space && extent->end > at &&
            extent->start < record->pin.start + record->pin.size &&
            (!lowest || extent->start < lowest->start))
            lowest = extent;
    return lowest;
}

/* Returns the bytes of new extents that a pin needs, and takes its extents if `take` is set. */
static long walk_extents(const struct record *record, bool take) {
    long added = 0;
    for (uint64_t at = record->pin.start, end = at + record->pin.size; at < end;) {
        struct extent *extent = next_extent(record, at);
        if (extent && extent->start <= at) {
            extent->pins += take;
            at = extent->end;
            continue;
        }
        uint64_t gap_end = extent ? extent->start : end;
        if (take) {
            extent = double_new(sizeof *extent);
            *extent = (struct extent){at, gap_end, record->space, 1, extents};
            extents = extent;
        }
        added += (long)(gap_end - at);
        at = gap_end;
    }
    return added;
}

static void release_extents(const struct record *record) {
    for (struct extent **link = &extents; *link;) {
        struct extent *extent = *link;
        bool is_ours = extent->space == record->space && extent->end > record->pin.start &&
                       extent->start < record->pin.start + record->pin.size;
        if (is_ours && --extent->pins == 0) {
            count(record, -(long)(extent->end - extent->start));
            *link = extent->next;
            free(extent);
        } else {
            link = &extent->next;
        }
    }
}

/* Takes BAR1 space for a new record, or frees the record. */
static int add_record(struct record *record, struct pin **pin) {
    long room = double_knob(KNOB_PIN_LIMIT) - double_knob(KNOB_TENANT_BYTES);
    uint64_t largest_run = (uint64_t)double_knob(KNOB_BAR1_LARGEST_RUN);
    if (pinned_bytes[record->memory->gpu] + walk_extents(record, false) > room ||
        (largest_run && record->pin.size > largest_run)) {
        double_add(COUNT_REFUSED_PINS, 1);
        free(record);
        return ENOMEM;
    }
    record->next = records;
    records = record;
    record->memory->holds++;
    count(record, walk_extents(record, true));
    double_add(COUNT_PINS, 1);
    *pin = &record->pin;
    return 0;
}

int double_pin(uint64_t address, uint64_t size, uint64_t page, struct pin **pin) {
    HOLD(&driver_lock);
    if (size == 0 || size > INT64_MAX || !is_device_address(address))
        return EINVAL;
    uint64_t start = round_down(address, page), length = round_up(address + size, page) - start;
    const struct allocation *allocation = allocation_with_pages(start, length, GPU_PAGE);
    if (!allocation || !allocation_is_rdma_capable(allocation))
        return EINVAL;
    if (!double_knob(KNOB_OVERLAPPING_PINS))
        check_disjoint(start, length);

    struct record *record = double_new(sizeof *record);
    *record = (struct record){
        .pin = {start, length, memory_fd, allocation->fd_offset + start - allocation->start},
        .memory = allocation->memory,
    };
    record->space = page == GPU_PAGE ? (const void *)record->memory : record;
    return add_record(record, pin);
}

int double_pin_dma_buf(const struct dma_buf *dma_buf, uint64_t offset, struct pin **pin) {
    HOLD(&driver_lock);
    uint64_t start = dma_buf->start + offset, size = dma_buf->size - offset;
    const struct allocation *allocation = allocation_with_pages(start, size, GPU_PAGE);
    if (!allocation)
        allocation = allocation_with_pages(start, 1, GPU_PAGE);
    if (!allocation || !allocation->memory)
        return EINVAL;
    struct backing backing = allocation_backing(allocation, start);
    if (backing.memory->block_id > dma_buf->newest_block_id)
        return EINVAL;
    size = smaller(size, round_up(allocation->start + allocation->size, GPU_PAGE) - start);
    size = smaller(size, backing.base + backing.memory->size - start);

    struct record *record = double_new(sizeof *record);
    *record = (struct record){
        .pin = {start, size, memory_fd, backing.memory->fd_offset + start - backing.base},
        .memory = backing.memory,
        .space = record,
        .may_overlap = true,
    };
    return add_record(record, pin);
}

bool double_is_device_address(uint64_t address) {
    return is_device_address(address);
}

void double_unpin(struct pin *pin) {
    HOLD(&driver_lock);
    struct record *record = (struct record *)pin, **link = &records;
    while (*link != record)
        link = &(*link)->next;
    *link = record->next;
    release_extents(record);
    double_add(COUNT_PINS, -1);
    memory_drop_hold(record->memory);
    free(record);
}

bool double_pin_was_freed(const struct pin *pin) {
    HOLD(&driver_lock);
    return ((const struct record *)pin)->freed;
}

/* A mapping past the end of a file faults as one with no page table entries does. */
void double_revoke(void *mapping, size_t size) {
    int empty = memfd_create("double-revoked", MFD_CLOEXEC);
    /* cppcheck-suppress leakReturnValNotUsed ; it replaces a mapping that the caller owns */
    if (mmap(mapping, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, empty, 0) == MAP_FAILED)
        abort();
    close(empty);
}

void double_pin_revokes(struct pin *pin, void *mapping, size_t size) {
    HOLD(&driver_lock);
    struct record *record = (struct record *)pin;
    record->revocable = mapping;
    record->revocable_size = size;
    if (mapping && record->freed)
        double_revoke(mapping, size);
}

static void report_freed(struct record *record) {
    record->freed = true;
    if (record->revocable)
        double_revoke(record->revocable, record->revocable_size);
    if (!double_knob(KNOB_FREE_WHILE_PINNED))
        double_violation("memory at %#" PRIx64 " is freed while pinned", record->pin.start);
}

/* Small allocations share pages, so a pin stays valid while any allocation accounts for it. */
void pins_check_freed(uint64_t start, uint64_t size) {
    uint64_t first = round_down(start, GPU_PAGE), length = round_up(start + size, GPU_PAGE) - first;
    for (struct record *record = records; record; record = record->next)
        if (overlaps(record, first, length) &&
            !allocation_with_pages(record->pin.start, record->pin.size, GPU_PAGE))
            report_freed(record);
}

/* A context takes its cuMemAlloc memory with it. VMM memory belongs to no context. */
void pins_check_context_destroyed(int gpu) {
    for (struct record *record = records; record; record = record->next)
        if (!record->freed && record->memory->gpu == gpu && !record->memory->handle)
            report_freed(record);
}
