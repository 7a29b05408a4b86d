/* Has OpenSSL take several TLS records from a socket in one system call.
 *
 * By default it makes two calls for each record of 16 KiB. Most releases of libcurl leave it so,
 * and would not notice records that wait in OpenSSL's buffer while the socket is empty. So a worker
 * looks for those itself. With any other TLS library, this file does nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "http.h"

/* OpenSSL moves the rest of its buffer after each record, so more than four would not pay. */
enum { READ_AHEAD_BYTES = 66 << 10 };

/* A test compares these numbers with OpenSSL's headers. */
enum {
    OPENSSL_VERSION_STRING = 6,
    SSL_CTRL_SET_READ_AHEAD = 41,
    SSL_NOTHING = 1,
};

static struct {
    const char *(*OpenSSL_version)(int);
    long (*SSL_CTX_ctrl)(void *context, int command, long number, void *pointer);
    void (*SSL_CTX_set_default_read_buffer_len)(void *context, size_t);
    int (*SSL_has_pending)(const void *connection);
    int (*SSL_want)(const void *connection);
    bool is_usable;
} openssl;

void read_ahead_load(void *libcurl, const char *libcurl_version) {
#define FIND(name) (openssl.name = dlsym(libcurl, #name))
    if (!(FIND(OpenSSL_version) && FIND(SSL_CTX_ctrl) && FIND(SSL_has_pending) && FIND(SSL_want) &&
          FIND(SSL_CTX_set_default_read_buffer_len)))
        return;
    /* This OpenSSL may be there only for another library that libcurl depends on. */
    char word[64];
    snprintf(word, sizeof word, " OpenSSL/%s ", openssl.OpenSSL_version(OPENSSL_VERSION_STRING));
    openssl.is_usable = strstr(libcurl_version, word);
}

static int on_context(CURL *easy, void *context, void *unused) {
    (void)easy, (void)unused;
    openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_READ_AHEAD, 1, NULL);
    openssl.SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_BYTES);
    return 0;
}

/* Every exchange that may share a connection with this one gets the same choice. An https proxy
 * adds a second layer of TLS, whose buffer cannot be seen from here. */
void read_ahead_enable(Exchange *exchange) {
    const Job *job = exchange->job;
    exchange->reads_ahead = openssl.is_usable && exchange->worker->pool->is_bulk && job->is_read &&
                            strncasecmp(job->proxy, "https:", strlen("https:")) &&
                            !curl.easy_setopt(exchange->easy, CURLOPT_SSL_CTX_FUNCTION, on_context);
}

/* If only a part of a record is in the buffer, the next read leaves OpenSSL waiting for the socket,
 * and this then returns false. */
bool read_ahead_has_records(const Exchange *exchange) {
    CurlTlsSession *session;
    return exchange->reads_ahead &&
           !curl.easy_getinfo(exchange->easy, CURLINFO_TLS_SSL_PTR, &session) &&
           session->connection && openssl.SSL_has_pending(session->connection) &&
           openssl.SSL_want(session->connection) == SSL_NOTHING;
}
