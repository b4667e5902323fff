/*
 * gdr-window's drop-in libgdrapi: the interface of gdrcopy 2.6, with no kernel module.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * - A function that returns int gives 0 or a positive errno.
 * - Any thread may make any call, with or without a CUDA context.
 * - A stale or unknown handle, a pin of another gdr_t, or a null output pointer gives EINVAL.
 * - A forked child inherits no mapping. It may close an inherited gdr_t; other calls give EACCES.
 *
 * Environment variables:
 *
 *   GDR_WINDOW_BUDGET=220M    The BAR1 space that pins may take on each GPU.
 *   GDR_WINDOW_SLIDE=1        A pin that does not fit the budget succeeds. See gdr_map.
 *   GDRCOPY_ENABLE_LOGGING=1  Failures print their cause and a remedy to stderr.
 */
#ifndef GDR_WINDOW_GDRAPI_H
#define GDR_WINDOW_GDRAPI_H

#include <stdarg.h> /* unused here, but gdrcopy's header provides it to programs */
#include <stddef.h>
#include <stdint.h>

/* A version as one number has the major part in its high half and the minor in its low half. */
#define MAJOR_VERSION_SHIFT 16
#define MINOR_VERSION_MASK UINT32_C(0xffff)

#define GDR_API_MAJOR_VERSION 2
#define GDR_API_MINOR_VERSION 6
#define GDR_API_VERSION (GDR_API_MAJOR_VERSION * 0x10000 + GDR_API_MINOR_VERSION)

/* For programs that compare these with the result of gdr_driver_get_version. */
#define MINIMUM_GDRDRV_MAJOR_VERSION 2
#define MINIMUM_GDRDRV_MINOR_VERSION 0
#define MINIMUM_GDRDRV_VERSION                                                                     \
    (MINIMUM_GDRDRV_MAJOR_VERSION * 0x10000 + MINIMUM_GDRDRV_MINOR_VERSION)

/* Pins are made of 64 KiB pages. `address & GPU_PAGE_MASK` is the start of an address's page, and
 * `address & GPU_PAGE_OFFSET` its offset in that page. */
#define GPU_PAGE_SHIFT 16
#define GPU_PAGE_SIZE 0x10000UL
#define GPU_PAGE_OFFSET 0xffffUL
#define GPU_PAGE_MASK (~0xffffUL)

#ifdef __cplusplus
extern "C" {
#endif

/* A connection, which owns its pins. */
typedef struct gdr *gdr_t;

/* A pin. */
typedef struct gdr_mh_s {
    unsigned long h; /* opaque, and never 0 */
} gdr_mh_t;

typedef enum gdr_pin_flags {
    GDR_PIN_FLAG_DEFAULT = 0,
    GDR_PIN_FLAG_FORCE_PCIE = 1 /* where GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE is 1 */
} gdr_pin_flags_t;

/* The cache type that gdr_map_v2 must give. The default accepts the platform's own. */
typedef enum gdr_map_flags {
    GDR_MAP_FLAG_DEFAULT = 0,
    GDR_MAP_FLAG_REQ_WC_MAPPING = 1,
    GDR_MAP_FLAG_REQ_CACHE_MAPPING = 2,
    GDR_MAP_FLAG_REQ_DEVICE_MAPPING = 3
} gdr_map_flags_t;

/* How the CPU caches a mapping. */
typedef enum gdr_mapping_type {
    GDR_MAPPING_TYPE_NONE = 0, /* not mapped */
    GDR_MAPPING_TYPE_WC = 1,   /* write-combined, as every mapping is on x86 */
    GDR_MAPPING_TYPE_CACHING = 2,
    GDR_MAPPING_TYPE_DEVICE = 3,
    GDR_MAPPING_TYPE_MAX = 4 /* one past the last type */
} gdr_mapping_type_t;

/* Questions for gdr_get_attribute. */
typedef enum gdr_attr {
    GDR_ATTR_USE_PERSISTENT_MAPPING = 1,      /* 1: a pin keeps its memory after cuMemFree */
    GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE = 2, /* 1 where the reported version is 2.6 */
    GDR_ATTR_USING_DMA_BUF_MMAP = 3,          /* 0 */
    GDR_ATTR_MAX = 4                          /* one past the last attribute */
} gdr_attr_t;

/* The description of a pin. */
typedef struct gdr_info_v2 {
    uint64_t va;            /* the device address of its first page */
    uint64_t mapped_size;   /* the length of its pages, in bytes */
    uint32_t page_size;     /* GPU_PAGE_SIZE */
    uint64_t tm_cycles;     /* unused */
    uint32_t cycles_per_ms; /* unused */
    unsigned mapped : 1;
    unsigned wc_mapping : 1;
    gdr_mapping_type_t mapping_type;
} gdr_info_v2_t, gdr_info_t;

/* Opens a connection. It does not initialise CUDA and leaves no thread, so a fork may follow.
 *
 * Returns null where pins could not work: without NVIDIA's kernel driver, or if a GPU that the
 * process may use is under MIG or confidential computing, or where the library needs its seccomp
 * filter and cannot use it. A bad GDR_WINDOW_* value also gives null, and is always printed. */
gdr_t gdr_open(void);

/* Unmaps and unpins whatever the connection still has, and closes it. */
int gdr_close(gdr_t g);

/* Takes BAR1 space for the pages that a range touches. The memory may be from cuMemAlloc, a pool or
 * cuMemCreate, on any of the process's GPUs. `p2p_token` and `va_space` are ignored.
 *
 * EINVAL: the range is empty, or is not all device memory. Managed memory cannot be pinned.
 * ENOMEM: it does not fit the budget, and sliding is off. The call waits only for other processes
 * to give up space, and for two seconds at most. */
int gdr_pin_buffer(gdr_t g, unsigned long addr, size_t size, uint64_t p2p_token, uint32_t va_space,
                   gdr_mh_t *handle);

/* The same as gdr_pin_buffer. Any flags but GDR_PIN_FLAG_DEFAULT give EINVAL. */
int gdr_pin_buffer_v2(gdr_t g, unsigned long addr, size_t size, uint32_t flags, gdr_mh_t *handle);

/* Ends a pin, and its mapping if it has one. Memory that CUDA has freed meanwhile is released. */
int gdr_unpin_buffer(gdr_t g, gdr_mh_t handle);

/* Maps the first `size` bytes of a pin at contiguous addresses, and stores the first in `*va`.
 *
 * A sliding mapping has all its addresses, but only some of its pages at a time. A SIGSEGV handler,
 * which the first such mapping installs, brings in the page that a load or store needs, and passes
 * other faults to the handler that was there before. A thread that blocks SIGSEGV must use the copy
 * calls, and a system call that is given an absent page fails with EFAULT.
 *
 * EINVAL: `size` is 0 or past the pin, or the pinned address was not a multiple of GPU_PAGE_SIZE.
 * EAGAIN: the pin is already mapped.
 * ENOMEM: gdr_unmap gave the pin's BAR1 space back, and it no longer fits. */
int gdr_map(gdr_t g, gdr_mh_t handle, void **va, size_t size);

/* The same as gdr_map, with one of gdr_map_flags_t. A cache type that is not the platform's gives
 * EOPNOTSUPP, and an unknown one EINVAL. */
int gdr_map_v2(gdr_t g, gdr_mh_t handle, void **va, size_t size, int flags);

/* Removes a pin's mapping and gives its BAR1 space back, which a later gdr_map takes again. `va`
 * and `size` are ignored. It waits for copy calls that are using the mapping. A pin that is not
 * mapped gives EINVAL. */
int gdr_unmap(gdr_t g, gdr_mh_t handle, void *va, size_t size);

/* Describes a pin. */
int gdr_get_info_v2(gdr_t g, gdr_mh_t handle, gdr_info_v2_t *info);

/* The library's symbol of this name is for programs built before 2.4, and omits `mapping_type`. */
#define gdr_get_info gdr_get_info_v2

/* Stores 0, since freeing memory never revokes its pin. */
int gdr_get_callback_flag(gdr_t g, gdr_mh_t handle, int *flag);

/* These copy to and from a mapping, at any alignment. They make no CUDA call, use threads for large
 * copies, and move a sliding mapping without faults. Neither waits for kernels that are running.
 *
 * EINVAL: the pin is not mapped, or the mapped range is in no mapping. */
int gdr_copy_to_mapping(gdr_mh_t handle, void *mapped_dst, const void *src, size_t size);
int gdr_copy_from_mapping(gdr_mh_t handle, void *dst, const void *mapped_src, size_t size);

/* Both report 2.6, the version of gdrcopy that this library stands in for. On Arm they report 2.4,
 * since a GPU may have a coherent link there, and 2.5 promises GDR_PIN_FLAG_FORCE_PCIE. */
void gdr_runtime_get_version(int *major, int *minor);
int gdr_driver_get_version(gdr_t g, int *major, int *minor);

/* Answers one of gdr_attr_t. An unknown attribute gives EINVAL. */
int gdr_get_attribute(gdr_t g, gdr_attr_t attr, int *value);

/* Stores the name of a cache type, which is never freed. An unknown type gives EINVAL. */
int gdr_get_mapping_type_string(gdr_mapping_type_t mapping_type, const char **name);

#ifdef __cplusplus
}
#endif

#endif
