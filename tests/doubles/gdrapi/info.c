/* Questions about a pin. The layouts are declared apart from gdrcopy-sys, as a check on it. */
#include "gdrapi.h"

enum { BIT_MAPPED = 1, BIT_WC = 2 };

struct info_v1 {
    uint64_t va, mapped_size;
    uint32_t page_size;
    uint64_t tm_cycles;
    uint32_t cycles_per_ms, bits;
};
_Static_assert(sizeof(struct info_v1) == 40, "the first form of gdr_info_t");

static void describe(const struct handle *handle, struct info_v1 *info) {
    info->va = handle->pin->start;
    info->mapped_size = handle->pin->size;
    info->page_size = (uint32_t)handle->page;
    info->tm_cycles = 0;
    info->cycles_per_ms = 0;
    /* The other bits keep whatever the caller had there. */
    info->bits &= ~(uint32_t)(BIT_MAPPED | BIT_WC);
    if (handle->mapping)
        info->bits |= BIT_MAPPED | BIT_WC;
}

EXPORT int gdr_get_info(gdr_t g, gdr_mh_t mh, struct info_v1 *info) {
    HOLD(&tables_lock);
    TRY(INJECTED());
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    REQUIRE(!handle->connection->dma_buf, EBADF);
    describe(handle, info);
    return 0;
}

EXPORT int gdr_get_callback_flag(gdr_t g, gdr_mh_t mh, int *flag) {
    HOLD(&tables_lock);
    TRY(INJECTED());
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    *flag = is_revoked(module_lookup(handle)) && !double_knob(KNOB_GDR_LATE_CALLBACK_FLAG);
    return 0;
}

#if GDRAPI_MINOR >= 4
enum { TYPE_NONE = 0, TYPE_WC = 1 };

struct info_v2 {
    struct info_v1 v1;
    int mapping_type;
};
_Static_assert(sizeof(struct info_v2) == 48, "gdr_info_v2_t");

EXPORT int gdr_get_info_v2(gdr_t g, gdr_mh_t mh, struct info_v2 *info) {
    HOLD(&tables_lock);
    TRY(INJECTED());
    struct handle *handle;
    TRY(find_handle_of(g, mh, &handle));
    describe(handle, &info->v1);
    info->mapping_type = handle->mapping ? TYPE_WC : TYPE_NONE;
    return 0;
}
#endif

#if GDRAPI_MINOR >= 5
EXPORT int gdr_get_mapping_type_string(unsigned type, const char **name) {
    static const char *const names[] = {"GDR_MAPPING_TYPE_NONE", "GDR_MAPPING_TYPE_WC",
                                        "GDR_MAPPING_TYPE_CACHING", "GDR_MAPPING_TYPE_DEVICE"};
    TRY(INJECTED());
    if (type >= LENGTH(names))
        return EINVAL;
    *name = names[type];
    return 0;
}
#endif
