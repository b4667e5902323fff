/* Physical GPU memory, which is one sparse memfd, and the device addresses that name it. */
#include "driver.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Linux maps nothing here unless asked to, so dereferencing a device pointer faults. */
#define FIRST_ADDRESS UINT64_C(0x200000000000)
#define ADDRESS_COUNT UINT64_C(0x100000000000)

/* Under RLIMIT_AS: a real driver cannot start in 4 GiB, and in 16 GiB cannot reserve 4 more. */
#define TOO_LITTLE_TO_START (4 * GIB)
#define DRIVER_OWN_ADDRESSES (13 * GIB)

/* How much of the file `mapped_copies` maps. */
#define MAPPED_BYTES (1024 * GIB)

int memory_fd = -1;
static char *mapped_file = MAP_FAILED;
static uint64_t file_size;
/* It starts far from the buffer IDs, so that one is not mistaken for the other. */
static uint64_t next_block_id = 0x700000;
static uint64_t used_bytes[MAX_GPUS];
static struct ranges addresses;
static uint64_t addresses_taken;

CUresult new_descriptor(const char *name, uint64_t size, int *fd) {
    int created = memfd_create(name, MFD_CLOEXEC);
    REQUIRE(created >= 0, OPERATING_SYSTEM);
    if (ftruncate(created, (off_t)size) != 0) {
        close(created);
        return OPERATING_SYSTEM;
    }
    *fd = created;
    return SUCCESS;
}

CUresult new_host_pages(size_t size, void **pages) {
    /* cppcheck-suppress invalidFunctionArg ; an anonymous mapping takes the descriptor -1 */
    *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *pages != MAP_FAILED ? SUCCESS : OUT_OF_MEMORY;
}

CUresult memory_init(void) {
    REQUIRE(address_space_limit() > TOO_LITTLE_TO_START, OUT_OF_MEMORY);
    if (memory_fd >= 0)
        return SUCCESS;
    TRY(new_descriptor("double-gpu-memory", 0, &memory_fd));
    if (!double_knob(KNOB_MAPPED_COPIES))
        return SUCCESS;
    mapped_file = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    return mapped_file != MAP_FAILED ? SUCCESS : OUT_OF_MEMORY;
}

char *double_mapped_memory(uint64_t position, uint64_t size) {
    bool is_mapped = mapped_file != MAP_FAILED && position + size <= MAPPED_BYTES;
    return is_mapped ? mapped_file + position : NULL;
}

uint64_t memory_newest_block_id(void) {
    return next_block_id - 1;
}

uint64_t memory_free_bytes(int gpu) {
    uint64_t total = (uint64_t)double_knob(KNOB_MEMORY_BYTES);
    return total > used_bytes[gpu] ? total - used_bytes[gpu] : 0;
}

/* File offsets are never reused, so a stale mapping cannot reach a later allocation. With RM a gap
 * follows each memory, so that running past one object's end does not reach the next. */
CUresult memory_create(int gpu, uint64_t size, struct memory **memory) {
    REQUIRE(size <= memory_free_bytes(gpu), OUT_OF_MEMORY);
    uint64_t grown = file_size + size + (rm_branch() ? GRANULARITY : 0);
    REQUIRE(ftruncate(memory_fd, (off_t)grown) == 0, OUT_OF_MEMORY);
    *memory = double_new(sizeof **memory);
    **memory = (struct memory){
        .gpu = gpu,
        .references = 1,
        .holds = 1,
        .object = libcuda_object_add(*memory),
        .size = size,
        .fd_offset = file_size,
        .block_id = next_block_id++,
        .in_system_memory = double_knob(KNOB_RM_SYSTEM_MEMORY),
    };
    file_size = grown;
    used_bytes[gpu] += size;
    double_add(COUNT_DEVICE_BYTES, (long)size);
    return SUCCESS;
}

void memory_release(struct memory *memory) {
    if (--memory->references > 0)
        return;
    libcuda_object_remove(memory->object);
    memory_drop_hold(memory);
}

void memory_drop_hold(struct memory *memory) {
    if (--memory->holds > 0)
        return;
    fallocate(memory_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)memory->fd_offset,
              (off_t)memory->size);
    used_bytes[memory->gpu] -= memory->size;
    double_add(COUNT_DEVICE_BYTES, -(long)memory->size);
    free(memory);
}

uint64_t address_space_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

CUresult addresses_take(uint64_t size, uint64_t align, CUdeviceptr *start) {
    REQUIRE(size <= ADDRESS_COUNT && align <= ADDRESS_COUNT, OUT_OF_MEMORY);
    REQUIRE(DRIVER_OWN_ADDRESSES + addresses_taken + size <= address_space_limit(), OUT_OF_MEMORY);
    uint64_t gap = ranges_first_gap(&addresses, FIRST_ADDRESS, size, align);
    REQUIRE(is_device_address(gap + size - 1), OUT_OF_MEMORY);
    ranges_insert(&addresses, gap, size, NULL);
    addresses_taken += size;
    *start = gap;
    return SUCCESS;
}

void addresses_give_back(CUdeviceptr start, uint64_t size) {
    ranges_remove(&addresses, start);
    addresses_taken -= size;
}

bool is_device_address(uint64_t address) {
    return address >= FIRST_ADDRESS && address < FIRST_ADDRESS + ADDRESS_COUNT;
}

EXPORT CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER(NEEDS_CONTEXT);
    if (free_bytes)
        *free_bytes = memory_free_bytes(current_gpu());
    if (total_bytes)
        *total_bytes = (size_t)double_knob(KNOB_MEMORY_BYTES);
    return SUCCESS;
}
