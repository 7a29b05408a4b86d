/* Preloaded into a program, this makes every file system report blocks of 64 KiB. It also prints the
 * offset and size of each pwrite that goes through the page cache. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int fstatfs(int fd, struct statfs *found) {
    int result = syscall(SYS_fstatfs, fd, found);
    found->f_bsize = 64 << 10;
    return result;
}

int fstatfs64(int fd, struct statfs64 *found) { return fstatfs(fd, (struct statfs *)found); }

ssize_t pwrite(int fd, const void *memory, size_t bytes, off_t offset) {
    if (!(fcntl(fd, F_GETFL) & O_DIRECT)) dprintf(STDOUT_FILENO, "%ld %zu\n", (long)offset, bytes);
    return syscall(SYS_pwrite64, fd, memory, bytes, offset);
}

ssize_t pwrite64(int fd, const void *memory, size_t bytes, off64_t offset) {
    return pwrite(fd, memory, bytes, offset);
}
