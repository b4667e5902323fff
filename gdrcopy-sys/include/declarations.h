/* The public ABI of libgdrapi.so.2, versions 2.3 to 2.6, declared for bindgen. */
#ifndef GDRCOPY_SYS_DECLARATIONS_H
#define GDRCOPY_SYS_DECLARATIONS_H

#include <stddef.h>
#include <stdint.h>

/** A connection to the driver. Only the process that opened it may use it. */
typedef struct gdr *gdr_t;

/** One pin. It holds a heap pointer, which dangles after unpin or close. */
typedef struct gdr_mh_s {
    /** Opaque. */
    unsigned long h;
} gdr_mh_t;

/** How the CPU caches a mapping. Since 2.4. */
typedef enum {
    /** Not mapped. */
    GDR_MAPPING_TYPE_NONE = 0,
    /** Write-combined: the default over PCIe. */
    GDR_MAPPING_TYPE_WC = 1,
    /** Cached: the default on coherent platforms. */
    GDR_MAPPING_TYPE_CACHING = 2,
    /** Device memory, where the CPU requires it. */
    GDR_MAPPING_TYPE_DEVICE = 3
} gdr_mapping_type_t;

/** Flags of `gdr_pin_buffer_v2`. Since 2.5. */
typedef enum {
    /** Pin as `gdr_pin_buffer` does. */
    GDR_PIN_FLAG_DEFAULT = 0,
    /** Go through PCIe on a coherent platform. Needs persistent mode and driver 570. */
    GDR_PIN_FLAG_FORCE_PCIE = 1
} gdr_pin_flags_t;

/** Flags of `gdr_map_v2`. Since 2.5. */
typedef enum {
    /** Take the platform's default cache type. */
    GDR_MAP_FLAG_DEFAULT = 0,
    /** Require a write-combined mapping. */
    GDR_MAP_FLAG_REQ_WC_MAPPING = 1,
    /** Require a cached mapping. */
    GDR_MAP_FLAG_REQ_CACHE_MAPPING = 2,
    /** Require a device-memory mapping. */
    GDR_MAP_FLAG_REQ_DEVICE_MAPPING = 3
} gdr_map_flags_t;

/** Questions for `gdr_get_attribute`. Since 2.5. */
typedef enum {
    /** Whether a pin outlives the freeing of its memory. */
    GDR_ATTR_USE_PERSISTENT_MAPPING = 1,
    /** Whether `GDR_PIN_FLAG_FORCE_PCIE` is accepted. */
    GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE = 2,
    /** Whether the connection maps dma-bufs and has no kernel module behind it. Since 2.6. */
    GDR_ATTR_USING_DMA_BUF_MMAP = 3
} gdr_attr_t;

/** What `gdr_get_info_v2` reports about a pin. Since 2.4. */
typedef struct gdr_info_v2 {
    /** The pinned GPU address, rounded down to a page. */
    uint64_t va;
    /** The pinned length in bytes. */
    uint64_t mapped_size;
    /** 64 KiB, or the host's page size in dma-buf mode. */
    uint32_t page_size;
    /** Deprecated. */
    uint64_t tm_cycles;
    /** Deprecated. */
    uint32_t cycles_per_ms;
    unsigned mapped : 1;
    unsigned wc_mapping : 1;
    /** The cache type of the mapping. */
    gdr_mapping_type_t mapping_type;
} gdr_info_v2_t;

/** Connects to the driver. Returns null on failure, and leaves no dependable errno. */
gdr_t gdr_open(void);

/** Unpins what is left and frees `g`. If an unpin fails, `g` is not freed. */
int gdr_close(gdr_t g);

/** Takes BAR1 space for a range of GPU memory; ENOMEM if there is none.
 *
 * Align both ends to 64 KiB, and pass 0 for `p2p_token` and `va_space`. */
int gdr_pin_buffer(gdr_t g, unsigned long addr, size_t size, uint64_t p2p_token,
                   uint32_t va_space, gdr_mh_t *handle);

/** Pins with `gdr_pin_flags_t`. Since 2.5. */
int gdr_pin_buffer_v2(gdr_t g, unsigned long addr, size_t size, uint32_t flags, gdr_mh_t *handle);

/** Gives the BAR1 space back. Frees `handle` even when it fails. */
int gdr_unpin_buffer(gdr_t g, gdr_mh_t handle);

/** Maps a pin from its start. A pin has at most one mapping; a second gives EAGAIN. */
int gdr_map(gdr_t g, gdr_mh_t handle, void **va, size_t size);

/** Maps with `gdr_map_flags_t`. Since 2.5. */
int gdr_map_v2(gdr_t g, gdr_mh_t handle, void **va, size_t size, int flags);

/** Removes a mapping. The pin keeps its BAR1 space. */
int gdr_unmap(gdr_t g, gdr_mh_t handle, void *va, size_t size);

/** Describes a pin. Since 2.4. */
int gdr_get_info_v2(gdr_t g, gdr_mh_t handle, gdr_info_v2_t *info);

/** Tells whether the driver has revoked a pin. Always 0 in persistent mode. */
int gdr_get_callback_flag(gdr_t g, gdr_mh_t handle, int *flag);

/** Copies host memory into a mapping, then fences. Checks no bounds. */
int gdr_copy_to_mapping(gdr_mh_t handle, void *mapped_dst, const void *src, size_t size);

/** Copies out of a mapping into host memory. Checks no bounds. */
int gdr_copy_from_mapping(gdr_mh_t handle, void *dst, const void *mapped_src, size_t size);

/** Reports the library's version. */
void gdr_runtime_get_version(int *major, int *minor);

/** Reports the kernel module's version. **Aborts the process** in 2.6's dma-buf mode. */
int gdr_driver_get_version(gdr_t g, int *major, int *minor);

/** Answers a question about the connection; EINVAL if it is unknown. Since 2.5. */
int gdr_get_attribute(gdr_t g, gdr_attr_t attr, int *value);

/** Names a cache type. Since 2.5. */
int gdr_get_mapping_type_string(gdr_mapping_type_t mapping_type, const char **name);

#endif
