/* CPU mappings of pins, and copies through them. */
#include "gdrapi.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t whole_host_pages(size_t size) {
    return round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
}

static int map(struct handle *handle, void **va, size_t size) {
    REQUIRE(!handle->mapping, EAGAIN);
    const struct handle *found = module_lookup(handle);
    const struct pin *pin = found->pin;
    REQUIRE(!found->mapping, EBUSY);
    REQUIRE(found->aligned && size > 0 && size <= pin->size && !is_revoked(found), EINVAL);
    size_t length = whole_host_pages(size);
    uint64_t offset = pin->fd_offset + (double_knob(KNOB_GDR_WRONG_PAGE) ? GPU_PAGE : 0);
    void *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, pin->fd, (off_t)offset);
    REQUIRE(mapping != MAP_FAILED, errno);
    if (!handle->connection->dma_buf)
        madvise(mapping, length, MADV_DONTFORK);
    if (!is_persistent(handle->connection))
        double_pin_revokes(handle->pin, mapping, length);
    *va = handle->mapping = mapping;
    handle->mapped_size = length;
    double_add(COUNT_MAPPINGS, 1);
    return 0;
}

void remove_mapping(struct handle *handle) {
    if (!handle->mapping)
        return;
    double_pin_revokes(handle->pin, NULL, 0);
    munmap(handle->mapping, handle->mapped_size);
    handle->mapping = NULL;
    handle->unmap_failed = false;
    double_add(COUNT_MAPPINGS, -1);
}

EXPORT int gdr_map(gdr_t g, gdr_mh_t mh, void **va, size_t size) {
    EXCLUSIVE();
    TRY(INJECTED());
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    return map(handle, va, size);
}

#if GDRAPI_MINOR >= 5
EXPORT int gdr_map_v2(gdr_t g, gdr_mh_t mh, void **va, size_t size, int flags) {
    enum { REQUIRE_WC = 1, REQUIRE_DEVICE = 3 };
    EXCLUSIVE();
    TRY(INJECTED());
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    REQUIRE(flags >= 0 && flags <= REQUIRE_DEVICE, EINVAL);
    REQUIRE(flags <= REQUIRE_WC, handle->connection->dma_buf ? EINVAL : EOPNOTSUPP);
    return map(handle, va, size);
}
#endif

EXPORT int gdr_unmap(gdr_t g, gdr_mh_t mh, void *va, size_t size) {
    EXCLUSIVE();
    int injected = INJECTED();
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    REQUIRE(handle->mapping, EINVAL);
    if (va != handle->mapping || whole_host_pages(size) != handle->mapped_size) {
        double_violation("gdr_unmap of %zu bytes at %p, which is not the pin's mapping", size, va);
        return EINVAL;
    }
    if (injected)
        handle->unmap_failed = true;
    else
        remove_mapping(handle);
    return injected;
}

static int check_copy(const char *function, gdr_mh_t mh, const void *mapped, size_t size) {
    HOLD(&tables_lock);
    TRY(double_call(function, EIO));
    struct handle *handle;
    TRY(find_handle(mh, &handle));
    REQUIRE(handle->mapping, EINVAL);
    uintptr_t offset = (uintptr_t)mapped - (uintptr_t)handle->mapping;
    if (offset <= handle->mapped_size && size <= handle->mapped_size - offset)
        return 0;
    double_violation("%s of %zu bytes at %p leaves the mapping", function, size, mapped);
    return EINVAL;
}

EXPORT int gdr_copy_to_mapping(gdr_mh_t mh, void *mapped, const void *host, size_t size) {
    TRY(check_copy(__func__, mh, mapped, size));
    memcpy(mapped, host, size);
    return 0;
}

EXPORT int gdr_copy_from_mapping(gdr_mh_t mh, void *host, const void *mapped, size_t size) {
    TRY(check_copy(__func__, mh, mapped, size));
    memcpy(host, mapped, size);
    return 0;
}
