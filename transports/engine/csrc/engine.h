/* The native engine: threads that move slices between files and buffers, without the GIL.
 *
 * Python submits each slice to a target's pool as a *job*. A worker claims a *batch* from the pool,
 * which is a chunk of one job or several small jobs, and moves it. When the last batch of a job has
 * been reported, the job goes to a completion queue that the event loop watches. A "file" here is a
 * regular file, several of those as a set or in stripes, a raw drive, a file on a server, or memory.
 *
 * A pool has a small lane and a large lane. After `Slice.urgent`, work from the small lane is
 * called *urgent* here, whatever its request's class is. Work from the large lane is *bulk*.
 *
 *   pool.c            a target's two lanes, and which worker takes what
 *   worker.c          moves a batch between file, staging and buffer
 *   inline_copy.c     launches copies on the caller's own thread, before a worker could
 *   pagecache_dma.c   copies to a GPU straight out of the page cache
 *
 *   file.c            opens and closes files
 *   file_set.c        many files as one, which the workers open and close as they go
 *   file_systems.c    which file systems are local, and their block sizes
 *   page_cache.c      finds out what is cached, and reads that without waiting
 *   file_io.c         a batch's reads and writes: buffered, gathered, direct, or in memory
 *   kernel_copy.c     copies of memory that may map a truncated file
 *   uring.c           io_uring
 *
 *   sector_io.c       a batch's reads and writes on a raw drive
 *   block_driver.c, passthrough_driver.c     two of the drivers that drive.h describes
 *   range_lock.c      keeps writers off each other's sectors
 *
 *   conn_pool.c       a client's TCP connections to one server
 *   tcp_client.c      one RPC on one of those connections
 *   tcp_server.c      a server's side of that RPC
 *   tls.c             TLS on such a connection
 *   openssl.c         loads OpenSSL
 *
 *   fault_server.c    answers the page faults of running kernels
 *   fault_workers.c   more threads for a burst of faults
 *
 *   module.c, py_*.c  the module gpuio.transports.engine._engine
 *
 * A status is 0, an errno, or a CUresult negated. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "conn_pool.h"
#include "device.h"
#include "drive.h"
#include "completion_queue.h"
#include "threads.h"
#include "uring.h"

enum {
    /* Direct IO is aligned to this, which suits sectors of 512 B and of 4 KiB alike. */
    BLOCK_BYTES = 4096,
    HUGE_PAGE_BYTES = 2 << 20,
    CHUNK_BYTES = 2 << 20,
    /* This is also the size of a worker's bounce buffer. */
    MAX_CHUNK_BYTES = 8 << 20,
    MAX_BATCH_PIECES = MAX_COPIES,
    /* One RPC may name this many pieces. */
    MAX_REMOTE_PIECES = 4096,
    /* A job's priority is below this. The highest is 0. */
    PRIORITIES = 3,
};

/* The flags by which a job reports the way that its bytes really took. */
enum { READ_IN_PLACE = 1, RING_REFUSED = 2, DIRECT_REFUSED = 4, PINNING_REFUSED = 8 };

/* The device layer's functions. The module sets this when it is imported. */
extern const DeviceApi *device;

/* Files */

/* How the bytes of a file that is really memory are moved. */
typedef enum {
    NOT_MEMORY,
    /* The CPU copies them, through staging if the buffer is on a GPU. */
    BY_CPU,
    /* They are on the job's GPU and the buffer is on the host, so they go through staging. */
    BY_STAGING,
    /* The copy engine of the buffer's GPU moves them by DMA. */
    BY_COPY_ENGINE,
    /* The buffer's GPU moves them, with either its copy engine or a kernel. */
    BY_GPU,
} AccessMode;

/* How a file system's cached pages are found and read. page_cache.c explains each kind. */
typedef enum { ORDINARY_CACHE, TMPFS_CACHE, OVERLAY_CACHE } CacheKind;

/* A file system that answers without asking a daemon or a server. */
typedef struct {
    const char *name; /* The mount table shows this name. */
    uint32_t magic;   /* statfs gives this number. */
    CacheKind cache_kind;
} LocalFileSystem;

/* The last entry has no name. */
extern const LocalFileSystem local_file_systems[];

/* A mapping of a file that is never touched. It exists only to be passed to mincore. */
typedef struct {
    pthread_rwlock_t lock; /* This guards the rest. */
    struct stat stat;      /* This is the file's status when the mapping was last tried. */
    char *map;             /* This is NULL if mincore cannot tell what is cached. */
    size_t map_bytes;
} CacheProbe;

typedef struct FileSet FileSet;

enum { MAX_STRIPED_FILES = 16 };

/* A *stripe* is `bytes` of a file. The stripes lie in these open regular files in turn. */
typedef struct {
    uint32_t bytes, file_count;
    struct File *files[MAX_STRIPED_FILES];
} Stripes;

/* An open file. It is memory if it has an `access`, a drive if it has a `drive.driver`, remote if
 * it has `conns`, a list of files if it has a `set`, striped if it has `stripes`, and otherwise a
 * regular file. */
typedef struct File {
    /* Memory has these four. A drive has a `size` too. */
    AccessMode access;
    uint64_t base, size;
    bool maps_a_file; /* Touching it may raise SIGBUS, so only the kernel may copy it. */

    Drive drive;
    FileSet *set;
    Stripes *stripes;

    /* A remote file has these three. Its server knows it by `handle`, or if that is 0 by `name`. */
    ConnPool *conns;
    uint64_t handle;
    struct iovec name;

    /* The rest is for a regular file, except that any file may be `local`. */
    int fd, direct_fd; /* `direct_fd` is -1 unless the page cache is bypassed. */
    int direct_errno;  /* This says why O_DIRECT was refused, if it was asked for. */
    bool local;        /* Its IO needs no daemon or server, and so is trusted not to hang. */
    struct stat stat;  /* This is its status when it was opened. */
    CacheKind cache_kind;
    CacheProbe probe;
    /* The larger of the page and the file system's block. The page cache holds and dirties no less
     * than that, so a direct write must not share such a unit with a buffered one. */
    uint32_t write_alignment;
    pthread_mutex_t mutex; /* This guards the making of `map`. */
    char *map; /* The first large gather makes this mapping. Only the kernel reads through it. */
    size_t map_bytes;
} File;

#define CLOSED_FILE                                                                                \
    ((File){.fd = -1,                                                                              \
            .direct_fd = -1,                                                                       \
            .probe.lock = PTHREAD_RWLOCK_INITIALIZER,                                              \
            .mutex = PTHREAD_MUTEX_INITIALIZER})

static inline bool is_direct(const File *file) {
    if (file->stripes) file = file->stripes->files[0];
    return file->direct_fd >= 0 || file->drive.driver;
}
static inline bool is_dma(AccessMode access) { return access >= BY_COPY_ENGINE; }

/* On overlayfs, a mapping goes on showing the lower layer's bytes after a write has copied the
 * file up. */
static inline bool can_read_by_mapping(const File *file) {
    return file->local && !file->set && file->cache_kind != OVERLAY_CACHE;
}

/* Jobs and batches */

/* A server's TLS connection, which its loop and its workers take turns to use. The mutex keeps the
 * loop away from a connection whose job has stalled. */
typedef struct {
    pthread_mutex_t mutex;
    Tls *tls;
} SharedTls;

/* A slice in the engine: the positions from `cursor` to `end` of a transfer.
 * transports/_transfer.py explains pieces and positions. */
typedef struct Job {
    Completion completion;           /* This must come first, since `drain` casts it to the job. */
    struct Job *next, *previous; /* These link it into its lane. */
    File *file;
    Staging *staging; /* This is NULL if no GPU takes part. */
    bool write, urgent;
    bool in_place; /* The job should try pagecache_dma.c first. */
    int socket;    /* If this is not -1, the job owns it, and it takes the buffer's place. */
    SharedTls *tls; /* This is NULL unless that socket is encrypted. */

    /* These two are passed on to the server of a remote file. A deadline of 0 is none. The priority
     * is the request's class, and inline_copy.c uses it too. */
    uint8_t priority;
    uint64_t deadline_ns;

    atomic_ullong abandoned_ns; /* This is when its request was given up, or 0. */
    atomic_bool *is_finished;   /* If given, this is set in place of posting a completion. */
    /* The caller has launched the copies up to the position `launched_end` in this slot, and a
     * worker must finish them. */
    Slot *launched;
    uint64_t launched_end;

    /* The three rows of the transfer's table. For a transfer without one they are `only_piece`. */
    const int64_t *offsets, *addresses, *ends;
    int64_t only_piece[3];
    size_t piece_count;
    /* These are the two rows of `ChecksummedTransfer.crc_terms`, or NULL. */
    atomic_uint *crc_terms, *crc_bytes;

    /* The pool's mutex guards the rest. */
    uint64_t cursor, end; /* No worker has claimed the positions between these. */
    size_t piece;         /* This is the index of the piece that holds the cursor. */
    size_t claims;        /* Workers have claimed this many pieces and not yet reported them. */
    bool queued;          /* It is in its lane. */
    uint32_t cost;        /* It adds this to its lane's `cost`. pool.c explains the unit. */
    uint64_t moved;
    int64_t eof; /* This is the first position that lay past the end of the file, or -1. */
    int status, flags;
} Job;

/* One of a job's pieces, or a part of one, that a worker has claimed. */
typedef struct {
    Job *job;
    File *file; /* This is the job's file, or if that is striped, the one that has this stripe. */
    uint64_t position, offset, address; /* It starts here in the transfer, file and buffer. */
    uint32_t bytes, done; /* Fewer bytes `done`, with no `status`, mean that the file ended. */
    uint32_t index;       /* It is, or is a part of, the job's piece with this index. */
    uint32_t at;          /* It starts here in the batch's slot or bounce buffer. */
    char *memory;         /* The file is read into this, or written from it. */
    int status;
} Piece;

/* A range of the page cache that is pinned for a GPU. */
typedef struct PinnedRange {
    struct PinnedRange *next;
    Slot *slot;
    size_t bytes;
} PinnedRange;

/* What a worker claims at one time: a chunk of one job, or several small jobs that are alike. */
typedef struct {
    Staging *staging;
    AccessMode access;
    bool write, urgent, direct, in_place;
    bool is_shared; /* It holds small reads, of one job or of several, that share a launch. */
    Slot *slot;
    PinnedRange *range; /* With `in_place`, this owns the slot. */
    bool copying;       /* The slot's GPU copies have been started, and not yet waited for. */
    int flags;
    size_t count, bytes; /* It has `count` pieces, which take `bytes` with their padding. */
    /* A remote batch has one piece, which stands for many of the job's, from this index on. */
    size_t first_piece;
    Piece pieces[MAX_BATCH_PIECES];
} Batch;

#define FOR_EACH_PIECE(piece, batch)                                                               \
    for (Piece *piece = (batch)->pieces; piece < (batch)->pieces + (batch)->count; piece++)

/* Pools and workers */

typedef struct Pool Pool;

typedef struct Worker {
    struct Worker *next;
    Pool *pool;
    pthread_t thread;
    sem_t wakeup;
    struct Worker *next_asleep; /* This links it into the pool's `asleep` or `to_wake`. */
    bool has_started; /* It has called `pool_claim` at least once. */
    bool in_bulk;     /* It is counted in the pool's `in_bulk`. */
    bool is_batching; /* It is counted in the pool's `batching`. */
    Ring *ring;       /* This and `bounce` are made when they are first needed. */
    bool ring_refused;
    char *bounce;
    bool has_huge_bounce; /* The kernel has been asked to put `bounce` on huge pages. */
    /* One batch is read from the file while the one before it, `in_flight`, is on the bus. */
    Batch batches[2], *in_flight;
} Worker;

/* A FIFO of jobs. */
typedef struct {
    Job *first, *last;
    size_t cost;                 /* This is the sum for its jobs. */
    size_t by_class[PRIORITIES]; /* It has this many jobs of each priority. */
} Lane;

struct Pool {
    CompletionQueue *completions;
    size_t bulk_limit;    /* The pool may have one more thread than this, for the small lane. */
    atomic_uint posting;  /* This many threads are posting jobs that `jobs` no longer counts. */
    uint64_t throttled_until_ns; /* Until then, `bulk_limit` is halved. The mutex guards this. */
    /* The last small job of each priority came at this time. The GIL guards this. */
    uint64_t small_job_ns[PRIORITIES];

    pthread_mutex_t mutex; /* This guards the rest. */
    Lane urgent, bulk;
    Worker *workers;
    size_t threads;
    size_t in_bulk;  /* This many workers have bulk work. */
    size_t polling;  /* This many will look at the lanes without a further signal. */
    size_t batching; /* This many are on small cached reads, and will soon be back for more. */
    size_t jobs;     /* This many jobs have been submitted and are not finished. */
    /* These workers sleep. The one that worked last is first, since its caches are warm. */
    Worker *asleep;
    uint64_t spin_until_ns; /* Until then, one idle worker spins and does not sleep. */
    /* The thread that holds the mutex wakes these workers, and posts these jobs, once it has
     * released the mutex. */
    Worker *to_wake;
    Completion *to_post, **to_post_end;
    bool closing;
    bool pinning; /* A worker is pinning the page cache. */
    /* The copies of these ranges are over, and they are waiting to be unpinned. */
    PinnedRange *pinned_ranges;
    size_t pinned_bytes;

    /* This grows whenever there is work for a spinning worker, which reads it without the mutex. It
     * has a cache line to itself, so that those reads do not slow the event loop's writes. */
    char padding_before[CACHE_LINE_BYTES];
    atomic_uint signals;
    char padding_after[CACHE_LINE_BYTES];
};

/* pool.c */

void pool_init(Pool *, CompletionQueue *completions, size_t bulk_limit);
/* Queue a job. Return an errno if the pool is closed, or has no thread and cannot start one. */
int pool_submit(Pool *, Job *);
/* Leave the unclaimed part of a job undone. The job is reported as usual. */
void pool_stop(Pool *, Job *);
/* End the threads. If a job is unfinished, and so perhaps stuck, return false without waiting. */
bool pool_close(Pool *);
/* Fill the batch with the next work. Return false if there is none: at once without `wait`, and
 * otherwise when the pool closes. */
bool pool_claim(Worker *, Batch *, bool wait);
/* A worker calls this before anything that may wait for a disk, so that others take new jobs. */
void pool_may_block(Worker *);
/* Add a batch's results to its jobs, and post those that are now finished. */
void pool_report(Pool *, Batch *);
/* End the attempt to pin an `in_place` batch. If it worked, the batch has taken the rest of its
 * job. If not, the batch is void, and the job goes back to all the workers as an ordinary one. */
void pool_end_pinning(Pool *, Batch *, bool pinned);

/* inline_copy.c */

/* Return whether the whole job has been done on this thread. If not, it must be submitted, since
 * a part of it may have been launched. */
bool inline_copy_try(Pool *, Job *);

/* worker.c */

/* The function of a worker's thread. */
void *worker_run(void *worker);
/* Give the worker a bounce buffer unless it has one. Return false if there is no memory. */
bool worker_allocate_bounce(Worker *);
/* Return the worker's ring, or NULL. If one is wanted and refused, flag that in the batch. All of
 * a pool's files must want the same kind. */
Ring *worker_ring(Worker *, Batch *, RingKind);

/* pagecache_dma.c */

/* Pin the batch's one piece in the page cache and start its copy. Return whether it was pinned. */
bool pagecache_dma_start(Batch *);
/* Unpin and free a range. This waits for the GPU's running kernels. */
void pinned_range_release(PinnedRange *);

/* file.c and file_systems.c */

/* Return whether it is known, without blocking, that the path has no symlink and no dots. */
bool path_is_plain(const char *path);
/* Open a descriptor's file anew. Return the new descriptor, or -1 with errno set. */
int reopen(int fd, int flags);
/* Open a regular file. With `direct`, also try to open it with O_DIRECT. Return a status. */
int file_open(File *, const char *path, int flags, int mode, bool direct);
/* Open a regular file for reading if that cannot block, and return whether it was opened. The name
 * must be cached, and on one of these devices. With `plain`, it must hold no symlink. `cache_kinds`
 * has the CacheKind of each device. */
bool file_open_cached(File *, const char *path, bool direct, bool plain, const uint64_t *devices,
                      const uint8_t *cache_kinds, size_t count);
/* Give the status and the CacheKind of a file that `file_open_cached` would open, or return false. */
struct statx;
bool file_find_cached(const char *path, struct statx *, uint8_t *cache_kind, const uint64_t *devices,
                      const uint8_t *cache_kinds, size_t count);
/* Set `local`, `cache_kind` and `write_alignment` of a file that is open. */
void file_identify_file_system(File *);
/* Open another's file with a new descriptor, for buffered reads. Return whether that worked. */
bool file_open_again(File *, const File *other);
/* Make a hard link to an open file, which may be from O_TMPFILE. Return a status, which is EEXIST if
 * the name is taken. */
int file_link(File *, const char *path);
/* Close the file but keep its `map`, which is slow to unmap and which another file may take. */
int file_close_descriptors(File *);
int file_close(File *);
/* Take another's mapping, if that is of the same file, unchanged. Neither may be in use. */
bool file_take_mapping(File *, File *other);
/* Return the size as it is now, or 0 if that cannot be found. */
uint64_t file_size(File *);
/* Return the offset from which bytes that have just been read from the page cache are not valid.
 *
 * A truncation lowers the size and then zeroes the rest of the last page, while a read checks the
 * size and then copies. So a read can give its full count with zeros in it, and only the size after
 * the copy shows that. This never blocks. It returns UINT64_MAX if the size shows nothing. */
uint64_t file_end_after_read(const File *);

/* page_cache.c */

void cache_probe_unmap(CacheProbe *);
/* Return whether the range is cached. Where the kernel does not say, this is judged by samples. */
bool file_is_cached(File *, uint64_t offset, uint64_t bytes);
/* Read what is cached, and return as pread does. With an ORDINARY_CACHE, this also sets the disk
 * working on the rest. */
ssize_t file_read_without_waiting(File *, void *memory, size_t bytes, uint64_t offset);
/* Read the whole range if that cannot block, and return whether it was read. */
bool file_read_cached(File *, void *memory, size_t bytes, uint64_t offset);

/* file_io.c */

/* Return whether the batch is best read into one range of memory, and scattered from there. */
bool file_would_gather(const Batch *);
/* Return how many of a piece's bytes lie within its file, which is memory or a drive. */
uint32_t piece_bytes_in_bounds(const Piece *);
/* Read what the page cache holds of every piece without waiting, and set its `done`. */
void file_transfer_cached(Batch *);
/* Read or write every piece's `memory`, and set its `done` and its `status`. */
void file_transfer(Worker *, Batch *);

/* kernel_copy.c */

/* Copy the parts into `packed`, or out of it, up to MAX_CHUNK_BYTES. Return a status, which is
 * EFAULT if either side maps a file that has been truncated. */
int copy_by_kernel(const struct iovec *parts, size_t count, struct iovec packed, bool packs);

/* sector_io.c, tcp_server.c and tcp_client.c */

/* Do as `file_transfer` does, on a drive. */
void sector_transfer(Worker *, Batch *);
/* Move the batch's one piece between its file and its job's socket. */
void tcp_server_transfer(Worker *, Batch *);
/* Move the batch all the way between a server and the buffer. Return a status. */
int tcp_client_transfer(Worker *, Batch *);
