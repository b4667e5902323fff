/* The memory objects in libcuda's own RM client, and its requests about them. */
#include "driver.h"

#include <errno.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FIRST_OBJECT UINT32_C(0x5c000020)
#define DEAD_OBJECT (FIRST_OBJECT - 1)

static struct ranges objects;

/* The lowest free handle is reused, so a handle says nothing about which memory it names. */
uint32_t libcuda_object_add(struct memory *memory) {
    uint32_t object = (uint32_t)ranges_first_gap(&objects, FIRST_OBJECT, 1, 1);
    ranges_insert(&objects, object, 1, memory);
    return object;
}

void libcuda_object_remove(uint32_t object) {
    ranges_remove(&objects, object);
}

struct memory *libcuda_object_memory(uint32_t object) {
    return ranges_find(&objects, object);
}

uint32_t libcuda_object_like(const struct memory *memory) {
    for (size_t i = 0; i < objects.length; i++) {
        const struct memory *other = objects.items[i].owner;
        if (other != memory && other->size == memory->size)
            return other->object;
    }
    return DEAD_OBJECT;
}

/* Makes a real system call, which a seccomp listener can see and refuse. The listener may call the
 * doubles before it answers, so the lock is not held meanwhile. */
CUresult libcuda_request(unsigned escape, void *parameters, size_t size) {
    unsigned long command = _IOC(_IOC_READ | _IOC_WRITE, 'F', escape, size);
    pthread_mutex_unlock(&driver_lock);
    bool sent = syscall(SYS_ioctl, memory_fd, command, parameters) == 0 || errno == ENOTTY;
    pthread_mutex_lock(&driver_lock);
    return sent ? SUCCESS : OPERATING_SYSTEM;
}
