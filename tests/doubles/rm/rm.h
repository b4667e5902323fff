/* The parts of the double of NVIDIA's kernel driver, the resource manager (RM), as they see each
 * other. `driver_lock` guards all of it, except where a comment says otherwise. */
#ifndef RM_H
#define RM_H

#include "../cuda/driver.h"
#include "abi.h"

#include <sys/types.h>
#include <unistd.h>

/* A GPU's numbers all differ, from each other and from every CUDA ordinal. */

static inline uint32_t minor_of_gpu(int gpu) {
    return (uint32_t)(MAX_GPUS + gpu);
}

static inline uint32_t instance_of_gpu(int gpu) {
    return (uint32_t)(3 * MAX_GPUS - 1 - gpu);
}

static inline uint32_t id_of_gpu(int gpu) {
    return (uint32_t)(FIRST_PCI_BUS + gpu) << 8;
}

static inline uint64_t host_page(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

/* libc.c */

/* The system call itself, which the double does not see. */
void *system_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset);

/* files.c: the open files of the driver. */

enum file_kind { FILE_CONTROL, FILE_NODE, FILE_EXPORT };

struct file {
    enum file_kind kind;
    pid_t opener;
    int gpu;               /* of a node or an export */
    uint64_t map_id;       /* of a node's one map call, or 0 before it */
    struct memory *memory; /* of an export */
};

/* The file behind a descriptor, or null. It needs no lock. */
struct file *file_of(int fd);
bool is_driver_path(const char *path);
/* Returns 0 or an errno. */
int file_open(const char *path, int flags, int *fd);
void file_close(int fd);
bool node_is_open(int gpu);

/* escapes.c */

/* Handles one ioctl. Returns 0 or an errno. */
int escape(const struct file *file, unsigned number, size_t size, void *parameters);

/* clients.c: clients, and the tree of objects in each. */

enum object_kind {
    OBJECT_CLIENT,
    OBJECT_DEVICE,
    OBJECT_SUBDEVICE,
    OBJECT_MEMORY,
    OBJECT_CONFIDENTIAL
};

struct object {
    enum object_kind kind;
    uint32_t handle;
    const struct object *parent;
    int gpu;
    struct memory *memory;
};

struct client;

rm_status client_find(const struct file *control, uint32_t handle, struct client **client);
rm_status object_find(const struct client *client, uint32_t handle, struct object **object);
/* Adds an object for memory of libcuda's. RM chooses the handle if it is 0. */
rm_status object_import(struct client *client, uint32_t parent, uint32_t *handle,
                        struct memory *memory);
void clients_free_all(const struct file *control);
rm_status rm_alloc(const struct file *control, struct alloc_call *call);
rm_status rm_free(const struct file *control, const struct free_call *call);
rm_status rm_dup(const struct file *control, struct dup_call *call);

/* controls.c */

rm_status rm_control(const struct file *control, const struct control_call *call);

/* aperture.c: each GPU's BAR1. */

/* A range of memory, with the access that a map asks for. */
struct view {
    const struct memory *memory;
    uint64_t offset, length;
    uint32_t access;
};

/* The BAR1 space of one view. */
struct space {
    struct view view;
    uint64_t token;
    bool split;
    long references;
    struct space *next;
};

struct aperture_figures {
    uint64_t total, free, largest_run;
};

uint64_t aperture_address(int gpu);
struct aperture_figures aperture_figures(int gpu);
bool aperture_has_room(struct view view);
/* The caller has checked that there is room. */
struct space *aperture_take(struct view view);
void aperture_give_back(struct space *space);

/* maps.c */

/* The map calls on one object that have the same token, which RM cannot tell apart. */
struct map {
    uint64_t id;
    const struct object *object;
    struct space *space;
    long calls;
    long windows; /* guarded by `windows_lock` */
};

rm_status rm_map(const struct file *control, struct map_call *call);
rm_status rm_unmap(const struct file *control, const struct unmap_call *call);
void maps_remove_all(const struct object *object);
/* Handles mmap of a file of the driver. Returns 0 or an errno. */
int rm_mmap(const struct file *file, void **address, size_t length, int protection, int flags,
            off_t offset);

/* windows.c: CPU mappings. They have their own lock, since libcuda calls munmap under its own. */

void window_add(struct map *map, const void *address, size_t length);
/* Reports a violation if the map has more windows than map calls left. */
void windows_check_unmapped(struct map *map, const char *how);
/* These take note of a call on any range of addresses. */
void windows_remove(const char *function, const void *address, size_t length);
void windows_check_whole(const char *function, const void *address, size_t length);
void windows_set_inheritable(const void *address, size_t length, bool inheritable);

#endif
