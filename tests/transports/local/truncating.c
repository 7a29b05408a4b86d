/* Preloaded into a program, this makes each read of a file called "racing" lose a race with a
 * truncation to NEW_SIZE. The kernel has then checked the size before the truncation and copied
 * the bytes after it, so the read gives its full count, with zeros past the new end. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static ssize_t race(int fd, char *memory, ssize_t count, off_t offset) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (count <= 0 || offset + count <= NEW_SIZE || readlink(link, path, sizeof path - 1) < 0 ||
        !strstr(path, "/racing") || truncate(path, NEW_SIZE))
        return count;
    off_t kept = offset < NEW_SIZE ? NEW_SIZE - offset : 0;
    memset(memory + kept, 0, count - kept);
    return count;
}

ssize_t pread(int fd, void *memory, size_t bytes, off_t offset) {
    return race(fd, memory, syscall(SYS_pread64, fd, memory, bytes, offset), offset);
}

ssize_t pread64(int fd, void *memory, size_t bytes, off64_t offset) { return pread(fd, memory, bytes, offset); }

ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags) {
    return race(fd, vector->iov_base, syscall(SYS_preadv2, fd, vector, count, offset, 0, flags), offset);
}

ssize_t preadv64v2(int fd, const struct iovec *vector, int count, off64_t offset, int flags) {
    return preadv2(fd, vector, count, offset, flags);
}
