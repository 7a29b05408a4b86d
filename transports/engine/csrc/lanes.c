/* The set of lanes, and bytes on one of them. No wait here has a limit of its own: the session's
 * heartbeat decides when the server is lost, and the application when a request is. */
#define _GNU_SOURCE
#include "lanes.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "threads.h"

/* How often a waiting worker looks up, and how long an abandoned exchange has to end by itself. */
enum { LOOK_UP_NS = 4000000 };

void lanes_init(Lanes *lanes) {
    mutex_init_brief(&lanes->mutex);
    pthread_cond_init(&lanes->changed, NULL);
}

/* A forked child may have a copy of the descriptor, which would keep the connection open. */
static void hang_up(int fd) {
    shutdown(fd, SHUT_RDWR);
    close(fd);
}

#define FOR_EACH_LANE(lane, lanes) for (Lane *lane = (lanes)->all; lane < (lanes)->all + MAX_LANES; lane++)

static Lane *find(Lanes *lanes, bool is_open) {
    FOR_EACH_LANE(lane, lanes) if (lane->is_open == is_open && !lane->is_taken) return lane;
    return NULL;
}

void lanes_add(Lanes *lanes, int fd, uint64_t number) {
    struct timeval patience = {.tv_usec = LOOK_UP_NS / 1000};
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    pthread_mutex_lock(&lanes->mutex);
    Lane *lane = lanes->status ? NULL : find(lanes, false);
    if (lane) {
        *lane = (Lane){.is_open = true, .fd = fd, .number = number};
        lanes->count++;
        pthread_cond_broadcast(&lanes->changed);
    } else {
        hang_up(fd);
    }
    pthread_mutex_unlock(&lanes->mutex);
}

void lanes_refuse(Lanes *lanes) {
    pthread_mutex_lock(&lanes->mutex);
    lanes->refusals += !lanes->count;
    pthread_cond_broadcast(&lanes->changed);
    pthread_mutex_unlock(&lanes->mutex);
}

static void drop(Lanes *lanes, Lane *lane) {
    hang_up(lane->fd);
    lane->is_open = false;
    lanes->count--;
}

void lanes_fail(Lanes *lanes, int status) {
    pthread_mutex_lock(&lanes->mutex);
    if (!lanes->status) lanes->status = status;
    FOR_EACH_LANE(lane, lanes) {
        if (lane->is_taken) shutdown(lane->fd, SHUT_RDWR);
        else if (lane->is_open) drop(lanes, lane);
    }
    pthread_cond_broadcast(&lanes->changed);
    pthread_mutex_unlock(&lanes->mutex);
}

static void wait_briefly(Lanes *lanes) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + LOOK_UP_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + LOOK_UP_NS) % 1000000000;
    pthread_cond_timedwait(&lanes->changed, &lanes->mutex, &until);
}

/* A server says nothing on an idle lane, so one that can be read has been closed, as by a proxy. */
static Lane *find_idle(Lanes *lanes) {
    Lane *lane;
    while ((lane = find(lanes, true)) && (recv(lane->fd, &(char){0}, 1, MSG_DONTWAIT) >= 0 || errno != EAGAIN))
        drop(lanes, lane);
    return lane;
}

int lane_take(Lease *lease) {
    Lanes *lanes = lease->lanes;
    int status = 0;
    pthread_mutex_lock(&lanes->mutex);
    for (unsigned refusals = lanes->refusals; !status && !lease->lane;) {
        if (*lease->abandoned_ns) status = ECANCELED;
        else if (lanes->status) status = lanes->status;
        else if ((lease->lane = find_idle(lanes))) lease->lane->is_taken = true;
        else if (lanes->refusals != refusals) status = ECONNREFUSED;
        else wait_briefly(lanes);
    }
    pthread_mutex_unlock(&lanes->mutex);
    return status;
}

/* Tells the server to stop. */
static void finish_sending(Lease *lease) {
    if (!lease->finished_sending) shutdown(lease->lane->fd, SHUT_WR);
    lease->finished_sending = true;
}

void lane_give_back(Lease *lease, bool in_step) {
    if (!in_step && lease->writes) {
        finish_sending(lease);
        for (char ignored[256]; !lane_cross(lease, &(struct iovec){ignored, sizeof ignored}, 1, false);) {}
    }
    Lanes *lanes = lease->lanes;
    pthread_mutex_lock(&lanes->mutex);
    lease->lane->is_taken = false;
    if (!in_step || lease->finished_sending || lanes->status) drop(lanes, lease->lane);
    pthread_cond_signal(&lanes->changed);
    pthread_mutex_unlock(&lanes->mutex);
}

static int cross(Lease *lease, struct iovec *parts, size_t count, bool sending) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    while (message.msg_iovlen) {
        uint64_t abandoned_ns = *lease->abandoned_ns;
        if (abandoned_ns && now_ns() > abandoned_ns + LOOK_UP_NS) {
            finish_sending(lease);
            if (sending || !lease->writes) return ECANCELED;
        }
        ssize_t moved = sending ? sendmsg(lease->lane->fd, &message, MSG_NOSIGNAL)
                                : recvmsg(lease->lane->fd, &message, MSG_WAITALL);
        if (moved < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        if (moved <= 0) return moved && errno == EFAULT ? EFAULT : ECONNRESET;
        lease->lane->traffic += moved;
        for (; message.msg_iovlen && (size_t)moved >= message.msg_iov->iov_len; message.msg_iovlen--)
            moved -= message.msg_iov++->iov_len;
        if (moved) {
            message.msg_iov->iov_base = (char *)message.msg_iov->iov_base + moved;
            message.msg_iov->iov_len -= moved;
        }
    }
    return 0;
}

int lane_cross(Lease *lease, struct iovec *parts, size_t count, bool sending) {
    lease->lane->crossing = true;
    int status = cross(lease, parts, count, sending);
    lease->lane->crossing = false;
    return status;
}
