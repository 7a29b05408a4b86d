/* A worker's thread. It waits for its sockets by epoll, and lets libcurl serve those that are
 * ready. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "http.h"

enum {
    MAX_EVENTS = 64,
    NS_PER_MS = 1000000,
    /* A slot that is not full by then is copied anyway, since others may be waiting for it. */
    HOLD_SLOT_MS = 4,
    CHECK_PATIENCE_MS = 100,
    BULK_TIME_SLICE_NS = 20000000,
    YIELD_INTERVAL_NS = 100000,
    RECENT_URGENT_NS = 1000000000,
};

/* When any pool of the process last began an urgent exchange. */
static _Atomic uint64_t urgent_ns;

/* An urgent request wakes three threads, twice each. Linux often queues one behind a bulk worker,
 * even while other cores are idle, and leaves it there until the next tick, which may be 4 ms away.
 * So while there are urgent requests, a bulk worker yields often. After each yield it goes on for
 * as long as that took, or else a busy application would starve it. */
void worker_share_core(Worker *worker) {
    uint64_t before = now_ns();
    if (!worker->pool->is_bulk || before < worker->yield_due_ns ||
        before > urgent_ns + RECENT_URGENT_NS)
        return;
    sched_yield();
    uint64_t after = now_ns();
    worker->yield_due_ns = after + MAX(after - before, YIELD_INTERVAL_NS);
}

static int on_socket(CURL *easy, int fd, int what, Worker *worker, void *unused) {
    (void)easy, (void)unused;
    struct epoll_event event = {
        .events = (what & CURL_POLL_IN ? EPOLLIN : 0) | (what & CURL_POLL_OUT ? EPOLLOUT : 0),
        .data.fd = fd,
    };
    /* If the socket cannot be added, its exchange runs out of patience. */
    if (what == CURL_POLL_REMOVE) epoll_ctl(worker->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    else if (epoll_ctl(worker->epoll_fd, EPOLL_CTL_MOD, fd, &event))
        epoll_ctl(worker->epoll_fd, EPOLL_CTL_ADD, fd, &event);
    return 0;
}

static int on_timer(CURLM *multi, long wait_ms, Worker *worker) {
    (void)multi;
    worker->timer_ns = wait_ms < 0 ? 0 : now_ns() + wait_ms * NS_PER_MS;
    return 0;
}

static void open_multi(Worker *worker) {
    CURLM *multi = worker->multi = curl.multi_init();
    if (!multi) return; /* Each exchange then fails. */
    curl.multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, on_socket);
    curl.multi_setopt(multi, CURLMOPT_SOCKETDATA, worker);
    curl.multi_setopt(multi, CURLMOPT_TIMERFUNCTION, on_timer);
    curl.multi_setopt(multi, CURLMOPT_TIMERDATA, worker);
    curl.multi_setopt(multi, CURLMOPT_MAXCONNECTS, worker->pool->idle_connections);
}

/* Begins the exchanges in the inbox. One that ends at once may put another there. */
static void begin_exchanges(Worker *worker) {
    for (;;) {
        pthread_mutex_lock(&worker->pool->mutex);
        Exchange *exchange = worker->inbox;
        if (exchange && !(worker->inbox = exchange->next)) worker->inbox_end = &worker->inbox;
        pthread_mutex_unlock(&worker->pool->mutex);
        if (!exchange) return;
        if (worker->pool->is_urgent) urgent_ns = now_ns();
        if (!worker->multi) open_multi(worker);
        if (exchange->job->is_abandoned) {
            exchange_end(exchange, CURLE_ABORTED_BY_CALLBACK);
        } else if (!exchange_begin(exchange)) {
            exchange_end(exchange, CURLE_OUT_OF_MEMORY);
        } else {
            exchange->next = worker->running;
            worker->running = exchange;
        }
    }
}

static void end_finished_exchanges(Worker *worker) {
    int left;
    for (CurlMessage *message; (message = curl.multi_info_read(worker->multi, &left));) {
        if (message->kind != CURLMSG_DONE) continue;
        Exchange *exchange, **link = &worker->running;
        curl.easy_getinfo(message->easy, CURLINFO_PRIVATE, &exchange);
        while (*link != exchange) link = &(*link)->next;
        *link = exchange->next;
        exchange_end(exchange, message->result);
    }
}

/* Counts what each exchange has moved, and ends those that are abandoned or silent. Silence is
 * judged as of `polled_ns`, so that a server is not blamed for the time that this thread took. */
static void check_exchanges(Worker *worker, uint64_t polled_ns) {
    uint64_t now = now_ns();
    for (Exchange **link = &worker->running, *exchange; (exchange = *link);) {
        if (exchange->was_active) {
            exchange->was_active = false;
            exchange->active_ns = now;
            exchange_count(exchange);
        }
        bool is_silent = polled_ns > exchange->active_ns + exchange->job->patience_ns;
        if (is_silent || exchange->job->is_abandoned) {
            *link = exchange->next;
            int code = is_silent ? CURLE_OPERATION_TIMEDOUT : CURLE_ABORTED_BY_CALLBACK;
            exchange_end(exchange, code);
        } else {
            link = &exchange->next;
        }
    }
}

static void serve(Worker *worker, const struct epoll_event *events, int count) {
    uint64_t polled_ns = now_ns();
    int running;
    for (int i = 0; i < count; i++) {
        int fd = events[i].data.fd;
        /* libcurl learns of an error or a hang-up when it next uses the socket. */
        int ready = (events[i].events & ~EPOLLOUT ? CURL_CSELECT_IN : 0) |
                    (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        if (fd == worker->wake_fd) eventfd_read(fd, &(eventfd_t){0});
        else curl.multi_socket_action(worker->multi, fd, ready, &running);
    }
    if (worker->timer_ns && worker->timer_ns <= now_ns()) {
        worker->timer_ns = 0;
        curl.multi_socket_action(worker->multi, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    if (worker->multi) end_finished_exchanges(worker);
    check_exchanges(worker, polled_ns);
    begin_exchanges(worker);
}

static int wait_ms(const Worker *worker, bool holds_slot) {
    if (worker->unsettled) return 0;
    uint64_t longest = holds_slot ? 1 : CHECK_PATIENCE_MS, now = now_ns();
    if (!worker->timer_ns) return holds_slot || worker->running ? (int)longest : -1;
    if (worker->timer_ns <= now) return 0;
    return MIN(longest, (worker->timer_ns - now + NS_PER_MS - 1) / NS_PER_MS);
}

static void *run(void *argument) {
    Worker *worker = argument;
    init_thread("gpuio-http");
    set_time_slice(worker->pool->is_bulk ? BULK_TIME_SLICE_NS : 0);
    while (!worker->pool->is_closing) {
        struct epoll_event events[MAX_EVENTS];
        bool holds_slot = staged_flush(worker, now_ns() - HOLD_SLOT_MS * NS_PER_MS);
        int count = epoll_wait(worker->epoll_fd, events, MAX_EVENTS, wait_ms(worker, holds_slot));
        libcurl_enter();
        serve(worker, events, count);
        libcurl_leave();
        /* A busy bulk worker lets the slot fill, and a job may wait that long for its report. */
        if (worker->unsettled && (count <= 0 || !worker->pool->is_bulk))
            staged_flush(worker, UINT64_MAX);
    }
    libcurl_enter();
    while (worker->spare_count) curl.easy_cleanup(worker->spare_handles[--worker->spare_count]);
    if (worker->multi) curl.multi_cleanup(worker->multi);
    libcurl_leave();
    staged_free(worker);
    return NULL;
}

static void free_worker(Worker *worker) {
    if (worker->epoll_fd >= 0) close(worker->epoll_fd);
    if (worker->wake_fd >= 0) close(worker->wake_fd);
    free(worker);
}

int worker_start(Pool *pool) {
    Worker *worker = calloc(1, sizeof *worker);
    if (!worker) return ENOMEM;
    worker->pool = pool;
    worker->inbox_end = &worker->inbox;
    worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    worker->wake_fd = worker->epoll_fd < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event wake = {.events = EPOLLIN, .data.fd = worker->wake_fd};
    bool can_wait =
        worker->wake_fd >= 0 && !epoll_ctl(worker->epoll_fd, EPOLL_CTL_ADD, worker->wake_fd, &wake);
    int status = can_wait ? start_thread(&worker->thread, run, worker) : errno;
    if (status) free_worker(worker);
    else pool->workers[pool->worker_count++] = worker;
    return status;
}

void worker_wake(Worker *worker) { eventfd_write(worker->wake_fd, 1); }

void pool_close(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    size_t count = pool->worker_count;
    pool->is_closing = true;
    pool->worker_count = 0;
    pthread_mutex_unlock(&pool->mutex);
    for (size_t i = 0; i < count; i++) worker_wake(pool->workers[i]);
    for (size_t i = 0; i < count; i++) {
        pthread_join(pool->workers[i]->thread, NULL);
        free_worker(pool->workers[i]);
    }
}
