// The header from C++: its layouts, its macros, and the linkage of its functions.
#include <gdrapi.h>

#include <type_traits>

static_assert(sizeof(gdr_mh_t) == 8 && sizeof(gdr_info_t) == 48);
static_assert(std::is_same_v<gdr_info_t, struct gdr_info_v2>);
static_assert(offsetof(gdr_info_t, mapped_size) == 8 && offsetof(gdr_info_t, page_size) == 16);
static_assert(offsetof(gdr_info_t, tm_cycles) == 24 && offsetof(gdr_info_t, cycles_per_ms) == 32);
static_assert(offsetof(gdr_info_t, mapping_type) == 40);

static_assert(GPU_PAGE_SIZE == 1 << GPU_PAGE_SHIFT && GPU_PAGE_OFFSET == GPU_PAGE_SIZE - 1);
static_assert((0x7f0012345678 & GPU_PAGE_MASK) == 0x7f0012340000);
static_assert(std::is_same_v<decltype(GPU_PAGE_SIZE), unsigned long>);

#if GDR_API_VERSION != 0x20006 || MINIMUM_GDRDRV_VERSION != 0x20000
#error "the versions must work in the preprocessor"
#endif

int main() {
    int major = 0, minor = 0;
    gdr_runtime_get_version(&major, &minor);
    bool right = major == GDR_API_VERSION >> MAJOR_VERSION_SHIFT &&
                 minor == (GDR_API_VERSION & MINOR_VERSION_MASK);
    return right ? 0 : 1;
}
