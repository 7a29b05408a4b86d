/* One request to a server: a stretch of a job, of any number of pieces. It is long, because the
 * server spends as much on a request as on a megabyte. docs/protocol.md has the frames.
 *
 * For a GPU it goes in turns through the two halves of one slot: while one half is on the bus,
 * the other is on the wire. */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <string.h>

#include "engine.h"

enum { DONE = 1, ERROR = 2, DATA = 4, READ = 24, WRITE = 25, MAX_MESSAGE_BYTES = 1024 };

typedef struct {
    uint8_t kind, flags, priority, reserved;
    uint32_t length;
    uint64_t id, handle, count, timeout_us;
} Header;

/* A place among a job's pieces. */
typedef struct {
    size_t piece;
    uint64_t position;
} Place;

typedef struct {
    uint64_t offset, address, bytes;
} Span;

typedef struct {
    Worker *worker;
    Batch *batch;
    Job *job;
    Lease lease;
    Place place;    /* of the next byte to cross */
    Slot *slot;
    bool copying;
    size_t half_at; /* where the next turn goes in the slot */
} Exchange;

static Span next_span(const Job *job, Place *place, uint64_t until) {
    size_t i = place->piece;
    uint64_t into = place->position - (i ? job->ends[i - 1] : 0), end = job->ends[i];
    Span span = {job->offsets[i] + into, job->addresses[i] + into, MIN(end, until) - place->position};
    place->piece += (place->position += span.bytes) == end;
    return span;
}

/* The buffer's next stretches, up to a position, with neighbours joined. Gives how many. */
static size_t next_copies(Exchange *exchange, uint64_t until, size_t at, Copy *copies) {
    size_t count = 0;
    while (exchange->place.position < until && count < MAX_COPIES) {
        Span span = next_span(exchange->job, &exchange->place, until);
        Copy *last = count ? &copies[count - 1] : NULL;
        if (last && last->address + last->bytes == span.address) last->bytes += span.bytes;
        else copies[count++] = (Copy){span.address, at, span.bytes};
        at += span.bytes;
    }
    return count;
}

static int cross(Exchange *exchange, void *memory, size_t bytes, bool sending) {
    return lane_cross(&exchange->lease, &(struct iovec){memory, bytes}, bytes > 0, sending);
}

static int turn_on_host(Exchange *exchange, uint64_t until) {
    Copy copies[MAX_COPIES];
    struct iovec parts[MAX_COPIES];
    size_t count = next_copies(exchange, until, 0, copies);
    for (size_t i = 0; i < count; i++) parts[i] = (struct iovec){(void *)copies[i].address, copies[i].bytes};
    return lane_cross(&exchange->lease, parts, count, exchange->job->write);
}

static int finish_copying(Exchange *exchange) {
    int status = exchange->copying ? device->finish(exchange->slot) : 0;
    exchange->copying = false;
    return status;
}

static int start_copying(Exchange *exchange, const Copy *copies, size_t count) {
    Slot *slot = exchange->slot;
    int status = finish_copying(exchange);
    if (status) return status;
    if (!slot->pinned) exchange->batch->notes |= PINNING_REFUSED;
    memcpy(slot->copies, copies, count * sizeof *copies);
    status = device->start(slot, count, !exchange->job->write, exchange->job->urgent);
    exchange->copying = !status;
    return status;
}

static int release_slot(Exchange *exchange) {
    int status = finish_copying(exchange);
    if (exchange->slot) device->release(exchange->slot);
    exchange->slot = NULL;
    return status;
}

/* Between the GPU and the worker's own memory, by a slot that is held for no longer than that. */
static int copy_by_bounce(Exchange *exchange, const Copy *copies, size_t count, size_t bytes) {
    Job *job = exchange->job;
    int status = device->acquire(job->staging, job->urgent ? CLAIM_URGENT : CLAIM_BULK, true, &exchange->slot);
    if (status) return status;
    if (!job->write) memcpy(exchange->slot->data, exchange->worker->bounce, bytes);
    if (!(status = start_copying(exchange, copies, count))) status = finish_copying(exchange);
    if (job->write) memcpy(exchange->worker->bounce, exchange->slot->data, bytes);
    release_slot(exchange);
    return status;
}

static int turn_on_gpu(Exchange *exchange, uint64_t until) {
    Job *job = exchange->job;
    int status = exchange->slot ? 0 : device->acquire(job->staging, CLAIM_SPARE, false, &exchange->slot);
    if (status && status != EAGAIN) return status;
    bool is_staged = exchange->slot;
    if (!is_staged && !worker_make_bounce(exchange->worker)) return ENOMEM;

    Copy copies[MAX_COPIES];
    size_t half = device->slot_bytes(job->staging) / 2, at = is_staged ? exchange->half_at : 0;
    uint64_t from = exchange->place.position;
    size_t count = next_copies(exchange, MIN(until, from + half), at, copies);
    size_t bytes = exchange->place.position - from;
    char *memory = is_staged ? exchange->slot->data + at : exchange->worker->bounce;
    exchange->half_at = half - at;

    if (!job->write && (status = cross(exchange, memory, bytes, false))) return status;
    status = is_staged ? start_copying(exchange, copies, count) : copy_by_bounce(exchange, copies, count, bytes);
    if (status || !job->write || (status = finish_copying(exchange))) return status;
    return cross(exchange, memory, bytes, true);
}

static int carry(Exchange *exchange, uint64_t bytes) {
    int status = 0;
    for (uint64_t until = exchange->place.position + bytes; !status && exchange->place.position < until;)
        status = (exchange->job->staging ? turn_on_gpu : turn_on_host)(exchange, until);
    return status;
}

static int ask(Exchange *exchange, uint64_t bytes) {
    Job *job = exchange->job;
    uint64_t table[MAX_REMOTE_PIECES][2], until = exchange->place.position + bytes, now = now_ns();
    size_t count = 0;
    for (Place place = exchange->place; place.position < until; count++) {
        Span span = next_span(job, &place, until);
        table[count][0] = htole64(span.offset);
        table[count][1] = htole64(span.bytes);
    }
    uint64_t left_us = job->deadline_ns > now ? (job->deadline_ns - now) / 1000 : 0;
    Header header = {
        .kind = job->write ? WRITE : READ,
        .priority = job->priority,
        .length = htole32(count * sizeof *table + job->file->name.iov_len),
        .handle = htole64(job->file->handle),
        .count = htole64(bytes),
        .timeout_us = htole64(job->deadline_ns ? left_us + 1 : 0),
    };
    struct iovec parts[] = {{&header, sizeof header}, {table, count * sizeof *table}, job->file->name};
    int status = lane_cross(&exchange->lease, parts, 3, true);
    return status || !job->write ? status : carry(exchange, bytes);
}

/* Gives the status of the exchange itself. The server's verdict goes in the claim. */
static int hear_answer(Exchange *exchange, Piece *claim) {
    for (;;) {
        Header header;
        int status = cross(exchange, &header, sizeof header, false);
        if (status) return status;
        uint64_t count = le64toh(header.count), length = le32toh(header.length);
        uint64_t crossed = exchange->place.position - claim->position;
        if (header.kind == DATA && !length && count <= claim->bytes - crossed) {
            if ((status = carry(exchange, count))) return status;
        } else if (header.kind == DONE && !length && (exchange->job->write ? count == crossed : count <= crossed)) {
            claim->done = count;
            return 0;
        } else if (header.kind == ERROR && count && count < 4096 && length <= MAX_MESSAGE_BYTES) {
            claim->status = count;
            return cross(exchange, (char[MAX_MESSAGE_BYTES]){0}, length, false);
        } else {
            return EPROTO;
        }
    }
}

int remote_move(Worker *worker, Batch *batch) {
    Piece *claim = &batch->pieces[0];
    Job *job = claim->job;
    Exchange exchange = {
        .worker = worker, .batch = batch, .job = job,
        .lease = {.lanes = job->file->lanes, .abandoned_ns = &job->abandoned_ns, .writes = job->write},
        .place = {batch->first_piece, claim->position},
    };
    int status = lane_take(&exchange.lease);
    if (status) return status;
    if (!(status = ask(&exchange, claim->bytes))) status = hear_answer(&exchange, claim);
    int copied = release_slot(&exchange);
    lane_give_back(&exchange.lease, !status);
    return status ? status : copied;
}
