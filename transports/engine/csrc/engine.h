/* The native engine: threads that move slices between files or memory and buffers, without the GIL.
 *
 *   pool.c      a target's two lanes, and who works on them
 *   worker.c    one batch's way between file, staging and buffer
 *   at_once.c   a lone small job, on the caller's own thread
 *   in_place.c  the page cache as the source of a DMA
 *   file.c      opening and closing
 *   file_systems.c  which ones are local, and their block sizes
 *   page_cache.c    asking what is cached, and reading that without waiting
 *   file_io.c   a batch's reads and writes: buffered, gathered from a mapping, direct, or in memory
 *   sectors.c   the same on a raw drive, by block.c or passthrough.c, and under hold.c
 *   ring.c      io_uring
 *   lanes.c     a client's data connections
 *   remote.c    one request on one of them
 *   socket.c    a server's side of that
 *   desk.c      the faults of running kernels, and clerks.c when there is a crowd of them
 *   py_*.c      these as the objects of module.c, which is gpuio.transports.engine._engine
 *
 * A status is 0, an errno, or a CUresult negated. */
#pragma once

#include <stdatomic.h>
#include <sys/stat.h>

#include "device.h"
#include "drive.h"
#include "lanes.h"
#include "ring.h"
#include "threads.h"

enum {
    BLOCK = 4096, /* direct IO is aligned to this, which suits 512 B and 4 KiB sectors alike */
    CHUNK_BYTES = 2 << 20,
    MAX_CHUNK_BYTES = 8 << 20,
    MAX_PIECES = MAX_COPIES,
    MAX_REMOTE_PIECES = 4096,
};

/* What a job reports about the way that its bytes really took. */
enum { WENT_IN_PLACE = 1, RING_REFUSED = 2, DIRECT_REFUSED = 4, PINNING_REFUSED = 8 };

extern const DeviceApi *device;

/* How a "file" that is really memory is reached. */
typedef enum {
    NOT_MEMORY,
    BY_CPU,     /* through staging, if the buffer is on a GPU */
    BY_STAGING, /* it is on the job's GPU, and the buffer on the host */
    BY_ENGINE,  /* DMA, by the copy engine of the buffer's GPU */
    BY_GPU,     /* the same, or by its kernels */
} Reach;

/* How a file system's cached pages are found and read. page_cache.c explains each. */
typedef enum { ORDINARY_CACHE, TMPFS_CACHE, OVERLAY_CACHE } CacheKind;

/* A file system that answers without asking a daemon or a server. */
typedef struct {
    const char *name; /* in the mount table */
    uint32_t magic;   /* from statfs */
    CacheKind cache_kind;
} LocalFileSystem;

/* The last entry has no name. */
extern const LocalFileSystem local_file_systems[];

/* A mapping of a file that is never touched. It is only there for mincore to be asked about. */
typedef struct {
    pthread_rwlock_t lock; /* guards the rest */
    struct stat stat;      /* of the file, when the mapping was last tried */
    char *map;             /* NULL if mincore cannot tell what is cached */
    size_t map_bytes;
} CacheProbe;

typedef struct {
    Reach reach;
    uint64_t base, size; /* of memory; a drive has a size too */
    Drive drive;         /* if that has a driver */
    Lanes *lanes;        /* to the server that has it, if it is remote */
    uint64_t handle;     /* its number there */
    struct iovec name;   /* or, with the number 0, its name */
    int fd, direct_fd; /* the second is -1 unless the page cache is bypassed */
    int direct_errno;  /* why not, if that was asked for */
    bool local;        /* its file system answers without asking a daemon or a server */
    struct stat stat;  /* as opened */
    CacheKind cache_kind;
    CacheProbe probe;
    /* The larger of the page and the file system's block. The page cache holds and dirties no less
     * than that, so a direct write must not share such a unit with a buffered one. */
    uint32_t write_alignment;
    pthread_mutex_t mutex;
    char *map; /* made for the first large gather; only the kernel ever reads through it */
    size_t map_bytes;
} File;

#define CLOSED_FILE                                                                               \
    ((File){.fd = -1, .direct_fd = -1, .probe.lock = PTHREAD_RWLOCK_INITIALIZER,                  \
            .mutex = PTHREAD_MUTEX_INITIALIZER})

/* A slice: the bytes from `cursor` to `end` of a request's pieces, laid end to end. */
typedef struct Job {
    Letter letter;
    struct Job *next, *previous;
    File *file;
    Staging *staging; /* NULL for host memory */
    bool write, urgent, in_place;
    int socket; /* its own descriptor of one that stands for the buffer, or -1 */
    uint8_t priority; /* this and the next are for the server of a remote file */
    uint64_t deadline_ns; /* or 0 */
    atomic_ullong abandoned_ns; /* when its request was given up, or 0 */
    atomic_bool *is_back; /* if there is one, it is set in the place of a letter */
    Slot *begun; /* its whole copy, which the caller has launched and a worker must finish */
    const int64_t *offsets, *addresses, *ends;
    int64_t only_piece[3];
    size_t piece_count;

    /* Guarded by the pool's mutex. */
    uint64_t cursor, end;
    size_t piece;  /* the one that holds the cursor */
    size_t claims; /* pieces that workers hold */
    bool queued;
    uint64_t moved;
    int64_t eof; /* the first position that lay past the end of the file, or -1 */
    int status, notes;
} Job;

typedef struct {
    Job *job;
    uint64_t position, offset, address;
    uint32_t bytes, done;
    uint32_t at;  /* its place in the batch's slot or bounce buffer */
    char *memory; /* what the file is read into or written from */
    int status;
} Piece;

/* A stretch of the page cache, pinned. */
typedef struct Window {
    struct Window *next;
    Slot *slot;
    size_t bytes;
} Window;

/* What a worker takes at one time: a chunk of one job, or several small jobs. */
typedef struct {
    Staging *staging;
    Reach reach;
    bool write, urgent, direct, in_place;
    Slot *slot;
    Window *window; /* the slot's owner, if `in_place` */
    bool copying;
    int notes;
    size_t count, bytes;
    size_t first_piece; /* of a remote job: the batch's one piece stands for many, from this on */
    Piece pieces[MAX_PIECES];
} Batch;

static inline bool is_direct(const File *file) { return file->direct_fd >= 0 || file->drive.driver; }
/* On overlayfs, a mapping goes on showing the lower layer's bytes after a write has copied the file up. */
static inline bool can_read_by_mapping(const File *file) { return file->local && file->cache_kind != OVERLAY_CACHE; }
static inline bool is_dma(Reach reach) { return reach >= BY_ENGINE; }

#define FOR_EACH_PIECE(piece, batch)                                                              \
    for (Piece *piece = (batch)->pieces; piece < (batch)->pieces + (batch)->count; piece++)

typedef struct Pool Pool;

typedef struct Worker {
    struct Worker *next;
    Pool *pool;
    pthread_t thread;
    bool begun, in_bulk, collecting;
    Ring *ring;
    bool ring_refused;
    char *bounce;
    /* One batch is read from the file while the one before it, `trailing`, is on the bus. */
    Batch batches[2], *trailing;
} Worker;

typedef struct {
    Job *first, *last;
} Queue;

struct Pool {
    Mailbox *finished;
    size_t bulk_limit; /* one thread more than this is kept for the urgent lane */
    atomic_uint arrivals;
    uint64_t hurried_until_ns;
    uint64_t small_job_ns; /* when one was last submitted; guarded by the GIL */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t called;
    Queue urgent, bulk;
    Worker *workers;
    size_t threads, in_bulk, asleep, calls;
    size_t alert; /* workers that will look at the lanes without being called */
    size_t collectors; /* workers on small cached reads, who will soon be back for more */
    size_t jobs;
    bool closing, pinning;
    Window *windows;
    size_t window_bytes;
};

void pool_init(Pool *, Mailbox *finished, size_t bulk_limit);
/* Returns an errno if there is no thread to do the job, and none can be started. */
int pool_submit(Pool *, Job *);
/* Leaves the unclaimed part of a job undone. It is reported as usual. */
void pool_stop(Pool *, Job *);
/* Ends the threads. Returns false, without waiting, if one is stuck in a job. */
bool pool_close(Pool *);
/* Fills the batch. Without `wait`, returns false if there is nothing; with it, on closing. */
bool pool_claim(Worker *, Batch *, bool wait, bool expect_more);
/* A worker calls this before anything that may wait for a disk. */
void pool_may_block(Worker *);
void pool_report(Pool *, Batch *);
/* Ends a claim with `in_place` set: it took the job's whole rest, or gave it back to all. */
void pool_end_pinning(Pool *, Batch *, bool pinned);

/* Says whether it did the whole job. If not, the job must be submitted. */
bool at_once_try(Pool *, Job *);

void *worker_run(void *worker);
bool worker_make_bounce(Worker *);
/* Or NULL, with a note in the batch if one was wanted. A pool's files all want the same kind. */
Ring *worker_ring(Worker *, Batch *, RingKind);

/* Pins the batch's one piece in the page cache and starts its copy, if it can. */
bool in_place_start(Batch *);
void in_place_release(Window *);

/* Whether it is known, without blocking, that the path leads just where it says. */
bool path_is_plain(const char *path);
/* Opens the same file anew. Returns the descriptor, or -1 with errno set. */
int reopen(int fd, int flags);
int file_open(File *, const char *path, int flags, int mode, bool direct);
/* The same, for reading, if that cannot block: the name is cached and on one of these devices.
 * With `plain`, it must hold no symlink. `cache_kinds` has the CacheKind of each device. */
bool file_open_cached(File *, const char *path, bool direct, bool plain, const uint64_t *devices,
                      const uint8_t *cache_kinds, size_t count);
/* Sets `local`, `cache_kind` and `write_alignment` of a file that is open. */
void file_identify_file_system(File *);
/* The same file by a descriptor of its own, for buffered reads. */
bool file_open_again(File *, const File *other);
int file_close_descriptors(File *);
int file_close(File *);
/* Takes another's mapping, if that is of the same file, unchanged. Neither may be in use. */
bool file_take_mapping(File *, File *other);
/* As it is now, or 0 if that cannot be told. */
uint64_t file_size(File *);
/* The offset from which bytes that have just been read from the page cache must not be trusted.
 *
 * A truncation lowers the size and then zeroes the rest of the last page, while a read checks the
 * size and then copies. So a read can give its full count with zeros in it, and only the size after
 * the copy tells. This never blocks, and gives UINT64_MAX if the size tells nothing. */
uint64_t file_end_after_read(const File *);

void cache_probe_unmap(CacheProbe *);
bool file_is_cached(File *, uint64_t offset, uint64_t bytes);
/* Gives what is cached, as pread would. With an ORDINARY_CACHE, sets the disk working on the rest. */
ssize_t file_read_without_waiting(File *, void *memory, size_t bytes, uint64_t offset);
/* Reads it all if that cannot block. */
bool file_read_cached(File *, void *memory, size_t bytes, uint64_t offset);

/* Whether the batch is best read into one stretch of memory, to be scattered from there. */
bool file_would_gather(const Batch *);
/* How many of a piece's bytes lie within a file that is memory or a drive. */
uint32_t file_holds(const Piece *);
/* Reads or writes every piece's `memory`, and sets its `done` and `status`. */
void file_transfer(Worker *, Batch *);
void sectors_transfer(Worker *, Batch *);
void socket_transfer(Batch *);
/* The whole way between a server and the buffer. */
int remote_move(Worker *, Batch *);
