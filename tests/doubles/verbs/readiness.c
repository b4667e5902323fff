/* The descriptor of a channel. It is a semaphore that counts the unread events, and it changes only
 * under `fabric_lock`, so that taking from it never blocks. */
#include "fabric.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

int readiness_open(int *fd) {
    *fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    return *fd < 0 ? errno : 0;
}

void readiness_add(int fd, uint64_t events) {
    if (eventfd_write(fd, events) != 0)
        double_violation("descriptor %d was closed while its channel lives", fd);
}

void readiness_take(int fd) {
    eventfd_t one;
    if (eventfd_read(fd, &one) != 0)
        double_violation("descriptor %d was closed or read while its channel lives", fd);
}

int readiness_wait(int fd) {
    int flags = fcntl(fd, F_GETFL);
    REQUIRE(flags >= 0, EBADF);
    REQUIRE(!(flags & O_NONBLOCK), EAGAIN);
    pthread_mutex_unlock(&fabric_lock);
    int error = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) < 0 ? errno : 0;
    pthread_mutex_lock(&fabric_lock);
    return error;
}
