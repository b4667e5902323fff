// The usual steps of a client of libgdrapi.
#ifndef MAPPING_H
#define MAPPING_H

#include "support.h"

struct mapping {
    gdr_t g;
    gdr_mh_t handle;
    CUdeviceptr device;
    uint8_t *bytes;
    size_t size;
};

static inline gdr_t open_connection(void) {
    gdr_t g = gdr_open();
    CHECK(g);
    return g;
}

static inline gdr_t open_with_budget(const char *budget) {
    OK(setenv("GDR_WINDOW_BUDGET", budget, 1));
    return open_connection();
}

static inline gdr_t open_sliding(const char *budget) {
    OK(setenv("GDR_WINDOW_SLIDE", "1", 1));
    return open_with_budget(budget);
}

static inline gdr_mh_t pin(gdr_t g, CUdeviceptr device, size_t size) {
    gdr_mh_t handle = {0};
    OK(gdr_pin_buffer(g, device, size, 0, 0, &handle));
    CHECK(handle.h != 0);
    return handle;
}

// The code of a pin that is expected to fail.
static inline int try_pin(gdr_t g, CUdeviceptr device, size_t size) {
    gdr_mh_t handle;
    return gdr_pin_buffer(g, device, size, 0, 0, &handle);
}

static inline uint8_t *map(gdr_t g, gdr_mh_t handle, size_t size) {
    void *bytes = NULL;
    OK(gdr_map(g, handle, &bytes, size));
    CHECK(bytes);
    return bytes;
}

static inline struct mapping pin_and_map(gdr_t g, CUdeviceptr device, size_t size) {
    gdr_mh_t handle = pin(g, device, size);
    return (struct mapping){g, handle, device, map(g, handle, size), size};
}

// Maps new, zeroed memory.
static inline struct mapping new_mapping(gdr_t g, size_t size) {
    return pin_and_map(g, device_alloc(size), size);
}

static inline struct mapping new_sliding_mapping(void) {
    return new_mapping(open_sliding("8M"), 32 * MIB);
}

static inline void store_in_every_page(const struct mapping *m) {
    for (size_t offset = 0; offset < m->size; offset += PAGE)
        *(volatile uint8_t *)(m->bytes + offset) = 1;
}

static inline void die_storing_to(volatile uint8_t *address) {
    expect_death_by(SIGSEGV);
    *address = 7;
}

static inline void unmap_and_unpin(const struct mapping *m) {
    OK(gdr_unmap(m->g, m->handle, m->bytes, m->size));
    OK(gdr_unpin_buffer(m->g, m->handle));
}

// Checks, with the copy calls and with the pointer, that CUDA and the mapping see the same memory.
static inline void check_mapping(const struct mapping *m) {
    uint8_t *host = new_pattern(m->size, 1);
    OK(gdr_copy_to_mapping(m->handle, m->bytes, host, m->size));
    EQUAL(wrong_device_bytes(m->device, m->size, 1), 0);

    fill_device(m->device, m->size, 2);
    OK(gdr_copy_from_mapping(m->handle, host, m->bytes, m->size));
    EQUAL(wrong_bytes(host, m->size, 2), 0);
    for (size_t offset = 0; offset < m->size; offset += PAGE)
        EQUAL(m->bytes[offset], byte_at(offset, 2));

    fill(host, m->size, 3);
    memcpy(m->bytes, host, m->size);
    EQUAL(wrong_device_bytes(m->device, m->size, 3), 0);
    free(host);
}

// Closes the process's last connection, which must leave nothing in the kernel driver.
static inline void close_cleanly(gdr_t g) {
    OK(gdr_close(g));
    COUNTER_IS("rm_windows", 0);
    COUNTER_IS("rm_maps", 0);
    COUNTER_IS("rm_objects", 0);
}

#endif
