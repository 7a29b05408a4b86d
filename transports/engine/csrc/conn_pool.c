/* The pool of connections, and sending and receiving on one. No wait here has a time limit of
 * its own. The session's heartbeat decides when the server is lost, and the application decides
 * when a request is. */
#define _GNU_SOURCE
#include "conn_pool.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "threads.h"

/* A waiting worker checks this often whether its job is abandoned. An abandoned RPC also has
 * this long to end by itself. */
enum { POLL_NS = 4000000 };

void conn_pool_init(ConnPool *conns) {
    mutex_init_adaptive(&conns->mutex);
    pthread_cond_init(&conns->changed, NULL);
}

/* `close` alone is not enough, since a forked child's copy of the descriptor would keep the
 * connection open. */
static void disconnect(int fd) {
    shutdown(fd, SHUT_RDWR);
    close(fd);
}

#define FOR_EACH_CONN(conn, conns)                                                                 \
    for (Conn *conn = (conns)->all; conn < (conns)->all + MAX_CONNS; conn++)

static Conn *find_unused(ConnPool *conns, bool is_open) {
    FOR_EACH_CONN(conn, conns)
        if (conn->is_open == is_open && !conn->is_in_use) return conn;
    return NULL;
}

Conn *conn_pool_add(ConnPool *conns, int fd, uint64_t number, Tls *tls) {
    struct timeval timeout = {.tv_usec = POLL_NS / 1000};
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    pthread_mutex_lock(&conns->mutex);
    Conn *conn = conns->status ? NULL : find_unused(conns, false);
    if (conn) {
        *conn = (Conn){.is_open = true, .fd = fd, .tls = tls, .number = number};
        conns->count++;
        pthread_cond_broadcast(&conns->changed);
    } else {
        disconnect(fd);
    }
    pthread_mutex_unlock(&conns->mutex);
    return conn;
}

void conn_pool_refuse(ConnPool *conns) {
    pthread_mutex_lock(&conns->mutex);
    conns->refusals += !conns->count;
    pthread_cond_broadcast(&conns->changed);
    pthread_mutex_unlock(&conns->mutex);
}

static void drop(ConnPool *conns, Conn *conn) {
    disconnect(conn->fd);
    conn->is_open = false;
    conns->count--;
}

void conn_pool_fail(ConnPool *conns, int status) {
    pthread_mutex_lock(&conns->mutex);
    if (!conns->status) conns->status = status;
    FOR_EACH_CONN(conn, conns) {
        if (conn->is_in_use) shutdown(conn->fd, SHUT_RDWR);
        else if (conn->is_open) drop(conns, conn);
    }
    pthread_cond_broadcast(&conns->changed);
    pthread_mutex_unlock(&conns->mutex);
}

static void wait_briefly(ConnPool *conns) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + POLL_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + POLL_NS) % 1000000000;
    pthread_cond_timedwait(&conns->changed, &conns->mutex, &until);
}

/* A server sends nothing on an idle connection. So one that is readable has been closed, perhaps
 * by a proxy, and is dropped. */
static Conn *find_idle(ConnPool *conns) {
    Conn *conn;
    while ((conn = find_unused(conns, true)) &&
           ((conn->tls && tls_has_unread(conn->tls)) ||
            recv(conn->fd, &(char){0}, 1, MSG_DONTWAIT) >= 0 || errno != EAGAIN))
        drop(conns, conn);
    return conn;
}

int conn_acquire(ConnRef *ref) {
    ConnPool *conns = ref->conns;
    int status = 0;
    pthread_mutex_lock(&conns->mutex);
    for (unsigned refusals = conns->refusals; !status && !ref->conn;) {
        if (*ref->abandoned_ns) status = ECANCELED;
        else if (conns->status) status = conns->status;
        else if ((ref->conn = find_idle(conns))) ref->conn->is_in_use = true;
        else if (conns->refusals != refusals) status = ECONNREFUSED;
        else wait_briefly(conns);
    }
    pthread_mutex_unlock(&conns->mutex);
    return status;
}

/* Close our direction of the connection, which tells the server to stop. */
static void shut_down_sending(ConnRef *ref) {
    if (!ref->has_shut_down) shutdown(ref->conn->fd, SHUT_WR);
    ref->has_shut_down = true;
}

void conn_release(ConnRef *ref, bool is_reusable) {
    /* A broken write is not over until the server closes the connection. */
    if (!is_reusable && ref->is_write) {
        shut_down_sending(ref);
        ref->conn->tls = NULL; /* It may have failed, and what is left need not be decrypted. */
        for (char ignored[256];
             !conn_sendrecv(ref, &(struct iovec){ignored, sizeof ignored}, 1, false);) {}
    }
    ConnPool *conns = ref->conns;
    pthread_mutex_lock(&conns->mutex);
    ref->conn->is_in_use = false;
    if (!is_reusable || ref->has_shut_down || conns->status) drop(conns, ref->conn);
    pthread_cond_signal(&conns->changed);
    pthread_mutex_unlock(&conns->mutex);
}

/* Move some of a message, and return as sendmsg does, except that a closed connection is an error. */
static ssize_t move_some(Conn *conn, struct msghdr *message, bool sending) {
    if (conn->tls) {
        ssize_t moved = (sending ? tls_send : tls_receive)(conn->tls, conn->fd, message->msg_iov,
                                                           message->msg_iovlen);
        /* On a slow network, a part of a record is progress too. */
        conn->traffic = tls_traffic(conn->tls);
        return moved;
    }
    ssize_t moved = sending ? sendmsg(conn->fd, message, MSG_NOSIGNAL)
                            : recvmsg(conn->fd, message, MSG_WAITALL);
    if (moved > 0) conn->traffic += moved;
    if (!moved) errno = ECONNRESET;
    return moved ? moved : -1;
}

static int sendrecv(ConnRef *ref, struct iovec *parts, size_t count, bool sending) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    Tls *tls = ref->conn->tls;
    while (message.msg_iovlen || (sending && tls && tls_has_unsent(tls))) {
        uint64_t abandoned_ns = *ref->abandoned_ns;
        if (abandoned_ns && now_ns() > abandoned_ns + POLL_NS) {
            shut_down_sending(ref);
            if (sending || !ref->is_write) return ECANCELED;
        }
        ssize_t moved = move_some(ref->conn, &message, sending);
        if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        /* A server that has been told to stop answers by closing the connection. */
        if (moved < 0 && ref->has_shut_down) return ECANCELED;
        if (moved < 0) return errno == EFAULT || errno == TLS_FAILED ? errno : ECONNRESET;
        for (; message.msg_iovlen && (size_t)moved >= message.msg_iov->iov_len;
             message.msg_iovlen--)
            moved -= message.msg_iov++->iov_len;
        if (moved) {
            message.msg_iov->iov_base = (char *)message.msg_iov->iov_base + moved;
            message.msg_iov->iov_len -= moved;
        }
    }
    return 0;
}

int conn_sendrecv(ConnRef *ref, struct iovec *parts, size_t count, bool sending) {
    ref->conn->is_in_sendrecv = true;
    int status = sendrecv(ref, parts, count, sending);
    ref->conn->is_in_sendrecv = false;
    return status;
}
