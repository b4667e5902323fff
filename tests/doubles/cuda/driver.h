/* The parts of the libcuda double, as they see each other. `driver_lock` guards all of it. */
#ifndef DRIVER_H
#define DRIVER_H

#include "../common/ranges.h"

typedef int CUresult;
typedef uint64_t CUdeviceptr;
/* Contexts, streams and events are pointers to the caller, and plain numbers here. */
typedef uint64_t CUcontext;
typedef uint64_t CUstream;
typedef uint64_t CUevent;

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    CONTEXT_IS_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_IMPLICIT = 906,
    UNKNOWN = 999
};

#define GRANULARITY (2 * MIB)
#define ALLOCATION_ALIGNMENT 512
#define FIRST_PCI_BUS 0xa0

/* The branch of the kernel driver, or 0 if there is no double of it. */
static inline long rm_branch(void) {
    return double_knob(KNOB_RM_BRANCH);
}

#define TRY(expression)                                                                            \
    do {                                                                                           \
        CUresult tried = (expression);                                                             \
        if (tried != SUCCESS)                                                                      \
            return tried;                                                                          \
    } while (0)

#define REQUIRE(condition, code) TRY((condition) ? SUCCESS : (code))

/* entry.c */

enum needs { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT };
extern pthread_mutex_t driver_lock;
CUresult enter(const char *function, enum needs needs);
bool is_forked_after_init(void);

/* Opens every CUDA call: locks, counts, injects a failure and checks what the call needs. Each is a
 * cancellation point, since the real libcuda opens files, polls and waits wherever it needs to. */
#define ENTER(needs)                                                                               \
    pthread_testcancel();                                                                          \
    HOLD(&driver_lock);                                                                            \
    TRY(enter(__func__, needs))

/* control.c */

extern pthread_mutex_t functions_lock;
void count_with_peak(enum counter counter, enum counter peak, long delta);

/* device.c. A `gpu` numbers all GPUs; an ordinal numbers the visible ones. */

bool devices_ready(void);
int installed_gpus(void);
CUresult gpu_of_ordinal(int ordinal, int *gpu);
int ordinal_of_gpu(int gpu);

/* context.c */

CUresult context_check_current(void);
int current_gpu(void);
CUcontext context_of_gpu(int gpu);

/* capture.c */

struct mark;

/* Checks a call that fails a graph capture, unless the thread's capture mode allows it. */
CUresult capture_check(const char *function);
/* These check a use of the whole context, and of one stream. No capture mode allows those. */
CUresult capture_check_context(const char *function);
CUresult capture_check_stream(const char *function, struct mark stream);

/* memory.c: physical memory, and device addresses. */

struct memory {
    int gpu;
    int references; /* libcuda's own, which keep `object` alive */
    int holds;      /* the kernel driver's: `object`, pins, exports and duplicates */
    uint32_t object;
    uint64_t size, fd_offset, block_id;
    bool rdma_capable, exportable, compressed, in_system_memory;
    bool shared; /* whether every process may take its object */
    uint64_t handle; /* from cuMemCreate, with `retains` references of the caller's */
    int retains;
};

extern int memory_fd;
CUresult memory_init(void);
CUresult memory_create(int gpu, uint64_t size, struct memory **memory);
/* These give up one of `references` and one of `holds`. */
void memory_release(struct memory *memory);
void memory_drop_hold(struct memory *memory);
uint64_t memory_newest_block_id(void);
uint64_t memory_free_bytes(int gpu);
uint64_t address_space_limit(void);
CUresult addresses_take(uint64_t size, uint64_t align, CUdeviceptr *start);
void addresses_give_back(CUdeviceptr start, uint64_t size);
bool is_device_address(uint64_t address);
CUresult new_descriptor(const char *name, uint64_t size, int *fd);
CUresult new_host_pages(size_t size, void **pages);

/* objects.c: libcuda's own RM client, which has one object for each physical memory. */

#define LIBCUDA_CLIENT UINT32_C(0xc1d00007)

uint32_t libcuda_object_add(struct memory *memory);
void libcuda_object_remove(uint32_t object);
/* The memory of a live object, or null. */
struct memory *libcuda_object_memory(uint32_t object);
/* Sends a request of libcuda's to the kernel driver. */
CUresult libcuda_request(unsigned escape, void *parameters, size_t size);
/* Another live object of the same size, or else a dead handle. */
uint32_t libcuda_object_like(const struct memory *memory);

/* allocation.c: everything that a pointer can point into. */

enum kind {
    KIND_DEVICE,
    KIND_POOL,
    KIND_SEGMENT,
    KIND_IMPORTED,
    KIND_MANAGED,
    KIND_HOST,
    KIND_REGISTERED
};
enum { ACCESS_READ = 1, ACCESS_READ_WRITE = 3 };

struct allocation {
    enum kind kind;
    int gpu, access;
    uint64_t start, size, buffer_id;
    struct memory *memory; /* null where the CPU can use the address itself */
    uint64_t fd_offset;
    bool sync_memops;
};

/* One physical memory, and the device address of its first byte. */
struct backing {
    struct memory *memory;
    uint64_t base;
};

extern struct ranges allocations;
struct allocation *allocation_add(enum kind kind, int gpu, uint64_t start, uint64_t size);
void allocation_remove(struct allocation *allocation);
struct allocation *allocation_at(uint64_t address);
/* The allocation of this kind that begins at `start`. A violation, and null, if there is none. */
struct allocation *allocation_to_free(const char *function, uint64_t start, enum kind kind);
/* An allocation whose pages include the whole range, or null. */
const struct allocation *allocation_with_pages(uint64_t start, uint64_t size, uint64_t page);
/* Whether one allocation, or adjoining VMM segments, hold the range with this access. */
bool allocations_cover(uint64_t start, uint64_t size, int access);
/* What is behind an address in the pages of an allocation that has `memory`. */
struct backing allocation_backing(const struct allocation *allocation, uint64_t address);
bool allocation_is_host(const struct allocation *allocation);
bool allocation_is_rdma_capable(const struct allocation *allocation);

/* heap.c */

CUresult heap_allocate(enum kind kind, int gpu, uint64_t size, CUdeviceptr *pointer);

/* pool.c: the stream-ordered pool, where `rm_branch` is set. */

CUresult pool_allocate(int gpu, uint64_t size, CUdeviceptr *pointer);
/* Releases the objects of a range that have nothing left in them. */
void pool_trim(int gpu, uint64_t start, uint64_t size);
/* The memory is null if no pool has an object there. */
struct backing pool_backing(uint64_t address);

/* vmm.c */

const struct range *reservation_at(CUdeviceptr address);

/* pins.c */

uint64_t pins_bar1_bytes(int gpu);
void pins_check_freed(uint64_t start, uint64_t size);
void pins_check_context_destroyed(int gpu);

/* queue.c: work that is submitted and has not happened yet. */

#define DEFAULT_STREAM 1

/* A point in a stream: all that was submitted to it up to `sequence`. */
struct mark {
    CUstream stream;
    int gpu;
    bool blocking;      /* ordered with the default stream */
    bool behind_kernel; /* reached only when the spinning kernel ends */
    bool whole_context; /* a point in every stream of the GPU */
    uint64_t sequence;
};

struct work {
    void (*run)(const struct work *work);
    uint64_t dst, src, size;
    unsigned char value;
    void *staged; /* freed once the work has run */
    struct mark after;
};

uint64_t queue_now(void);
void queue_submit(struct mark stream, struct work work);
bool queue_reached(struct mark mark);
bool queue_touches(uint64_t start, uint64_t size);
void queue_run_until(struct mark mark);
/* Runs all work of one GPU, or of every GPU for -1. */
void queue_run_all(int gpu);
/* These two also block the caller, which is a violation where the kernel would never let go. */
void wait_for_mark(const char *function, struct mark mark);
void wait_for_gpu(const char *function, int gpu);

/* stream.c */

/* The present end of a stream. */
CUresult stream_end(CUstream handle, struct mark *mark);
CUresult query_mark(struct mark mark);
/* Puts a stream's later work behind the spinning kernel. */
void stream_stall(CUstream handle);

/* copy.c */

enum direction { FROM_DEVICE, TO_DEVICE };
/* Moves the bytes now. */
void copy_raw(enum direction direction, CUdeviceptr device, void *host, uint64_t size);
/* These check and queue one copy. */
CUresult copy_to_device(const char *function, CUdeviceptr dst, const void *host, uint64_t size,
                        CUstream stream);
CUresult copy_to_host(const char *function, void *host, CUdeviceptr src, uint64_t size,
                      CUstream stream);

/* event.c */

CUresult event_mark(CUevent handle, struct mark *mark);

/* ../rm/files.c */

/* Opens the descriptors that the RM double keeps for good. */
CUresult files_init(void);
/* Makes a descriptor that RM can import, and that holds the memory until it is closed. */
CUresult file_export(struct memory *memory, int *fd);

/* ../rm/windows.c */

extern pthread_mutex_t windows_lock;
/* Called on both sides of a fork, with `windows_lock` held. */
void windows_forked(bool in_child);

#endif
