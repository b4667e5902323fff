/* The BAR1 aperture of each GPU: the driver's side of a pin. */
#include "driver.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

struct record {
    struct pin pin; /* first, so that a pin's address is its record's */
    struct memory *memory;
    bool freed;
    struct record *next;
};

static struct record *records;
static long pinned_bytes[MAX_GPUS];

static bool overlaps(const struct record *record, uint64_t start, uint64_t size) {
    return !record->freed && record->pin.start < start + size &&
           start < record->pin.start + record->pin.size;
}

static void check_disjoint(uint64_t start, uint64_t size) {
    for (const struct record *record = records; record; record = record->next) {
        const struct pin *pin = &record->pin;
        if (overlaps(record, start, size) && (pin->start != start || pin->size != size)) {
            double_violation("a pin of %" PRIu64 " bytes at %#" PRIx64 " overlaps one of %" PRIu64
                             " bytes at %#" PRIx64,
                             size, start, pin->size, pin->start);
            return;
        }
    }
}

static void count(const struct record *record, long sign) {
    long bytes = sign * (long)record->pin.size;
    pinned_bytes[record->memory->gpu] += bytes;
    double_add(COUNT_PINS, sign);
    long above_peak =
        double_add(COUNT_PINNED_BYTES, bytes) - double_add(COUNT_PEAK_PINNED_BYTES, 0);
    if (above_peak > 0)
        double_add(COUNT_PEAK_PINNED_BYTES, above_peak);
}

int double_pin(uint64_t address, uint64_t size, uint64_t page, struct pin **pin) {
    HOLD(&driver_lock);
    if (size == 0 || size > INT64_MAX || !is_device_address(address))
        return EINVAL;
    uint64_t start = round_down(address, page), length = round_up(address + size, page) - start;
    const struct allocation *allocation = allocation_with_pages(start, length, GPU_PAGE);
    if (!allocation || !allocation_is_rdma_capable(allocation))
        return EINVAL;
    check_disjoint(start, length);
    long room = double_knob(KNOB_PIN_LIMIT) - double_knob(KNOB_TENANT_BYTES);
    if (pinned_bytes[allocation->gpu] + (long)length > room) {
        double_add(COUNT_REFUSED_PINS, 1);
        return ENOMEM;
    }

    struct record *record = double_new(sizeof *record);
    *record = (struct record){
        .pin = {start, length, memory_fd, allocation->fd_offset + start - allocation->start},
        .memory = allocation->memory,
        .next = records,
    };
    records = record;
    record->memory->references++;
    count(record, 1);
    *pin = &record->pin;
    return 0;
}

void double_unpin(struct pin *pin) {
    HOLD(&driver_lock);
    struct record *record = (struct record *)pin, **link = &records;
    while (*link != record)
        link = &(*link)->next;
    *link = record->next;
    count(record, -1);
    memory_release(record->memory);
    free(record);
}

bool double_pin_was_freed(const struct pin *pin) {
    HOLD(&driver_lock);
    return ((const struct record *)pin)->freed;
}

static void report_freed(struct record *record) {
    record->freed = true;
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
