/* The functions of libc that lead to the driver. With LD_PRELOAD these replace libc's own. Whatever
 * is not the driver's goes straight to the kernel without `driver_lock`, so they are safe before
 * any constructor has run, and when the doubles call them. As in libc, `open` and `close` are
 * cancellation points. */
#undef _FORTIFY_SOURCE /* It would define `open` in the header. */
#include "rm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static int result_of(int error, int value) {
    if (error == 0)
        return value;
    errno = error;
    return -1;
}

EXPORT int open(const char *path, int flags, ...) {
    mode_t mode = 0;
    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list arguments;
        va_start(arguments, flags);
        mode = va_arg(arguments, mode_t);
        va_end(arguments);
    }
    pthread_testcancel();
    if (!rm_branch() || !is_driver_path(path))
        return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    HOLD(&driver_lock);
    int fd = -1, error = file_open(path, flags, &fd);
    return result_of(error, fd);
}

EXPORT int open64(const char *path, int flags, ...) __attribute__((alias("open")));

/* A child shares the parent's GPU memory, so it must release nothing that it has inherited. */
EXPORT int close(int fd) {
    pthread_testcancel();
    const struct file *file = file_of(fd);
    if (file && file->opener == getpid()) {
        HOLD(&driver_lock);
        file_close(fd);
    }
    return (int)syscall(SYS_close, fd);
}

EXPORT int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *parameters = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) != ESCAPE_TYPE || !file_of(fd))
        return (int)syscall(SYS_ioctl, fd, request, parameters);
    HOLD(&driver_lock);
    const struct file *file = file_of(fd);
    int error = file ? escape(file, _IOC_NR(request), _IOC_SIZE(request), parameters) : EBADF;
    return result_of(error, 0);
}

void *system_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (flags & MAP_FIXED)
        windows_remove("mmap", address, length);
    return (void *)syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd,
                           offset);
}

EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    /* The real libcuda reserves its device addresses, so the kernel passes over a hint there. */
    bool is_hint = !(flags & (MAP_FIXED | MAP_FIXED_NOREPLACE));
    uint64_t start = (uint64_t)address;
    if (is_hint && rm_branch() && (is_device_address(start) || is_device_address(start + length)))
        address = NULL;
    if ((flags & MAP_ANONYMOUS) || !file_of(fd))
        return system_mmap(address, length, protection, flags, fd, offset);
    HOLD(&driver_lock);
    const struct file *file = file_of(fd);
    int error = file ? rm_mmap(file, &address, length, protection, flags, offset) : EBADF;
    return result_of(error, 0) == 0 ? address : MAP_FAILED;
}

EXPORT void *mmap64(void *address, size_t length, int protection, int flags, int fd, off64_t offset)
    __attribute__((alias("mmap")));

/* The windows are forgotten first, since another thread may get their addresses at once. */
EXPORT int munmap(void *address, size_t length) {
    windows_remove("munmap", address, length);
    return (int)syscall(SYS_munmap, address, length);
}

EXPORT int mprotect(void *address, size_t length, int protection) {
    windows_check_whole("mprotect", address, length);
    return (int)syscall(SYS_mprotect, address, length, (long)protection);
}

EXPORT int madvise(void *address, size_t length, int advice) {
    windows_check_whole("madvise", address, length);
    int result = (int)syscall(SYS_madvise, address, length, (long)advice);
    if (result == 0 && (advice == MADV_DONTFORK || advice == MADV_DOFORK))
        windows_set_inheritable(address, length, advice == MADV_DOFORK);
    return result;
}
