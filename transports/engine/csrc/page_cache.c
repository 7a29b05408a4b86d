/* Finds out what the page cache holds, and reads that without waiting for a disk.
 *
 *                 is a range cached?                read it
 *   most          cachestat, or sample reads        preadv2 with RWF_NOWAIT
 *   tmpfs         cachestat, or mincore             pread, because RWF_NOWAIT is refused
 *   overlayfs     mincore                           pread, for the same reason
 *
 * An overlay's pages belong to a file in one of its layers. cachestat does not look there, but a
 * mapping leads there. A page can be evicted between the query and a pread, which then waits. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/uio.h>

#include "engine.h"

/* This number is newer than the headers of some supported systems. It is the same on every
 * processor. */
enum { CACHESTAT = 451 };

enum {
    CACHE_SAMPLES = 8,
    MINCORE_PAGES = 512, /* One call of mincore covers this many pages. */
};

typedef enum { UNKNOWN = -1, NOT_CACHED, CACHED } Residency;

/* The answer is unknown before Linux 6.5, and for a file that we neither own nor may write. */
static Residency query_cachestat(File *file, uint64_t offset, uint64_t bytes) {
    uint64_t range[] = {offset, bytes}, counts[5], page = getpagesize();
    if (syscall(CACHESTAT, file->fd, range, counts, 0)) return UNKNOWN;
    return counts[0] > (offset + bytes - 1) / page - offset / page ? CACHED : NOT_CACHED;
}

static bool has_changed(const struct stat *now, const struct stat *before) {
    return now->st_size != before->st_size || now->st_ctim.tv_sec != before->st_ctim.tv_sec ||
           now->st_ctim.tv_nsec != before->st_ctim.tv_nsec;
}

void cache_probe_unmap(CacheProbe *probe) {
    if (probe->map) munmap(probe->map, probe->map_bytes);
    probe->map = NULL;
}

/* Map the file anew for mincore. A failure leaves the probe without a mapping. The caller holds
 * the probe's lock for writing. */
static void map_probe(File *file, const struct stat *now) {
    CacheProbe *probe = &file->probe;
    cache_probe_unmap(probe);
    probe->stat = *now;

    /* The first write to a file of a lower layer copies it to the upper one. An older descriptor
     * then reads the copy, but still maps the original. */
    bool reopens = file->cache_kind == OVERLAY_CACHE && has_changed(now, &file->stat);
    int fd = reopens ? reopen(file->fd, O_RDONLY | O_NONBLOCK) : file->fd;
    if (fd < 0) return;
    /* A file's last page may be a huge one, and extend past its end. */
    size_t past_the_end = roundup((size_t)now->st_size, HUGE_PAGE_BYTES);
    probe->map_bytes = past_the_end + getpagesize();
    char *map = mmap(NULL, probe->map_bytes, PROT_NONE, MAP_PRIVATE, fd, 0);
    if (reopens) close(fd);
    if (map == MAP_FAILED) return;
    probe->map = map;

    /* For a file that we neither own nor may write, mincore calls every page cached. A page past
     * the end of the file shows whether it does so here. */
    unsigned char state;
    if (mincore(map + past_the_end, 1, &state) || state & 1) cache_probe_unmap(probe);
}

static Residency query_probe(const CacheProbe *probe, uint64_t offset, uint64_t bytes) {
    if (!probe->map) return UNKNOWN;
    uint64_t page = getpagesize(), end = roundup(offset + bytes, page);
    if (end > probe->map_bytes) return NOT_CACHED;
    unsigned char states[MINCORE_PAGES];
    for (uint64_t at = offset / page * page; at < end; at += MINCORE_PAGES * page) {
        size_t count = MIN((end - at) / page, MINCORE_PAGES);
        if (mincore(probe->map + at, count * page, states)) return UNKNOWN;
        for (size_t i = 0; i < count; i++)
            if (!(states[i] & 1)) return NOT_CACHED;
    }
    return CACHED;
}

/* The caller may be the event loop, so this never waits for the lock. */
static Residency query_mincore(File *file, const struct stat *now, uint64_t offset,
                               uint64_t bytes) {
    CacheProbe *probe = &file->probe;
    if (pthread_rwlock_tryrdlock(&probe->lock)) return UNKNOWN;
    if (has_changed(now, &probe->stat)) {
        pthread_rwlock_unlock(&probe->lock);
        if (pthread_rwlock_trywrlock(&probe->lock)) return UNKNOWN;
        map_probe(file, now);
    }
    Residency answer = query_probe(probe, offset, bytes);
    pthread_rwlock_unlock(&probe->lock);
    return answer;
}

/* A tmpfs file without holes is all in memory as long as nothing at all is in swap. */
static bool is_all_in_memory(const struct stat *now) {
    struct sysinfo system;
    return now->st_blocks * S_BLKSIZE >= now->st_size && !sysinfo(&system) &&
           system.freeswap == system.totalswap;
}

static bool is_cached_in_tmpfs_or_overlay(File *file, uint64_t offset, uint64_t bytes) {
    bool is_tmpfs = file->cache_kind == TMPFS_CACHE;
    Residency answer = is_tmpfs ? query_cachestat(file, offset, bytes) : UNKNOWN;
    if (answer != UNKNOWN) return answer == CACHED;
    struct stat now;
    if (fstat(file->fd, &now) || offset + bytes > (uint64_t)now.st_size) return false;
    if (is_tmpfs && is_all_in_memory(&now)) return true;
    return query_mincore(file, &now, offset, bytes) == CACHED;
}

ssize_t file_read_without_waiting(File *file, void *memory, size_t bytes, uint64_t offset) {
    if (file->cache_kind == ORDINARY_CACHE)
        return preadv2(file->fd, &(struct iovec){memory, bytes}, 1, offset, RWF_NOWAIT);
    if (is_cached_in_tmpfs_or_overlay(file, offset, bytes))
        return pread(file->fd, memory, bytes, offset);
    errno = EAGAIN;
    return -1;
}

bool file_is_cached(File *file, uint64_t offset, uint64_t bytes) {
    if (file->cache_kind != ORDINARY_CACHE)
        return is_cached_in_tmpfs_or_overlay(file, offset, bytes);
    Residency answer = query_cachestat(file, offset, bytes);
    if (answer != UNKNOWN) return answer == CACHED;
    /* A sample that misses is read ahead, so the next query must sample other places. The clock,
     * times a prime, chooses them. */
    uint64_t step = MAX(bytes / CACHE_SAMPLES, BLOCK_BYTES);
    for (uint64_t at = now_ns() * 7919 % MIN(step, bytes); at < bytes; at += step)
        if (file_read_without_waiting(file, &(char){0}, 1, offset + at) != 1) return false;
    return true;
}

bool file_read_cached(File *file, void *memory, size_t bytes, uint64_t offset) {
    if (!file->local) return false;
    /* Even with RWF_NOWAIT a miss starts reading ahead, which can wait for the disk. */
    if (file->cache_kind == ORDINARY_CACHE && query_cachestat(file, offset, bytes) == NOT_CACHED)
        return false;
    if (file_read_without_waiting(file, memory, bytes, offset) != (ssize_t)bytes) return false;
    /* lseek gives the size at half of fstat's cost, and nothing uses the file's position. But on
     * overlayfs it takes a lock that a copy-up holds. */
    off_t end = file->cache_kind == ORDINARY_CACHE ? lseek(file->fd, 0, SEEK_END) : -1;
    return offset + bytes <= (end < 0 ? file_end_after_read(file) : (uint64_t)end);
}
