/* A batch's exchange with a server. No wait here has a limit of its own: the session's heartbeat
 * decides when the server is lost, and the application when a request is. */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "engine.h"

/* How often a waiting worker looks up, and how long an abandoned exchange has to end by itself. */
enum { LOOK_UP_NS = 4000000 };

enum { DONE = 1, ERROR = 2, DATA = 4, READ = 24, WRITE = 25, MAX_MESSAGE_BYTES = 1024 };

typedef struct {
    uint8_t kind, flags, priority, reserved;
    uint32_t length;
    uint64_t id, handle, count, timeout_us;
} Header;

typedef struct {
    Job *job;
    Lanes *lanes;
    int fd;
    bool hung_up;
} Exchange;

void lanes_init(Lanes *lanes) {
    mutex_init_brief(&lanes->mutex);
    pthread_cond_init(&lanes->changed, NULL);
}

/* A forked child may have a copy of the descriptor, which would keep the connection open. */
static void hang_up(int fd) {
    shutdown(fd, SHUT_RDWR);
    close(fd);
}

void lanes_add(Lanes *lanes, int fd) {
    struct timeval patience = {.tv_usec = LOOK_UP_NS / 1000};
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    pthread_mutex_lock(&lanes->mutex);
    if (lanes->status || lanes->count == MAX_LANES) {
        hang_up(fd);
    } else {
        lanes->all[lanes->count].fd = fd;
        lanes->all[lanes->count++].busy = false;
        pthread_cond_broadcast(&lanes->changed);
    }
    pthread_mutex_unlock(&lanes->mutex);
}

static void drop(Lanes *lanes, size_t i) {
    hang_up(lanes->all[i].fd);
    lanes->all[i] = lanes->all[--lanes->count];
}

void lanes_fail(Lanes *lanes, int status) {
    pthread_mutex_lock(&lanes->mutex);
    if (!lanes->status) lanes->status = status;
    for (size_t i = lanes->count; i--;) {
        if (lanes->all[i].busy) shutdown(lanes->all[i].fd, SHUT_RDWR);
        else drop(lanes, i);
    }
    pthread_cond_broadcast(&lanes->changed);
    pthread_mutex_unlock(&lanes->mutex);
}

static int take(Exchange *exchange) {
    Lanes *lanes = exchange->lanes;
    int status;
    pthread_mutex_lock(&lanes->mutex);
    while (!(status = exchange->job->abandoned_ns ? ECANCELED : lanes->status)) {
        size_t i = 0;
        while (i < lanes->count && lanes->all[i].busy) i++;
        if (i < lanes->count) {
            lanes->all[i].busy = true;
            exchange->fd = lanes->all[i].fd;
            break;
        }
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + LOOK_UP_NS) / 1000000000;
        until.tv_nsec = (until.tv_nsec + LOOK_UP_NS) % 1000000000;
        pthread_cond_timedwait(&lanes->changed, &lanes->mutex, &until);
    }
    pthread_mutex_unlock(&lanes->mutex);
    return status;
}

static void give_back(Exchange *exchange, bool in_step) {
    Lanes *lanes = exchange->lanes;
    pthread_mutex_lock(&lanes->mutex);
    size_t i = 0;
    while (lanes->all[i].fd != exchange->fd) i++;
    lanes->all[i].busy = false;
    if (!in_step || lanes->status) drop(lanes, i);
    pthread_cond_signal(&lanes->changed);
    pthread_mutex_unlock(&lanes->mutex);
}

/* Hanging up tells the server to stop. A write then waits for it to hang up too, since until then
 * the file may still change. */
static bool gives_up(Exchange *exchange) {
    uint64_t since = exchange->job->abandoned_ns;
    if (!since || now_ns() < since + LOOK_UP_NS) return false;
    if (!exchange->hung_up) shutdown(exchange->fd, SHUT_WR);
    exchange->hung_up = true;
    return !exchange->job->write;
}

/* Sends or receives all of these parts, which it uses up. */
static int cross(Exchange *exchange, struct iovec *parts, size_t count, bool sending) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    while (message.msg_iovlen) {
        if (gives_up(exchange) || (sending && exchange->hung_up)) return ECANCELED;
        ssize_t moved = sending ? sendmsg(exchange->fd, &message, MSG_NOSIGNAL)
                                : recvmsg(exchange->fd, &message, MSG_WAITALL);
        if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        if (moved <= 0) return ECONNRESET;
        exchange->lanes->traffic += moved;
        for (; message.msg_iovlen && (size_t)moved >= message.msg_iov->iov_len; message.msg_iovlen--)
            moved -= message.msg_iov++->iov_len;
        if (moved) {
            message.msg_iov->iov_base = (char *)message.msg_iov->iov_base + moved;
            message.msg_iov->iov_len -= moved;
        }
    }
    return 0;
}

static int receive(Exchange *exchange, void *memory, size_t bytes) {
    return cross(exchange, &(struct iovec){memory, bytes}, bytes > 0, false);
}

/* The memory of the batch's first `bytes`, in as few parts as may be. */
static size_t parts_of(Batch *batch, size_t bytes, struct iovec *parts) {
    size_t count = 0;
    for (Piece *piece = batch->pieces; bytes; piece++) {
        size_t some = MIN(bytes, piece->bytes);
        struct iovec *last = count ? &parts[count - 1] : NULL;
        if (last && (char *)last->iov_base + last->iov_len == piece->memory) last->iov_len += some;
        else parts[count++] = (struct iovec){piece->memory, some};
        bytes -= some;
    }
    return count;
}

static int ask(Exchange *exchange, Batch *batch) {
    Job *job = exchange->job;
    uint64_t table[MAX_PIECES][2], now = now_ns();
    for (size_t i = 0; i < batch->count; i++) {
        table[i][0] = htole64(batch->pieces[i].offset);
        table[i][1] = htole64(batch->pieces[i].bytes);
    }
    uint64_t left_us = job->deadline_ns > now ? (job->deadline_ns - now) / 1000 : 0;
    Header header = {
        .kind = batch->write ? WRITE : READ,
        .priority = job->priority,
        .length = htole32(batch->count * sizeof *table),
        .handle = htole64(job->file->handle),
        .count = htole64(batch->bytes),
        .timeout_us = htole64(job->deadline_ns ? left_us + 1 : 0),
    };
    struct iovec parts[MAX_PIECES + 2] = {{&header, sizeof header}, {table, batch->count * sizeof *table}};
    return cross(exchange, parts, 2 + (batch->write ? parts_of(batch, batch->bytes, parts + 2) : 0), true);
}

/* Gives the lane's own status. The server's goes in `refusal`. */
static int hear_answer(Exchange *exchange, Batch *batch, uint64_t *done, int *refusal) {
    Header header;
    uint64_t arrived = batch->write ? batch->bytes : 0;
    int status = receive(exchange, &header, sizeof header);
    if (!status && header.kind == DATA) {
        struct iovec parts[MAX_PIECES];
        arrived = le64toh(header.count);
        if (batch->write || header.length || arrived > batch->bytes) return EPROTO;
        status = cross(exchange, parts, parts_of(batch, arrived, parts), false);
        if (!status) status = receive(exchange, &header, sizeof header);
    }
    if (status) return status;

    uint64_t count = le64toh(header.count), length = le32toh(header.length);
    if (header.kind == ERROR && count && count < 4096 && length <= MAX_MESSAGE_BYTES) {
        *refusal = count;
        return receive(exchange, (char[MAX_MESSAGE_BYTES]){0}, length);
    }
    bool is_whole = batch->write ? count == arrived : count <= arrived;
    if (header.kind != DONE || length || !is_whole) return EPROTO;
    *done = count;
    return 0;
}

void lanes_transfer(Batch *batch) {
    Job *job = batch->pieces[0].job;
    Exchange exchange = {.job = job, .lanes = job->file->lanes};
    uint64_t done = 0;
    int refusal = 0, status = take(&exchange);
    if (!status) {
        if (!(status = ask(&exchange, batch))) status = hear_answer(&exchange, batch, &done, &refusal);
        if (status == ECANCELED && batch->write)
            while (!receive(&exchange, &(char){0}, 1)) {}
        give_back(&exchange, !status && !exchange.hung_up);
    }
    FOR_EACH_PIECE(piece, batch) {
        piece->status = status ? status : refusal;
        piece->done = piece->status ? 0 : MIN(done, piece->bytes);
        done -= piece->done;
    }
}
