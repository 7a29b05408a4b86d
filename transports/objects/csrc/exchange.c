/* One request and its response, on an easy handle. */
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "http.h"

/* These buffers save system calls, and still fit in a core's own cache. */
enum { RECEIVE_BUFFER_BYTES = 256 << 10, SEND_BUFFER_BYTES = 256 << 10 };
enum { MAX_HEAD_BYTES = 256 << 10 };

/* These are OpenSSL's default suites, with the one that takes the least CPU time first. */
static const char TLS13_CIPHERS[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

bool bytes_append(Bytes *bytes, const char *data, size_t size) {
    if (bytes->size + size >= bytes->capacity) {
        size_t capacity = MAX(2 * (bytes->size + size), 512);
        char *larger = realloc(bytes->data, capacity);
        if (!larger) return false;
        bytes->data = larger;
        bytes->capacity = capacity;
    }
    memcpy(bytes->data + bytes->size, data, size);
    bytes->data[bytes->size += size] = 0;
    return true;
}

void outcome_free(Outcome *outcome) {
    free(outcome->head.data);
    free(outcome->body.data);
}

/* libcurl's callbacks. Those for the response end the exchange by returning 0. */

static int open_socket(void *unused, int purpose, const CurlAddress *address) {
    (void)unused, (void)purpose;
    return socket(address->family, address->type | SOCK_CLOEXEC, address->protocol);
}

/* A forked child has a copy of the descriptor, which would keep the connection open. */
static int close_socket(void *unused, int fd) {
    (void)unused;
    shutdown(fd, SHUT_RDWR);
    return close(fd);
}

static size_t on_send(char *data, size_t size, size_t count, Exchange *exchange) {
    const Job *job = exchange->job;
    size_t bytes = MIN(size * count, job->body_bytes - exchange->sent);
    memcpy(data, job->body + exchange->sent, bytes);
    worker_share_core(exchange->worker);
    exchange->sent += bytes;
    exchange->was_active = true;
    return bytes;
}

/* libcurl sends a request again if the idle connection that it chose turns out to be closed. */
static int on_seek(Exchange *exchange, int64_t offset, int origin) {
    if (origin != SEEK_SET || (uint64_t)offset > exchange->job->body_bytes) return 1;
    exchange->sent = offset;
    return 0;
}

/* Returns how long the response took to begin, without the time that it took to connect. */
static uint64_t latency_ns(const Exchange *exchange) {
    double connecting_s = 0;
    curl.easy_getinfo(exchange->easy, CURLINFO_PRETRANSFER_TIME, &connecting_s);
    uint64_t total = now_ns() - exchange->started_ns;
    return total - MIN(total, (uint64_t)(connecting_s * 1e9));
}

static size_t on_header(const char *line, size_t size, size_t count, Exchange *exchange) {
    size_t bytes = size * count;
    Bytes *head = &exchange->outcome.head;
    exchange->was_active = true;
    if (exchange->has_head) return bytes; /* This is a trailer. */
    if (head->size + bytes > MAX_HEAD_BYTES || !bytes_append(head, line, bytes)) return 0;
    if (line[0] != '\r' && line[0] != '\n') return bytes;

    const char *space = strchr(head->data, ' ');
    int http_status = space ? strtol(space, NULL, 10) : 0;
    if (http_status < 200) { /* The final response is yet to come. */
        head->size = 0;
        return bytes;
    }
    exchange->has_head = true;
    if (!exchange->job->is_read) return bytes;
    exchange->outcome.refusal = range_check(exchange, http_status, latency_ns(exchange));
    /* An error's body gives its reason. Any other that was refused may be a whole object. */
    return exchange->outcome.refusal && http_status < 300 ? 0 : bytes;
}

static size_t on_body(const char *data, size_t size, size_t count, Exchange *exchange) {
    size_t bytes = size * count;
    Outcome *outcome = &exchange->outcome;
    exchange->was_active = true;
    worker_share_core(exchange->worker);
    if (exchange->job->is_abandoned) return 0;
    if (exchange->is_receiving) return range_receive(exchange, data, bytes) ? bytes : 0;

    size_t kept = MIN(bytes, exchange->job->max_response_bytes - outcome->body.size);
    outcome->is_truncated = kept < bytes;
    if (!bytes_append(&outcome->body, data, kept)) exchange->status = ENOMEM;
    return exchange->status || outcome->is_truncated ? 0 : bytes;
}

/* Beginning and ending */

static bool add_header(Exchange *exchange, const char *line) {
    struct curl_slist *longer = line ? curl.slist_append(exchange->headers, line) : NULL;
    if (longer) exchange->headers = longer;
    return longer;
}

static bool add_headers(Exchange *exchange) {
    bool ok = true;
    for (const char *at = exchange->job->headers, *end; ok && (end = strchr(at, '\n'));
         at = end + 1) {
        char *line = strndup(at, end - at);
        ok = add_header(exchange, line);
        free(line);
    }
    if (!ok || !exchange->job->is_read) return ok;
    char range[64];
    snprintf(range, sizeof range, "Range: bytes=%" PRIu64 "-%" PRIu64, exchange->first,
             exchange->last);
    return add_header(exchange, range);
}

#define SET(name, value) curl.easy_setopt(easy, CURLOPT_##name, value)

/* An older libcurl, or one with another TLS library, may refuse any of these. */
static void set_preferences(CURL *easy) {
    SET(BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    SET(UPLOAD_BUFFERSIZE, (long)SEND_BUFFER_BYTES);
    SET(TCP_KEEPALIVE, 1L);
    SET(TLS13_CIPHERS, TLS13_CIPHERS);
    SET(DNS_SHUFFLE_ADDRESSES, 1L); /* A store's name leads to many servers. */
    SET(QUICK_EXIT, 1L);            /* Ending an exchange must not wait for a name's lookup. */
}

/* libcurl verifies certificates and host names by default. This chooses whom it trusts. */
static bool set_authorities(CURL *easy, const Job *job) {
    const char *file = *job->ca_file ? job->ca_file : NULL;
    const char *folder = *job->ca_folder ? job->ca_folder : NULL;
    if (!file && !folder) return true;
    SET(PROXY_CAINFO, file);
    SET(PROXY_CAPATH, folder);
    /* Not every TLS library has folders of certificates. */
    return !SET(CAINFO, file) && (!SET(CAPATH, folder) || !folder);
}

static bool set_method(CURL *easy, Exchange *exchange) {
    const Job *job = exchange->job;
    if (!strcmp(job->method, "HEAD")) return !SET(NOBODY, 1L);
    if (SET(CUSTOMREQUEST, job->method)) return false;
    return !job->body ||
           !(SET(UPLOAD, 1L) || SET(INFILESIZE_LARGE, (int64_t)job->body_bytes) ||
             SET(READFUNCTION, on_send) || SET(READDATA, exchange) || SET(SEEKFUNCTION, on_seek) ||
             SET(SEEKDATA, exchange));
}

/* HTTP/2 would put all ranges on one connection, and stores limit the speed of each. */
static bool set_request(CURL *easy, Exchange *exchange) {
    const Job *job = exchange->job;
    return !(SET(PRIVATE, exchange) || SET(ERRORBUFFER, exchange->outcome.message) ||
             SET(NOSIGNAL, 1L) || SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) ||
             SET(URL, job->url) || SET(REQUEST_TARGET, job->target) ||
             SET(HTTPHEADER, exchange->headers) || SET(PROXY, job->proxy) || SET(NOPROXY, "") ||
             SET(SUPPRESS_CONNECT_HEADERS, 1L) || SET(HTTP_CONTENT_DECODING, 0L) ||
             SET(OPENSOCKETFUNCTION, open_socket) || SET(CLOSESOCKETFUNCTION, close_socket) ||
             SET(HEADERFUNCTION, on_header) || SET(HEADERDATA, exchange) ||
             SET(WRITEFUNCTION, on_body) || SET(WRITEDATA, exchange));
}

bool exchange_begin(Exchange *exchange) {
    Worker *worker = exchange->worker;
    CURL *easy = exchange->easy =
        worker->spare_count ? worker->spare_handles[--worker->spare_count] : curl.easy_init();
    exchange->started_ns = exchange->active_ns = now_ns();
    if (!easy || !worker->multi || !add_headers(exchange)) return false;
    set_preferences(easy);
    return set_request(easy, exchange) && set_method(easy, exchange) &&
           set_authorities(easy, exchange->job) && !curl.multi_add_handle(worker->multi, easy);
}

void exchange_count(Exchange *exchange) {
    Job *job = exchange->job;
    uint64_t position = job->is_read ? exchange->position : exchange->sent;
    /* The position goes back if bytes are disowned or sent again, and the sum then wraps. */
    job->moved += position - exchange->counted_position;
    job->lane->totals.bytes += exchange->offset - exchange->counted_offset;
    exchange->counted_position = position;
    exchange->counted_offset = exchange->offset;
}

static void release_handle(Exchange *exchange) {
    Worker *worker = exchange->worker;
    long os_errno = 0, tunnel_status = 0;
    curl.easy_getinfo(exchange->easy, CURLINFO_OS_ERRNO, &os_errno);
    curl.easy_getinfo(exchange->easy, CURLINFO_HTTP_CONNECTCODE, &tunnel_status);
    exchange->outcome.os_errno = os_errno;
    exchange->outcome.tunnel_status = tunnel_status;
    if (worker->multi) curl.multi_remove_handle(worker->multi, exchange->easy);
    curl.easy_reset(exchange->easy);
    if (worker->spare_count == MAX_SPARE_HANDLES) curl.easy_cleanup(exchange->easy);
    else worker->spare_handles[worker->spare_count++] = exchange->easy;
}

void exchange_end(Exchange *exchange, int curl_code) {
    Outcome *outcome = &exchange->outcome;
    if (exchange->easy) release_handle(exchange);
    curl.slist_free_all(exchange->headers);
    exchange_count(exchange);

    /* libcurl's code is of no interest if a callback had seen enough, and ended the exchange. */
    bool has_range = exchange->is_receiving && exchange->position == exchange->span.end;
    bool is_cut_short = exchange->is_receiving && exchange->offset < exchange->end_offset;
    if (has_range || outcome->refusal || outcome->is_truncated) curl_code = 0;
    else if (!curl_code && (is_cut_short || !exchange->has_head)) curl_code = CURLE_PARTIAL_FILE;
    outcome->curl_code = curl_code;

    lane_end_exchange(exchange);
    exchange->is_over = true;
    if (exchange->batches) exchange->worker->unsettled++;
    else lane_settle(exchange);
}
