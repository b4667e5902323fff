// Usage: reload [PART_OF_A_NAME...]
// Clients that load the library themselves, as NCCL and NVSHMEM do. This one is not linked to it.
#include "support.h"

#include <dlfcn.h>

struct library {
    void *handle;
    __typeof__(gdr_open) *open;
    __typeof__(gdr_close) *close;
    __typeof__(gdr_pin_buffer) *pin_buffer;
    __typeof__(gdr_map) *map;
    __typeof__(gdr_copy_to_mapping) *copy_to_mapping;
};

#define FIND(library, name) CHECK(*(void **)&(library).name = dlsym((library).handle, "gdr_" #name))

static struct library load(const char *name) {
    struct library library = {.handle = dlopen(name, RTLD_NOW)};
    CHECK(library.handle && dlsym(library.handle, "gdr_window_drop_in"));
    FIND(library, open);
    FIND(library, close);
    FIND(library, pin_buffer);
    FIND(library, map);
    FIND(library, copy_to_mapping);
    return library;
}

#define SIZE (16 * MIB)

// Maps the memory, copies a pattern to it, and returns the mapping.
static uint8_t *write_pattern(const struct library *library, gdr_t g, CUdeviceptr device,
                              size_t seed) {
    gdr_mh_t handle;
    void *bytes;
    uint8_t *host = new_pattern(SIZE, seed);
    OK(library->pin_buffer(g, device, SIZE, 0, 0, &handle));
    OK(library->map(g, handle, &bytes, SIZE));
    OK(library->copy_to_mapping(handle, bytes, host, SIZE));
    EQUAL(wrong_device_bytes(device, SIZE, seed), 0);
    free(host);
    return bytes;
}

static void load_use_and_unload(size_t index, void *device) {
    use_gpu(0);
    for (size_t round = 0; round < 3; round++) {
        struct library library = load(round % 2 ? "libgdrapi.so" : "libgdrapi.so.2");
        gdr_t g = library.open();
        CHECK(g);
        write_pattern(&library, g, *(CUdeviceptr *)device, index + round);
        OK(library.close(g));
        OK(dlclose(library.handle));
    }
}

// The thread ends after the last dlclose, and runs the library's thread-local destructors then.
CASE(the_library_loads_again_after_dlclose) {
    CHECK(!dlsym(RTLD_DEFAULT, "gdr_open"));
    CUdeviceptr device = device_alloc(SIZE);
    on_threads(1, load_use_and_unload, &device);
    COUNTER_IS("rm_maps", 0);
}

CASE(a_mapping_slides_after_dlclose) {
    OK(setenv("GDR_WINDOW_SLIDE", "1", 1));
    OK(setenv("GDR_WINDOW_BUDGET", "8M", 1));
    struct library library = load("libgdrapi.so.2");
    gdr_t g = library.open();
    CHECK(g);
    CUdeviceptr device = device_alloc(SIZE);
    uint8_t *bytes = write_pattern(&library, g, device, 0);
    OK(dlclose(library.handle));
    fill(bytes, SIZE, 1);
    EQUAL(wrong_device_bytes(device, SIZE, 1), 0);
    OK(load("libgdrapi.so").close(g));
    COUNTER_IS("rm_maps", 0);
}
