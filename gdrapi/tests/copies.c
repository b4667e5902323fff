// The copy calls.
#include "mapping.h"

// Copies both ways, and checks the bytes on either side of each destination too.
static void check_copy(const struct mapping *m, size_t offset, size_t host_offset, size_t size) {
    enum { MARGIN = 64 };
    static size_t seed;
    seed++;
    const size_t whole = MARGIN + offset + size + MARGIN, start = MARGIN + offset;
    fill_device(m->device, whole, seed);

    uint8_t *buffer = new_pattern(MARGIN + host_offset + size + MARGIN, seed + 100);
    const size_t host_start = MARGIN + host_offset, host_end = host_start + size;
    uint8_t *host = buffer + host_start;
    OK(gdr_copy_from_mapping(m->handle, host, m->bytes + start, size));
    EQUAL(wrong_bytes(buffer, host_start, seed + 100), 0);
    EQUAL(wrong_bytes(host, size, seed + start), 0);
    EQUAL(wrong_bytes(buffer + host_end, MARGIN, seed + 100 + host_end), 0);

    fill(host, size, seed + start + 1);
    OK(gdr_copy_to_mapping(m->handle, m->bytes + start, host, size));
    uint8_t *device = read_device(m->device, whole);
    EQUAL(wrong_bytes(device, start, seed), 0);
    EQUAL(wrong_bytes(device + start, size, seed + start + 1), 0);
    EQUAL(wrong_bytes(device + start + size, MARGIN, seed + start + size), 0);
    free(device);
    free(buffer);
}

CASE(small_copies_work_at_any_alignment) {
    static const size_t sizes[] = {0,  1,  2,  3,  4,  7,   8,   9,   15,   16,   17,
                                   31, 32, 63, 64, 65, 127, 256, 257, 1000, 4096, 4099};
    static const size_t host_offsets[] = {0, 1, 8, 35};
    struct mapping m = new_mapping(open_connection(), PAGE);
    for (size_t offset = 0; offset <= 64; offset++)
        for (size_t i = 0; i < LENGTH(sizes); i++)
            for (size_t j = 0; j < LENGTH(host_offsets); j++)
                check_copy(&m, offset, host_offsets[j], sizes[i]);
}

static void check_large_copies(const struct mapping *m) {
    check_copy(m, 0, 0, 16 * MIB);
    check_copy(m, 5, 3, 17 * MIB + 11);
    check_copy(m, 2 * MIB - 65, 0, 2);
    for (size_t size = PAGE; size <= 4 * MIB; size *= 4)
        check_copy(m, PAGE - 67, 9, size + 1);
}

CASE(large_copies_work_at_any_alignment) {
    struct mapping m = new_mapping(open_connection(), 18 * MIB);
    check_large_copies(&m);
    close_cleanly(m.g);
}

CASE(sliding_copies_cause_no_fault) {
    struct mapping m = new_mapping(open_sliding("8M"), 18 * MIB);
    CHECK(signal(SIGSEGV, SIG_DFL) != SIG_DFL);
    check_large_copies(&m);
    close_cleanly(m.g);
}

CASE(large_copies_use_threads) {
    OK(setenv("GDR_WINDOW_THREADS", "3", 1));
    use_gpu(0);
    size_t before = thread_count();
    struct mapping m = new_mapping(open_connection(), 18 * MIB);
    check_copy(&m, 0, 0, 16 * MIB);
    CHECK(thread_count() >= before + 2);
}

static void check_makes_no_cuda_call(struct mapping m) {
    uint8_t *host = new_pattern(m.size, 0);
    long before = cuda_calls();
    CHECK(before > 0);
    for (size_t size = 1; size <= m.size; size *= 4) {
        OK(gdr_copy_to_mapping(m.handle, m.bytes + m.size - size, host, size));
        OK(gdr_copy_from_mapping(m.handle, host, m.bytes, size));
    }
    for (size_t offset = 0; offset < m.size; offset += PAGE)
        m.bytes[offset] = 1;
    EQUAL(cuda_calls(), before);
    free(host);
}

CASE(copies_make_no_cuda_call) {
    check_makes_no_cuda_call(new_mapping(open_connection(), 16 * MIB));
}

CASE(sliding_makes_no_cuda_call) {
    check_makes_no_cuda_call(new_mapping(open_sliding("8M"), 16 * MIB));
}

static void check_copies_are_refused(gdr_mh_t handle, uint8_t *mapped, size_t size) {
    uint8_t host[16];
    fill(host, sizeof host, 0);
    EQUAL(gdr_copy_to_mapping(handle, mapped, host, size), EINVAL);
    EQUAL(gdr_copy_from_mapping(handle, host, mapped, size), EINVAL);
    EQUAL(wrong_bytes(host, sizeof host, 0), 0);
}

CASE(copies_need_a_mapped_handle) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    check_copies_are_refused(pin(m.g, m.device, PAGE), m.bytes, 8);
    EQUAL(m.bytes[0], 0);
    OK(gdr_unmap(m.g, m.handle, m.bytes, m.size));
    check_copies_are_refused(m.handle, m.bytes, 8);
}

CASE(copies_outside_every_mapping_are_refused) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    uint8_t host[16] = {0};
    check_copies_are_refused(m.handle, NULL, 8);
    check_copies_are_refused(m.handle, host, 8);
    check_copies_are_refused(m.handle, m.bytes - 1, 8);
    check_copies_are_refused(m.handle, m.bytes + PAGE - 7, 8);
    check_copies_are_refused(m.handle, m.bytes + PAGE, 1);
    check_copies_are_refused(m.handle, m.bytes + 8, SIZE_MAX);
    EQUAL(host[0] | m.bytes[0] | m.bytes[PAGE - 1], 0);
}

static void copy_own_part(size_t index, void *shared) {
    const struct mapping *m = shared;
    const size_t size = m->size / 6, start = index * size;
    uint8_t *host = new_pattern(size, 0);
    for (size_t seed = 3; seed-- > 0;) {
        fill(host, size, start + seed);
        OK(gdr_copy_to_mapping(m->handle, m->bytes + start, host, size));
        memset(host, 0, size);
        OK(gdr_copy_from_mapping(m->handle, host, m->bytes + start, size));
        EQUAL(wrong_bytes(host, size, start + seed), 0);
    }
    free(host);
}

static void check_threads_copy(struct mapping m) {
    on_threads(6, copy_own_part, &m);
    EQUAL(wrong_device_bytes(m.device, m.size, 0), 0);
    close_cleanly(m.g);
}

CASE(threads_copy_at_once) {
    check_threads_copy(new_mapping(open_connection(), 15 * MIB));
}

CASE(threads_copy_at_once_while_sliding) {
    check_threads_copy(new_mapping(open_sliding("8M"), 15 * MIB));
}
