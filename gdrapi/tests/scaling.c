// Usage: scaling
// A benchmark of sliding mode: a small copy beside many mappings, and raw copies by many threads.
#include "mapping.h"

enum { MAPPINGS = 10000, COPIES = 100000, ROUNDS = 5 };

// Returns the nanoseconds of an 8-byte write, in the best of several rounds.
static double time_small_copies(const struct mapping *m) {
    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = now();
        for (uint64_t word = 0; word < COPIES; word++)
            OK(gdr_copy_to_mapping(m->handle, m->bytes, &word, sizeof word));
        const double each = (now() - start) * 1e9 / COPIES;
        best = each < best ? each : best;
    }
    return best;
}

static void compare_small_copies(const struct mapping *m) {
    static struct mapping others[MAPPINGS];
    const double alone = time_small_copies(m);
    for (size_t i = 0; i < MAPPINGS; i++)
        others[i] = pin_and_map(m->g, m->device, m->size);
    const double beside = time_small_copies(m);
    for (size_t i = 0; i < MAPPINGS; i++)
        unmap_and_unpin(&others[i]);
    const double after = time_small_copies(m);
    printf("an 8-byte write takes %.0f ns; %.2f times that beside %d sliding mappings, and %.2f "
           "times after them\n",
           alone, beside / alone, MAPPINGS, after / alone);
}

struct transfer {
    struct mapping from, to;
    size_t threads;
};

static void copy_own_part(size_t index, void *shared) {
    const struct transfer *transfer = shared;
    const size_t part = transfer->to.size / transfer->threads;
    memcpy(transfer->to.bytes + index * part, transfer->from.bytes + index * part, part);
}

// Returns the bytes that are copied in a second.
static double time_raw_copies(struct transfer transfer) {
    fill_device(transfer.from.device, transfer.from.size, transfer.threads);
    const double start = now();
    on_threads(transfer.threads, copy_own_part, &transfer);
    const double seconds = now() - start;
    EQUAL(wrong_device_bytes(transfer.to.device, transfer.to.size, transfer.threads), 0);
    return (double)transfer.to.size / seconds;
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (on_doubles())
        puts("simulated: these figures come from the doubles");
    struct mapping resident = new_mapping(open_sliding("188M"), 170 * MIB);
    struct mapping from = new_mapping(resident.g, 64 * MIB), to = new_mapping(resident.g, 64 * MIB);
    compare_small_copies(&to);
    const double alone = time_raw_copies((struct transfer){from, to, 1});
    printf("memcpy between sliding mappings, with 18 MiB for them: %.0f MB/s on one thread\n",
           alone / 1e6);
    for (size_t threads = 4; threads <= 64; threads *= 4)
        printf("  %2zu threads: %.2f times that\n", threads,
               time_raw_copies((struct transfer){from, to, threads}) / alone);
    close_cleanly(resident.g);
    return 0;
}
