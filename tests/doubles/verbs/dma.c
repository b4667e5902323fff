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
    if (is_on_gpu(to) && is_on_gpu(from))
        copy_between_gpus(to, from, size);
    else if (is_on_gpu(to))
        copy_with_gpu(TO_GPU, to, host_pointer(from), size);
    else if (is_on_gpu(from))
        copy_with_gpu(FROM_GPU, from, host_pointer(to), size);
    else if (size > 0)
        memmove(host_pointer(to), host_pointer(from), size);
}
