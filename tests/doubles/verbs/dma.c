/* How a NIC moves bytes: by pointer on the host, and through the memory file on a GPU. */
#include "fabric.h"

#include <string.h>
#include <unistd.h>

enum direction { FROM_GPU, TO_GPU };

static bool is_on_gpu(struct span span) {
    return span.region && span.region->on_gpu;
}

static char *host_pointer(struct span span) {
    return (char *)(uintptr_t)span.address;
}

/* Returns where a span is in this process's memory, or null if only the memory file has it. */
static char *mapped(struct span span, uint64_t size) {
    if (!is_on_gpu(span))
        return host_pointer(span);
    const struct pin *pin = ranges_find(&span.region->pins, span.address);
    uint64_t offset = span.address - pin->start;
    return size <= pin->size - offset ? double_mapped_memory(pin->fd_offset + offset, size) : NULL;
}

bool dma_reaches(struct span span) {
    return !is_on_gpu(span) || !double_knob(KNOB_ACS_BLOCKS);
}

static void copy_with_gpu(enum direction direction, struct span gpu, char *host, uint64_t size) {
    for (uint64_t done = 0; done < size;) {
        const struct pin *pin = ranges_find(&gpu.region->pins, gpu.address + done);
        uint64_t offset = gpu.address + done - pin->start;
        size_t part = smaller(size - done, pin->size - offset);
        off_t at = (off_t)(pin->fd_offset + offset);
        ssize_t moved = direction == TO_GPU ? pwrite(pin->fd, host + done, part, at)
                                            : pread(pin->fd, host + done, part, at);
        if (moved <= 0) {
            double_violation("a work request uses the unmapped host memory at %p", host + done);
            return;
        }
        done += (uint64_t)moved;
    }
}

static void copy_between_gpus(struct span to, struct span from, uint64_t size) {
    static char buffer[256 * KIB];
    while (size > 0) {
        uint64_t part = smaller(size, sizeof buffer);
        copy_with_gpu(FROM_GPU, from, buffer, part);
        copy_with_gpu(TO_GPU, to, buffer, part);
        from.address += part;
        to.address += part;
        size -= part;
    }
}

void dma_copy(struct span to, struct span from, uint64_t size) {
    if (size == 0)
        return;
    char *target = mapped(to, size), *source = mapped(from, size);
    if (target && source)
        memmove(target, source, size);
    else if (source)
        copy_with_gpu(TO_GPU, to, source, size);
    else if (target)
        copy_with_gpu(FROM_GPU, from, target, size);
    else
        copy_between_gpus(to, from, size);
}
