/* The driver's files: /dev/nvidiactl, each GPU's node, and exported memory. Each is a real
 * descriptor of an empty memfd. */
#include "rm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define PATH_PREFIX "/dev/nvidia"
#define MAX_DESCRIPTORS 65536

/* By descriptor. The inode exposes an entry whose descriptor was closed without `close`. */
static struct {
    struct file *_Atomic file;
    _Atomic ino_t inode;
} table[MAX_DESCRIPTORS];

/* Every open of a node reopens its `inode_fd`, so that file locks work as on a device node. */
static struct {
    bool created;
    int inode_fd;
    long opens;
} nodes[MAX_GPUS];

static ino_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

struct file *file_of(int fd) {
    if (fd < 0 || fd >= MAX_DESCRIPTORS)
        return NULL;
    struct file *file = table[fd].file;
    return file && table[fd].inode == inode_of(fd) ? file : NULL;
}

bool node_is_open(int gpu) {
    return nodes[gpu].opens > 0;
}

void file_close(int fd) {
    struct file *file = atomic_exchange(&table[fd].file, NULL);
    if (!file)
        return;
    if (file->kind == FILE_NODE)
        nodes[file->gpu].opens--;
    if (file->kind == FILE_CONTROL && file->opener == getpid())
        clients_free_all(file);
    if (file->kind == FILE_EXPORT && file->opener == getpid())
        memory_drop_hold(file->memory);
    free(file);
}

/* Enters the result of a call that made a descriptor. Returns 0 or an errno. */
static int add(int fd, struct file file) {
    REQUIRE(fd >= 0, errno);
    if (fd >= MAX_DESCRIPTORS) {
        close(fd);
        return EMFILE;
    }
    file_close(fd);
    struct file *added = double_new(sizeof *added);
    *added = file;
    added->opener = getpid();
    table[fd].inode = inode_of(fd);
    table[fd].file = added;
    return 0;
}

static int create_node(int gpu) {
    if (!nodes[gpu].created)
        nodes[gpu].inode_fd = memfd_create("double-node", MFD_CLOEXEC);
    nodes[gpu].created = nodes[gpu].inode_fd >= 0;
    return nodes[gpu].created ? 0 : errno;
}

CUresult files_init(void) {
    for (int gpu = 0; gpu < installed_gpus(); gpu++)
        REQUIRE(create_node(gpu) == 0, OPERATING_SYSTEM);
    return SUCCESS;
}

static int open_node(int gpu, int flags, int *fd) {
    TRY(create_node(gpu));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", nodes[gpu].inode_fd);
    *fd = open(path, flags & (O_ACCMODE | O_CLOEXEC));
    TRY(add(*fd, (struct file){.kind = FILE_NODE, .gpu = gpu}));
    nodes[gpu].opens++;
    return 0;
}

bool is_driver_path(const char *path) {
    if (strncmp(path, PATH_PREFIX, strlen(PATH_PREFIX)) != 0)
        return false;
    const char *name = path + strlen(PATH_PREFIX);
    return strcmp(name, "ctl") == 0 || (*name && name[strspn(name, "0123456789")] == '\0');
}

int file_open(const char *path, int flags, int *fd) {
    TRY(double_call("rm_open", EIO));
    const char *name = path + strlen(PATH_PREFIX);
    if (strcmp(name, "ctl") == 0) {
        *fd = memfd_create("double-control", (flags & O_CLOEXEC) ? MFD_CLOEXEC : 0);
        return add(*fd, (struct file){.kind = FILE_CONTROL});
    }
    for (int gpu = 0; gpu < installed_gpus(); gpu++)
        if (strtoul(name, NULL, 10) == minor_of_gpu(gpu))
            return open_node(gpu, flags, fd);
    return ENOENT;
}

CUresult file_export(struct memory *memory, int *fd) {
    int created = memfd_create("double-shareable", MFD_CLOEXEC);
    struct file file = {.kind = FILE_EXPORT, .gpu = memory->gpu, .memory = memory};
    REQUIRE(add(created, file) == 0, OPERATING_SYSTEM);
    memory->holds++;
    *fd = created;
    return SUCCESS;
}
