/* A client's side of a TCP transfer: one RPC, for a chunk of a job that may span many pieces.
 * The chunk is long, because the server spends as much on an RPC as on a megabyte.
 * docs/protocol.md describes the frames.
 *
 * For a buffer on a GPU, the payload goes in steps through the two halves of one staging slot.
 * While one half is on the bus, the other is on the wire. */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "engine.h"

enum { FRAME_DONE = 1, FRAME_ERROR = 2, FRAME_DATA = 4, FRAME_READ = 24, FRAME_WRITE = 25 };
enum { MAX_MESSAGE_BYTES = 1024, ERRNO_LIMIT = 4096 };

typedef struct {
    uint8_t kind, flags, priority, reserved;
    uint32_t length;
    uint64_t id, handle, count, timeout_us;
} FrameHeader;

/* A position in a job, with the index of the piece that holds it. */
typedef struct {
    size_t piece;
    uint64_t position;
} Cursor;

typedef struct {
    uint64_t offset, address, bytes;
} Span;

typedef struct {
    Worker *worker;
    Batch *batch;
    Job *job;
    ConnRef ref;
    Cursor cursor; /* The next byte of the payload is here. */
    Slot *slot;
    bool copying;
    size_t next_half; /* The next step uses the half of the slot at this offset. */
} Rpc;

/* Return the rest of the piece at the cursor, up to the position `until`, and advance the
 * cursor. */
static Span next_span(const Job *job, Cursor *cursor, uint64_t until) {
    size_t i = cursor->piece;
    uint64_t skipped = cursor->position - (i ? job->ends[i - 1] : 0), end = job->ends[i];
    Span span = {job->offsets[i] + skipped, job->addresses[i] + skipped,
                 MIN(end, until) - cursor->position};
    cursor->piece += (cursor->position += span.bytes) == end;
    return span;
}

/* Fill `copies` with the buffer's next ranges up to the position `until`, with adjacent ones
 * joined. They are packed in the slot from the offset `at`. Return their count. */
static size_t next_copies(Rpc *rpc, uint64_t until, size_t at, Copy *copies) {
    size_t count = 0;
    while (rpc->cursor.position < until && count < MAX_COPIES) {
        Span span = next_span(rpc->job, &rpc->cursor, until);
        Copy *last = count ? &copies[count - 1] : NULL;
        if (last && last->address + last->bytes == span.address) last->bytes += span.bytes;
        else copies[count++] = (Copy){span.address, at, span.bytes};
        at += span.bytes;
    }
    return count;
}

static int sendrecv(Rpc *rpc, void *memory, size_t bytes, bool sending) {
    return conn_sendrecv(&rpc->ref, &(struct iovec){memory, bytes}, bytes > 0, sending);
}

/* Move the parts, of `bytes` in all, through TLS and the worker's bounce buffer. OpenSSL must not
 * touch the caller's memory, which may map a file that another process has truncated. */
static int sendrecv_by_bounce(Rpc *rpc, const struct iovec *parts, size_t count, size_t bytes) {
    if (!worker_allocate_bounce(rpc->worker)) return ENOMEM;
    struct iovec packed = {rpc->worker->bounce, bytes};
    bool sending = rpc->job->write;
    int status = sending ? copy_by_kernel(parts, count, packed, true) : 0;
    if (!status) status = sendrecv(rpc, packed.iov_base, bytes, sending);
    return status || sending ? status : copy_by_kernel(parts, count, packed, false);
}

static int step_on_host(Rpc *rpc, uint64_t until) {
    Copy copies[MAX_COPIES];
    struct iovec parts[MAX_COPIES];
    bool has_tls = rpc->ref.conn->tls;
    uint64_t from = rpc->cursor.position;
    if (has_tls) until = MIN(until, from + TLS_BATCH_BYTES);
    size_t count = next_copies(rpc, until, 0, copies);
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct iovec){(void *)copies[i].address, copies[i].bytes};
    if (has_tls) return sendrecv_by_bounce(rpc, parts, count, rpc->cursor.position - from);
    return conn_sendrecv(&rpc->ref, parts, count, rpc->job->write);
}

static int finish_copying(Rpc *rpc) {
    int status = rpc->copying ? device->finish(rpc->slot) : 0;
    rpc->copying = false;
    return status;
}

static int start_copying(Rpc *rpc, const Copy *copies, size_t count) {
    Slot *slot = rpc->slot;
    int status = finish_copying(rpc);
    if (status) return status;
    if (!slot->pinned) rpc->batch->flags |= PINNING_REFUSED;
    memcpy(slot->copies, copies, count * sizeof *copies);
    status = device->start(slot, count, !rpc->job->write, rpc->job->urgent);
    rpc->copying = !status;
    return status;
}

static int release_slot(Rpc *rpc) {
    int status = finish_copying(rpc);
    if (rpc->slot) device->release(rpc->slot);
    rpc->slot = NULL;
    return status;
}

/* Copy between the GPU and the worker's bounce buffer, holding a slot only for that copy. */
static int copy_by_bounce(Rpc *rpc, const Copy *copies, size_t count, size_t bytes) {
    Job *job = rpc->job;
    int status =
        device->acquire(job->staging, job->urgent ? QUOTA_URGENT : QUOTA_BULK, true, &rpc->slot);
    if (status) return status;
    if (!job->write) memcpy(rpc->slot->data, rpc->worker->bounce, bytes);
    if (!(status = start_copying(rpc, copies, count))) status = finish_copying(rpc);
    if (job->write) memcpy(rpc->worker->bounce, rpc->slot->data, bytes);
    release_slot(rpc);
    return status;
}

/* Move up to half a slot of payload. A server can hang, so the RPC keeps a slot only if one is
 * spare, and otherwise uses the bounce buffer. */
static int step_on_gpu(Rpc *rpc, uint64_t until) {
    Job *job = rpc->job;
    int status = rpc->slot ? 0 : device->acquire(job->staging, QUOTA_HALF, false, &rpc->slot);
    if (status && status != EAGAIN) return status;
    bool is_staged = rpc->slot;
    if (!is_staged && !worker_allocate_bounce(rpc->worker)) return ENOMEM;

    Copy copies[MAX_COPIES];
    size_t half = device->slot_bytes(job->staging) / 2, at = is_staged ? rpc->next_half : 0;
    uint64_t from = rpc->cursor.position;
    size_t count = next_copies(rpc, MIN(until, from + half), at, copies);
    size_t bytes = rpc->cursor.position - from;
    char *memory = is_staged ? rpc->slot->data + at : rpc->worker->bounce;
    rpc->next_half = half - at;

    if (!job->write && (status = sendrecv(rpc, memory, bytes, false))) return status;
    status =
        is_staged ? start_copying(rpc, copies, count) : copy_by_bounce(rpc, copies, count, bytes);
    if (status || !job->write || (status = finish_copying(rpc))) return status;
    return sendrecv(rpc, memory, bytes, true);
}

static int move_payload(Rpc *rpc, uint64_t bytes) {
    int status = 0;
    for (uint64_t until = rpc->cursor.position + bytes; !status && rpc->cursor.position < until;)
        status = (rpc->job->staging ? step_on_gpu : step_on_host)(rpc, until);
    return status;
}

/* Send the request's frame, and for a write its payload too. */
static int send_request(Rpc *rpc, uint64_t bytes) {
    Job *job = rpc->job;
    uint64_t table[MAX_REMOTE_PIECES][2], until = rpc->cursor.position + bytes, now = now_ns();
    size_t count = 0;
    for (Cursor cursor = rpc->cursor; cursor.position < until; count++) {
        Span span = next_span(job, &cursor, until);
        table[count][0] = htole64(span.offset);
        table[count][1] = htole64(span.bytes);
    }
    uint64_t left_us = job->deadline_ns > now ? (job->deadline_ns - now) / 1000 : 0;
    FrameHeader header = {
        .kind = job->write ? FRAME_WRITE : FRAME_READ,
        .priority = job->priority,
        .length = htole32(count * sizeof *table + job->file->name.iov_len),
        .handle = htole64(job->file->handle),
        .count = htole64(bytes),
        .timeout_us = htole64(job->deadline_ns ? left_us + 1 : 0),
    };
    struct iovec parts[] = {
        {&header, sizeof header}, {table, count * sizeof *table}, job->file->name};
    int status = conn_sendrecv(&rpc->ref, parts, 3, true);
    return status || !job->write ? status : move_payload(rpc, bytes);
}

/* Receive frames up to the reply's last one, and return the status of the connection. The
 * server's own result goes into `chunk`. */
static int receive_reply(Rpc *rpc, Piece *chunk) {
    for (;;) {
        FrameHeader header;
        int status = sendrecv(rpc, &header, sizeof header, false);
        if (status) return status;
        uint64_t count = le64toh(header.count), length = le32toh(header.length);
        uint64_t transferred = rpc->cursor.position - chunk->position;
        if (header.kind == FRAME_DATA && !length && count <= chunk->bytes - transferred) {
            if ((status = move_payload(rpc, count))) return status;
        } else if (header.kind == FRAME_DONE && !length &&
                   (rpc->job->write ? count == transferred : count <= transferred)) {
            chunk->done = count;
            return 0;
        } else if (header.kind == FRAME_ERROR && count && count < ERRNO_LIMIT &&
                   length <= MAX_MESSAGE_BYTES) {
            chunk->status = count;
            return sendrecv(rpc, (char[MAX_MESSAGE_BYTES]){0}, length, false);
        } else {
            return EPROTO;
        }
    }
}

int tcp_client_transfer(Worker *worker, Batch *batch) {
    Piece *chunk = &batch->pieces[0];
    Job *job = chunk->job;
    Rpc rpc = {
        .worker = worker,
        .batch = batch,
        .job = job,
        .ref = {.conns = job->file->conns,
                .abandoned_ns = &job->abandoned_ns,
                .is_write = job->write},
        .cursor = {batch->first_piece, chunk->position},
    };
    int status = conn_acquire(&rpc.ref);
    if (status) return status;
    if (!(status = send_request(&rpc, chunk->bytes))) status = receive_reply(&rpc, chunk);
    int copied = release_slot(&rpc);
    conn_release(&rpc.ref, !status);
    return status ? status : copied;
}
