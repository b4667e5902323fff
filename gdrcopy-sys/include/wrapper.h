/* bindgen's input: the public declarations, and the first form of gdr_get_info. */
#ifdef GDRCOPY_SYS_HEADER
#include GDRCOPY_SYS_HEADER
#else
#include "declarations.h"
#endif

/* An installed header redirects this name to gdr_get_info_v2. The symbol itself is still
 * exported, and it is the only form that 2.3 has. */
#undef gdr_get_info

/** What the symbol `gdr_get_info` reports about a pin, in every version. */
typedef struct gdr_info_v1 {
    /** The pinned GPU address, rounded down to a page. */
    uint64_t va;
    /** The pinned length in bytes. */
    uint64_t mapped_size;
    /** 64 KiB. */
    uint32_t page_size;
    /** Deprecated. */
    uint64_t tm_cycles;
    /** Deprecated. */
    uint32_t cycles_per_ms;
    unsigned mapped : 1;
    unsigned wc_mapping : 1;
} gdr_info_v1_t;

/** Describes a pin. Gives EBADF in 2.6's dma-buf mode, so prefer `gdr_get_info_v2`. */
int gdr_get_info(gdr_t g, gdr_mh_t handle, gdr_info_v1_t *info);
