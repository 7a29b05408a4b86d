/* The HTTP engine. It moves bytes and checks responses. It never retries, and follows no redirect:
 * a job ends at its first failure, and Python decides what comes next.
 *
 * A *job* is one plain request, or a read of some spans of a transfer. It waits in a *lane*, which
 * is a FIFO with a limit on its connections. A lane turns its first job into *exchanges*, each of
 * which is one request and its response: one for a plain request, and one for each range of a read.
 * It gives each exchange to the least busy *worker* of its *pool*. A worker is a thread that drives
 * many connections.
 *
 *     lane.c       queues jobs, hands out exchanges, and reports jobs that are over
 *     range.c      cuts a read into ranges, checks their responses, and places their bytes
 *     exchange.c   one request and its response, on an easy handle
 *     worker.c     a thread, with its multi handle and its sockets
 *     staged.c     gathers the bytes of a worker's connections in staging, for copies to a GPU
 *     libcurl.c    loads the library
 *     module.c     the Python types
 *
 * The pool's mutex guards its lanes, the workers' inboxes and loads, and what a job's comments say.
 * Everything else in a worker or an exchange belongs to that worker's thread. */
#pragma once

#include "completion_queue.h"
#include "device.h"
#include "libcurl.h"

extern const DeviceApi *device;

typedef struct Job Job;
typedef struct Exchange Exchange;
typedef struct Worker Worker;

/* Bytes that grow at their end. A null byte follows them, unless `data` is NULL. */
typedef struct {
    char *data;
    size_t size, capacity;
} Bytes;

/* Some positions of a transfer. */
typedef struct {
    uint64_t start, end;
} Span;

/* Why a response to a range was not used. */
typedef enum {
    NOT_REFUSED,
    OTHER_STATUS,  /* Its status is not one that carries the range. */
    OTHER_VERSION, /* Its fingerprint or the object's size is not the job's. */
    OTHER_RANGE,   /* Its Content-Range or its length does not fit the request. */
} Refusal;

/* How an exchange ended. */
typedef struct {
    int curl_code, os_errno;
    int tunnel_status; /* A proxy's answer to CONNECT, or 0. */
    Refusal refusal;
    Bytes head, body; /* The body is kept unless it is a range's bytes. */
    bool is_truncated;
    char message[CURL_ERROR_SIZE];
} Outcome;

typedef struct {
    pthread_mutex_t mutex;
    CompletionQueue *completions;
    Worker **workers;
    size_t worker_count, max_workers;
    /* A further worker starts once each has this many exchanges. */
    size_t exchanges_per_worker;
    long idle_connections; /* Each worker keeps at most this many. */
    bool is_bulk, is_urgent;
    atomic_bool is_closing;
} Pool;

/* Running totals, from which Python works out how many connections the link can use. */
typedef struct {
    uint64_t at_ns;        /* The integrals below go up to this time. */
    uint64_t busy_ns;      /* The integral of the number of exchanges. */
    uint64_t receiving_ns; /* The same, for those whose range has begun to arrive. */
    uint64_t backlog_ns;   /* The time for which work has waited for a connection. */
    /* The ranges that have begun to arrive, the sum of their lengths, and that of their waits. */
    uint64_t responses, response_bytes, latency_ns;
    uint64_t least_latency_ns; /* The shortest of those waits. */
    _Atomic uint64_t bytes;
} LaneTotals;

typedef struct {
    Pool *pool;
    Job *first, *last;
    size_t connections, exchanges, receiving;
    uint64_t range_bytes; /* No range is longer than this. */
    /* As the queue runs out, ranges shrink to this, so that all connections finish together. */
    uint64_t last_range_bytes;
    uint64_t gap_bytes; /* Pieces that are at most this far apart share a range. */
    LaneTotals totals;
} Lane;

struct Job {
    Completion completion;
    Lane *lane;

    /* The request. `target` goes into its first line unchanged, whereas libcurl would respell the
     * URL's escapes. `headers` has a line for each. An empty `proxy`, `ca_file` or `ca_folder` is
     * not used, and if the last two are both empty, libcurl's own defaults are. */
    const char *method, *url, *headers, *target, *proxy, *ca_file, *ca_folder;
    uint64_t patience_ns; /* An exchange fails once nothing has moved for this long. */
    const char *body;     /* This is NULL if the request has none. */
    size_t body_bytes, max_response_bytes;

    /* A read. The three arrays are the rows of `Transfer.table`. */
    bool is_read, is_urgent;
    /* Its ranges are as long as can be, and each may come as a part of the whole object. */
    bool is_sequential;
    const int64_t *offsets, *addresses, *ends;
    int64_t only_piece[3];
    size_t piece_count;
    Staging *staging; /* This is NULL for host memory. */
    uint64_t range_bytes;
    /* A response's fingerprint is the values of these headers. Both have a line for each. */
    const char *fingerprint_names;

    atomic_bool is_abandoned, is_unpinned;
    _Atomic uint64_t moved;

    /* The pool's mutex guards the rest, until the job is reported. */
    Job *previous, *next;
    bool is_queued, is_stopped, has_outcome, is_reported;
    size_t exchanges; /* Those that may still touch its memory. */
    size_t responses; /* Those whose bytes were accepted. */
    Span *spans;      /* What is left to ask for. The last goes first. */
    size_t span_count, span_capacity;
    /* Every response must agree with these. If `size` is negative, the first response sets them,
     * and leaves its head in `first_head`. */
    int64_t size;
    Bytes fingerprint, first_head;
    int64_t end_of_object; /* The least position that lies past the object's end, or -1. */
    int status;            /* A failure of this machine or its GPU: see device.h. */
    Outcome outcome;       /* That of a plain request, or of a read's first failed range. */
};

struct Exchange {
    Exchange *next;
    Job *job;
    Worker *worker;
    CURL *easy;
    struct curl_slist *headers;
    Outcome outcome;
    int status;
    bool has_head, is_receiving, is_over;
    uint64_t started_ns, active_ns;
    bool was_active;
    size_t sent;

    /* A range. Its pieces are those of `span`, and it asks for the offsets `first` to `last`. */
    Span span;
    uint64_t first, last;
    uint64_t offset, end_offset; /* Of the next byte of the body, and of the body's end. */
    uint64_t position;           /* Everything before this has been placed. */
    size_t piece;                /* The piece that `position` is in. */
    uint64_t counted_offset, counted_position; /* The totals include everything before these. */
    size_t batches;                            /* Those that hold some of its bytes. */
};

/* A slot, and the exchange that each of its copies is for. */
typedef struct {
    Slot *slot;
    size_t count, bytes, capacity;
    uint64_t since_ns;
    bool is_urgent;
    Exchange *owners[MAX_COPIES];
} Batch;

/* A worker's bytes on their way to one GPU. One batch fills while the other is copied. */
typedef struct Stage {
    struct Stage *next;
    Staging *staging;
    Batch batches[2], *filling, *copying;
} Stage;

enum { MAX_SPARE_HANDLES = 32 };

struct Worker {
    Pool *pool;
    pthread_t thread;
    int epoll_fd, wake_fd;
    Exchange *inbox, **inbox_end;
    size_t load; /* Its exchanges that are in the inbox or on a connection. */

    CURLM *multi;
    uint64_t timer_ns; /* When libcurl wants to be called, or 0. */
    uint64_t yield_due_ns;
    Exchange *running;
    CURL *spare_handles[MAX_SPARE_HANDLES];
    size_t spare_count;
    Stage *stages;
    size_t unsettled; /* Its exchanges that are over, but whose bytes are still in staging. */
};

/* lane.c. Each of these takes the pool's mutex. */
void lane_submit(Job *);
void lane_stop(Job *, bool abandon);
void lane_configure(Lane *, size_t connections, uint64_t range_bytes, uint64_t last_range_bytes,
                    uint64_t gap_bytes);
void lane_read_totals(Lane *, LaneTotals *);
/* Compares a response's version with the job's, or makes it the job's. */
Refusal lane_accept(Exchange *, const Bytes *fingerprint, int64_t size, uint64_t latency_ns);
/* The exchange has left its connection, which another may now use. */
void lane_end_exchange(Exchange *);
/* Nothing will touch the exchange's memory again. This frees it, and may report its job. */
void lane_settle(Exchange *);

/* range.c */
/* Takes the next range from the job's spans. Returns false if the object ends before it. The caller
 * holds the pool's mutex. */
bool range_cut(Job *, Exchange *);
/* Decides whether the response whose head has come carries the range. */
Refusal range_check(Exchange *, int http_status, uint64_t latency_ns);
/* Places some of the body. Returns false if the exchange must end. */
bool range_receive(Exchange *, const char *data, size_t bytes);

/* exchange.c */
bool bytes_append(Bytes *, const char *data, size_t size);
void outcome_free(Outcome *);
/* Returns false if the exchange could not be given to libcurl. It must be ended either way. */
bool exchange_begin(Exchange *);
void exchange_end(Exchange *, int curl_code);
/* Adds what has arrived to the totals of the job and the lane. */
void exchange_count(Exchange *);

/* worker.c */
/* Adds a worker to the pool, and returns an errno. The caller holds the pool's mutex. */
int worker_start(Pool *);
void worker_wake(Worker *);
/* A worker calls this for each chunk of a body. It may let other threads have the core. */
void worker_share_core(Worker *);
/* Ends the workers. The pool must have no jobs. */
void pool_close(Pool *);

/* staged.c */
/* Takes bytes for an address on the GPU of the exchange's job. Returns a status. */
int staged_append(Exchange *, uint64_t address, const char *data, size_t bytes);
/* Finishes the copies of every batch that was begun or launched before this time. Returns whether
 * the worker still holds a slot. */
bool staged_flush(Worker *, uint64_t before_ns);
void staged_free(Worker *);
