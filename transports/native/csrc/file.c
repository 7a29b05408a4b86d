/* Opening and closing files, and asking the page cache what it holds. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include "engine.h"

/* These are newer than the headers of some supported systems, and the same on every processor. */
enum { OPENAT2 = 437, CACHESTAT = 451, NO_SYMLINKS = 0x04, ONLY_IF_CACHED = 0x20 };

enum { CACHE_SAMPLES = 8 };

static bool is_local(int fd) {
    struct statfs system;
    if (fstatfs(fd, &system)) return false;
    switch ((unsigned)system.f_type) {
    case EXT4_SUPER_MAGIC:
    case XFS_SUPER_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
        return true;
    default:
        return false;
    }
}

static int reopen(int fd, int flags) {
    char same_file[32];
    snprintf(same_file, sizeof same_file, "/proc/self/fd/%d", fd);
    return open(same_file, flags | O_CLOEXEC);
}

/* Takes over a descriptor that was opened with O_NONBLOCK, lest it be a FIFO. */
static int adopt(File *file, int fd, int flags, bool direct) {
    int status = fstat(fd, &file->stat) ? errno : 0;
    if (!status && !S_ISREG(file->stat.st_mode)) status = S_ISDIR(file->stat.st_mode) ? EISDIR : ESPIPE;
    if (status) {
        close(fd);
        return status;
    }
    file->fd = fd;
    fcntl(fd, F_SETFL, 0);
    if (direct) {
        file->direct_fd = reopen(fd, (flags & O_ACCMODE) | O_DIRECT);
        if (file->direct_fd < 0) file->direct_errno = errno;
    }
    return 0;
}

int file_open(File *file, const char *path, int flags, int mode, bool direct) {
    int fd;
    /* EWOULDBLOCK means that a file server holds a lease, and has now been asked to give it up. */
    for (int haste = O_NONBLOCK;; haste = errno == EWOULDBLOCK ? 0 : haste) {
        fd = open(path, flags | O_CLOEXEC | O_NOCTTY | haste, mode);
        if (fd >= 0 || !(errno == EINTR || (errno == EWOULDBLOCK && haste))) break;
    }
    int status = fd < 0 ? errno : adopt(file, fd, flags, direct);
    if (!status) file->local = is_local(fd);
    return status;
}

static int open_if_cached(const char *path, uint64_t flags, bool plain) {
    uint64_t how[] = {flags | O_CLOEXEC, 0, ONLY_IF_CACHED | (plain ? NO_SYMLINKS : 0)};
    return syscall(OPENAT2, AT_FDCWD, path, how, sizeof how);
}

bool path_is_plain(const char *path) {
    int fd = open_if_cached(path, O_PATH, true);
    if (fd < 0) return errno == ENOENT;
    close(fd);
    return !strstr(path, "/..") && !strstr(path, "/./") && !strstr(path, "//");
}

bool file_open_cached(File *file, const char *path, bool direct, bool plain,
                      const uint64_t *devices, size_t count) {
    /* O_PATH finds the file without a word to its file system, which may be a hung one. */
    int fd = open_if_cached(path, O_PATH, plain);
    if (fd < 0) return false;
    struct statx found;
    bool known = false;
    if (!statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &found))
        for (size_t i = 0; i < count; i++)
            known |= devices[i] == makedev(found.stx_dev_major, found.stx_dev_minor);

    int flags = O_RDONLY | O_NONBLOCK | O_NOCTTY, opened = -1;
    if (known && S_ISREG(found.stx_mode)) /* by now the name may be a device's */
        opened = plain ? reopen(fd, flags) : open_if_cached(path, flags, false);
    close(fd);
    return file->local = opened >= 0 && !adopt(file, opened, O_RDONLY, direct);
}

bool file_open_again(File *file, const File *other) {
    *file = (File){.direct_fd = -1, .local = other->local, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return (file->fd = reopen(other->fd, O_RDONLY)) >= 0;
}

int file_close_descriptors(File *file) {
    int status = 0;
    if (file->direct_fd >= 0) close(file->direct_fd);
    if (file->fd >= 0 && close(file->fd) && errno != EINTR) status = errno;
    file->fd = file->direct_fd = -1;
    return status;
}

int file_close(File *file) {
    if (file->map) munmap(file->map, file->map_bytes);
    file->map = NULL;
    return file_close_descriptors(file);
}

bool file_take_mapping(File *file, File *other) {
    /* On overlayfs a file keeps its number when a write gives it new pages, but not its ctime. */
    struct stat *ours = &file->stat, *theirs = &other->stat;
    if (file->map || !other->map || ours->st_dev != theirs->st_dev || ours->st_ino != theirs->st_ino ||
        (size_t)ours->st_size != other->map_bytes || ours->st_ctim.tv_sec != theirs->st_ctim.tv_sec ||
        ours->st_ctim.tv_nsec != theirs->st_ctim.tv_nsec)
        return false;
    file->map = other->map;
    file->map_bytes = other->map_bytes;
    other->map = NULL;
    return true;
}

uint64_t file_size(File *file) {
    struct stat now;
    if (file->drive.driver) return file->size;
    return fstat(file->fd, &now) ? 0 : now.st_size;
}

/* 1 or 0, or -1 where the kernel is older than 6.5 or the file is not ours to ask about. */
static int ask_cache(File *file, uint64_t offset, uint64_t bytes) {
    uint64_t range[] = {offset, bytes}, counts[5], page = getpagesize();
    if (syscall(CACHESTAT, file->fd, range, counts, 0)) return -1;
    return counts[0] > (offset + bytes - 1) / page - offset / page;
}

ssize_t file_read_without_waiting(File *file, void *memory, size_t bytes, uint64_t offset) {
    return preadv2(file->fd, &(struct iovec){memory, bytes}, 1, offset, RWF_NOWAIT);
}

bool file_is_cached(File *file, uint64_t offset, uint64_t bytes) {
    int answer = ask_cache(file, offset, bytes);
    if (answer >= 0) return answer;
    /* A sample that misses is read ahead, so the next question must sample elsewhere. */
    uint64_t step = MAX(bytes / CACHE_SAMPLES, BLOCK);
    for (uint64_t at = now_ns() * 7919 % MIN(step, bytes); at < bytes; at += step)
        if (file_read_without_waiting(file, &(char){0}, 1, offset + at) != 1) return false;
    return true;
}

bool file_read_cached(File *file, void *memory, size_t bytes, uint64_t offset) {
    /* Even with RWF_NOWAIT a miss starts reading ahead, which can wait for the disk. */
    return file->local && ask_cache(file, offset, bytes) &&
           file_read_without_waiting(file, memory, bytes, offset) == (ssize_t)bytes;
}
