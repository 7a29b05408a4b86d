/* Opens and closes files, and finds their sizes. engine.h documents each function. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "file_set.h"

/* These numbers are newer than the headers of some supported systems. They are the same on every
 * processor. */
enum { OPENAT2 = 437, OPENAT2_NO_SYMLINKS = 0x04, OPENAT2_CACHED = 0x20 };

int reopen(int fd, int flags) {
    char same_file[32];
    snprintf(same_file, sizeof same_file, "/proc/self/fd/%d", fd);
    return open(same_file, flags | O_CLOEXEC);
}

/* Take over a descriptor, or close it and return an errno if it is not a regular file's. It was
 * opened with O_NONBLOCK, because opening a FIFO would otherwise block. */
static int adopt(File *file, int fd, int flags, bool direct) {
    int status = fstat(fd, &file->stat) ? errno : 0;
    if (!status && !S_ISREG(file->stat.st_mode))
        status = S_ISDIR(file->stat.st_mode) ? EISDIR : ESPIPE;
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
    /* EWOULDBLOCK means that a file server holds a lease, and has now been asked to give it up.
     * The next attempt waits for that. */
    for (int nonblock = O_NONBLOCK;; nonblock = errno == EWOULDBLOCK ? 0 : nonblock) {
        fd = open(path, flags | O_CLOEXEC | O_NOCTTY | nonblock, mode);
        if (fd >= 0 || !(errno == EINTR || (errno == EWOULDBLOCK && nonblock))) break;
    }
    int status = fd < 0 ? errno : adopt(file, fd, flags, direct);
    if (!status) file_identify_file_system(file);
    return status;
}

/* Open a path only if the kernel can resolve it from its cache of names. */
static int open_if_cached(const char *path, uint64_t flags, bool plain) {
    uint64_t how[] = {flags | O_CLOEXEC, 0, OPENAT2_CACHED | (plain ? OPENAT2_NO_SYMLINKS : 0)};
    return syscall(OPENAT2, AT_FDCWD, path, how, sizeof how);
}

bool path_is_plain(const char *path) {
    int fd = open_if_cached(path, O_PATH, true);
    if (fd < 0) return errno == ENOENT;
    close(fd);
    return !strstr(path, "/..") && !strstr(path, "/./") && !strstr(path, "//");
}

/* Return an O_PATH descriptor of a regular file on one of the devices, or -1. */
static int find_if_cached(const char *path, bool plain, struct statx *found, uint8_t *cache_kind,
                          const uint64_t *devices, const uint8_t *cache_kinds, size_t count) {
    /* O_PATH finds the file without calling its file system, which may be hung. */
    int fd = open_if_cached(path, O_PATH, plain);
    if (fd < 0) return -1;
    /* The name may lead to a device by now, and opening a device can block. */
    if (!statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_BASIC_STATS, found) &&
        S_ISREG(found->stx_mode))
        for (size_t i = 0; i < count; i++)
            if (devices[i] == makedev(found->stx_dev_major, found->stx_dev_minor)) {
                *cache_kind = cache_kinds[i];
                return fd;
            }
    close(fd);
    return -1;
}

bool file_find_cached(const char *path, struct statx *found, uint8_t *cache_kind,
                      const uint64_t *devices, const uint8_t *cache_kinds, size_t count) {
    int fd = find_if_cached(path, false, found, cache_kind, devices, cache_kinds, count);
    if (fd >= 0) close(fd);
    return fd >= 0;
}

bool file_open_cached(File *file, const char *path, bool direct, bool plain,
                      const uint64_t *devices, const uint8_t *cache_kinds, size_t count) {
    struct statx found;
    uint8_t cache_kind;
    int fd = find_if_cached(path, plain, &found, &cache_kind, devices, cache_kinds, count);
    if (fd < 0) return false;
    file->cache_kind = cache_kind;
    int flags = O_RDONLY | O_NONBLOCK | O_NOCTTY;
    int opened = plain ? reopen(fd, flags) : open_if_cached(path, flags, false);
    close(fd);
    return file->local = opened >= 0 && !adopt(file, opened, O_RDONLY, direct);
}

bool file_open_again(File *file, const File *other) {
    *file = CLOSED_FILE;
    file->local = other->local;
    file->cache_kind = other->cache_kind;
    return (file->fd = reopen(other->fd, O_RDONLY)) >= 0;
}

int file_link(File *file, const char *path) {
    /* This is quicker than the way through /proc, but needs a privilege before Linux 6.10. */
    if (!linkat(file->fd, "", AT_FDCWD, path, AT_EMPTY_PATH)) return 0;
    if (errno == EEXIST) return EEXIST;
    char same_file[32];
    snprintf(same_file, sizeof same_file, "/proc/self/fd/%d", file->fd);
    return linkat(AT_FDCWD, same_file, AT_FDCWD, path, AT_SYMLINK_FOLLOW) ? errno : 0;
}

int file_close_descriptors(File *file) {
    int status = 0;
    cache_probe_unmap(&file->probe); /* The mapping would keep the file open. */
    if (file->direct_fd >= 0) close(file->direct_fd);
    if (file->fd >= 0 && close(file->fd) && errno != EINTR) status = errno;
    file->fd = file->direct_fd = -1;
    return status;
}

int file_close(File *file) {
    if (file->set) file_set_free(file->set);
    file->set = NULL;
    free(file->stripes);
    file->stripes = NULL;
    if (file->map) munmap(file->map, file->map_bytes);
    file->map = NULL;
    return file_close_descriptors(file);
}

bool file_take_mapping(File *file, File *other) {
    /* On overlayfs, a write that gives a file new pages keeps its inode number. Only the ctime
     * shows the change. */
    struct stat *ours = &file->stat, *theirs = &other->stat;
    if (file->map || !other->map || ours->st_dev != theirs->st_dev ||
        ours->st_ino != theirs->st_ino || (size_t)ours->st_size != other->map_bytes ||
        ours->st_ctim.tv_sec != theirs->st_ctim.tv_sec ||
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

uint64_t file_end_after_read(const File *file) {
    if (file->local) {
        struct stat now;
        return fstat(file->fd, &now) ? UINT64_MAX : (uint64_t)now.st_size;
    }
    /* On other file systems fstat may ask a server. The size that this kernel has cached is the
     * one that matters. */
    struct statx now;
    if (statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &now))
        return UINT64_MAX;
    /* In /proc and on some FUSE mounts a file holds more than its size says. So the size counts
     * only if it has fallen since the file was opened. */
    return now.stx_size < (uint64_t)file->stat.st_size ? now.stx_size : UINT64_MAX;
}
