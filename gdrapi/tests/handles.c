// Handles that are not valid, forks, and exit.
#include "mapping.h"

static void check_pin_calls_give(int code, gdr_t g, gdr_mh_t handle) {
    void *bytes = NULL;
    gdr_info_t info;
    int flag;
    EQUAL(gdr_map(g, handle, &bytes, PAGE), code);
    EQUAL(gdr_map_v2(g, handle, &bytes, PAGE, 0), code);
    EQUAL(gdr_get_info(g, handle, &info), code);
    EQUAL(gdr_get_callback_flag(g, handle, &flag), code);
    EQUAL(gdr_unmap(g, handle, bytes, PAGE), code);
    EQUAL(gdr_unpin_buffer(g, handle), code);
}

// Makes every call on a connection but gdr_close, with arguments that are otherwise right.
static void check_connection_gives(int code, gdr_t g, const struct mapping *m) {
    gdr_mh_t handle;
    int major, minor;
    EQUAL(gdr_pin_buffer(g, m->device, PAGE, 0, 0, &handle), code);
    EQUAL(gdr_pin_buffer_v2(g, m->device, PAGE, 0, &handle), code);
    EQUAL(gdr_driver_get_version(g, &major, &minor), code);
    EQUAL(gdr_get_attribute(g, GDR_ATTR_USE_PERSISTENT_MAPPING, &major), code);
    check_pin_calls_give(code, g, m->handle);
}

static void check_connection_is_refused(gdr_t g, const struct mapping *m) {
    check_connection_gives(EINVAL, g, m);
    EQUAL(gdr_close(g), EINVAL);
}

static void check_pin_is_refused(gdr_mh_t handle, const struct mapping *m) {
    uint64_t word = 0;
    check_pin_calls_give(EINVAL, m->g, handle);
    EQUAL(gdr_copy_to_mapping(handle, m->bytes, &word, sizeof word), EINVAL);
    EQUAL(gdr_copy_from_mapping(handle, &word, m->bytes, sizeof word), EINVAL);
}

CASE(made_up_connections_are_refused) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    const uintptr_t values[] = {0, 1, 4096, 0xdeadbeef, UINTPTR_MAX, (uintptr_t)m.g + 1,
                                (uintptr_t)&m, m.handle.h};
    for (size_t i = 0; i < LENGTH(values); i++)
        check_connection_is_refused((gdr_t)values[i], &m);
    check_mapping(&m);
}

// gdrcopy's own tests read the struct behind a gdr_t, and pass a copy of it.
CASE(a_copy_of_a_connection_is_refused) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    uint64_t copy[8];
    memcpy(copy, m.g, sizeof copy);
    check_connection_is_refused((gdr_t)copy, &m);
    check_mapping(&m);
}

CASE(a_closed_connection_stays_refused) {
    struct mapping old = new_mapping(open_connection(), PAGE);
    OK(gdr_close(old.g));
    check_connection_is_refused(old.g, &old);
    for (int round = 0; round < 20; round++) {
        struct mapping m = pin_and_map(open_connection(), old.device, PAGE);
        check_connection_is_refused(old.g, &m);
        check_pin_is_refused(old.handle, &m);
        close_cleanly(m.g);
    }
}

CASE(made_up_pins_are_refused) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    const unsigned long values[] = {0, 0xdeadbeef, -1UL, (uintptr_t)&m, (uintptr_t)m.g,
                                    (uintptr_t)m.bytes};
    for (size_t i = 0; i < LENGTH(values); i++)
        check_pin_is_refused((gdr_mh_t){values[i]}, &m);
    for (int bit = 0; bit < 64; bit++)
        check_pin_is_refused((gdr_mh_t){m.handle.h ^ 1UL << bit}, &m);
    check_mapping(&m);
}

CASE(an_ended_pin_stays_refused) {
    struct mapping old = new_mapping(open_connection(), PAGE);
    unmap_and_unpin(&old);
    check_pin_is_refused(old.handle, &old);
    for (int round = 0; round < 300; round++) {
        struct mapping m = pin_and_map(old.g, old.device, PAGE);
        check_pin_is_refused(old.handle, &m);
        unmap_and_unpin(&m);
    }
}

CASE(a_pin_belongs_to_its_connection) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    check_pin_calls_give(EINVAL, open_connection(), m.handle);
    check_mapping(&m);
}

struct race {
    struct mapping mapping;
    atomic_long copies;
};

static void copy_or_unpin(size_t index, void *shared) {
    struct race *race = shared;
    const struct mapping *m = &race->mapping;
    if (index == 0) {
        while (race->copies < 4)
            sleep_micros(100);
        OK(gdr_unpin_buffer(m->g, m->handle));
        return;
    }
    const size_t size = index == 1 ? 8 : m->size;
    uint8_t *host = new_pattern(size, 0);
    int code;
    while ((code = gdr_copy_to_mapping(m->handle, m->bytes, host, size)) == 0)
        race->copies += size == m->size;
    EQUAL(code, EINVAL);
    free(host);
}

CASE(a_pin_may_go_stale_while_threads_copy) {
    gdr_t g = open_connection();
    CUdeviceptr device = device_alloc(MIB);
    for (int round = 0; round < 20; round++)
        on_threads(4, copy_or_unpin, &(struct race){.mapping = pin_and_map(g, device, MIB)});
    close_cleanly(g);
}

static void open_and_pin(const void *unused) {
    (void)unused;
    struct mapping m = new_mapping(open_connection(), 4 * MIB);
    check_mapping(&m);
    close_cleanly(m.g);
}

CASE(a_child_forked_after_open_can_pin) {
    gdr_t g = open_connection();
    OK(in_child(open_and_pin, NULL));
    struct mapping m = new_mapping(g, PAGE);
    check_mapping(&m);
}

static void use_inherited(const void *argument) {
    const struct mapping *m = argument;
    uint64_t word = 0;
    CHECK(gdr_copy_to_mapping(m->handle, m->bytes, &word, sizeof word) != 0);
    CHECK(gdr_copy_from_mapping(m->handle, &word, m->bytes, sizeof word) != 0);
    check_connection_gives(EACCES, m->g, m);
}

static void store_first_byte(const void *argument) {
    const struct mapping *m = argument;
    *(volatile uint8_t *)m->bytes = 0;
}

static void store_last_byte(const void *argument) {
    const struct mapping *m = argument;
    *(volatile uint8_t *)(m->bytes + m->size - 1) = 0;
}

static void check_child_is_shut_out(struct mapping m) {
    check_mapping(&m);
    fill_device(m.device, m.size, 9);
    OK(in_child(use_inherited, &m));
    EQUAL(in_child(store_first_byte, &m), -SIGSEGV);
    EQUAL(in_child(store_last_byte, &m), -SIGSEGV);
    EQUAL(wrong_device_bytes(m.device, m.size, 9), 0);
    check_mapping(&m);
    close_cleanly(m.g);
}

CASE(a_child_cannot_use_a_mapping) {
    check_child_is_shut_out(new_mapping(open_connection(), 4 * MIB));
}

CASE(a_child_cannot_use_a_sliding_mapping) {
    check_child_is_shut_out(new_mapping(open_sliding("8M"), 16 * MIB));
}

static void close_inherited(const void *argument) {
    const struct mapping *m = argument;
    OK(gdr_close(m->g));
}

CASE(a_child_closes_only_its_own_copy_of_a_connection) {
    struct mapping m = new_mapping(open_connection(), PAGE);
    int status = in_child(close_inherited, &m);
    check_mapping(&m);
    OK(status);
}

static struct mapping busy;
static atomic_long rounds[3];

static void *copy_forever(void *count) {
    uint8_t *host = new_pattern(busy.size, 0);
    for (;; ++*(atomic_long *)count)
        gdr_copy_to_mapping(busy.handle, busy.bytes, host, busy.size);
    return NULL;
}

static void *store_forever(void *count) {
    for (;; ++*(atomic_long *)count)
        for (size_t offset = 0; offset < busy.size; offset += PAGE)
            *(volatile uint8_t *)(busy.bytes + offset) = 1;
    return NULL;
}

static void *pin_forever(void *count) {
    for (;; ++*(atomic_long *)count) {
        gdr_mh_t handle;
        if (gdr_pin_buffer(busy.g, busy.device, PAGE, 0, 0, &handle) == 0)
            gdr_unpin_buffer(busy.g, handle);
    }
    return NULL;
}

// Returns once threads are copying, storing and pinning. They run until the process ends.
static void keep_busy(struct mapping m) {
    void *(*const bodies[])(void *) = {copy_forever, store_forever, pin_forever};
    busy = m;
    for (size_t i = 0; i < LENGTH(bodies); i++) {
        pthread_t thread;
        OK(pthread_create(&thread, NULL, bodies[i], &rounds[i]));
    }
    for (size_t i = 0; i < LENGTH(bodies); i++)
        while (rounds[i] < 2)
            sleep_micros(1000);
}

CASE(a_child_does_not_wait_for_the_parents_threads) {
    keep_busy(new_mapping(open_sliding("8M"), 16 * MIB));
    for (int round = 0; round < 20; round++)
        OK(in_child(use_inherited, &busy));
}

CASE(exit_is_safe_while_threads_work) {
    keep_busy(new_mapping(open_connection(), 16 * MIB));
}

CASE(exit_is_safe_while_threads_slide) {
    keep_busy(new_mapping(open_sliding("8M"), 16 * MIB));
}

static void close_busy(void) {
    check_mapping(&busy);
    close_cleanly(busy.g);
}

CASE(an_exit_handler_may_use_and_close_a_mapping) {
    use_gpu(0); // so that CUDA's own exit handler runs after ours
    OK(atexit(close_busy));
    busy = new_mapping(open_sliding("8M"), 16 * MIB);
}
