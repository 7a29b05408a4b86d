/* The part of libcurl's interface that the engine uses. The library is loaded at run time, so a
 * build needs none of its headers. A test compares these numbers with the real headers. */
#pragma once

#include <stddef.h>

typedef void CURL, CURLM;
struct curl_slist;

typedef struct {
    int kind;
    CURL *easy;
    union {
        void *unused;
        int result;
    };
} CurlMessage;

/* This is the start of `struct curl_sockaddr`. */
typedef struct {
    int family, type, protocol;
} CurlAddress;

/* An option's number tells the type of its value: a long, then from 10000 a pointer, from 20000 a
 * function, and from 30000 an int64_t. */
enum {
    CURLOPT_NOBODY = 44,
    CURLOPT_UPLOAD = 46,
    CURLOPT_HTTP_VERSION = 84,
    CURLOPT_BUFFERSIZE = 98,
    CURLOPT_NOSIGNAL = 99,
    CURLOPT_HTTP_CONTENT_DECODING = 158,
    CURLOPT_TCP_KEEPALIVE = 213,
    CURLOPT_SUPPRESS_CONNECT_HEADERS = 265,
    CURLOPT_DNS_SHUFFLE_ADDRESSES = 275,
    CURLOPT_UPLOAD_BUFFERSIZE = 280,
    CURLOPT_QUICK_EXIT = 322,
    CURLOPT_WRITEDATA = 10001,
    CURLOPT_URL = 10002,
    CURLOPT_PROXY = 10004,
    CURLOPT_READDATA = 10009,
    CURLOPT_ERRORBUFFER = 10010,
    CURLOPT_HTTPHEADER = 10023,
    CURLOPT_HEADERDATA = 10029,
    CURLOPT_CUSTOMREQUEST = 10036,
    CURLOPT_CAINFO = 10065,
    CURLOPT_CAPATH = 10097,
    CURLOPT_PRIVATE = 10103,
    CURLOPT_SEEKDATA = 10168,
    CURLOPT_NOPROXY = 10177,
    CURLOPT_PROXY_CAINFO = 10246,
    CURLOPT_PROXY_CAPATH = 10247,
    CURLOPT_REQUEST_TARGET = 10266,
    CURLOPT_TLS13_CIPHERS = 10276,
    CURLOPT_WRITEFUNCTION = 20011,
    CURLOPT_READFUNCTION = 20012,
    CURLOPT_HEADERFUNCTION = 20079,
    CURLOPT_OPENSOCKETFUNCTION = 20163,
    CURLOPT_SEEKFUNCTION = 20167,
    CURLOPT_CLOSESOCKETFUNCTION = 20208,
    CURLOPT_INFILESIZE_LARGE = 30115,

    CURLMOPT_MAXCONNECTS = 6,
    CURLMOPT_SOCKETDATA = 10002,
    CURLMOPT_TIMERDATA = 10005,
    CURLMOPT_SOCKETFUNCTION = 20001,
    CURLMOPT_TIMERFUNCTION = 20004,

    CURLINFO_PRIVATE = 0x100015,
    CURLINFO_HTTP_CONNECTCODE = 0x200016,
    CURLINFO_OS_ERRNO = 0x200019,
    CURLINFO_PRETRANSFER_TIME = 0x300006,

    CURLE_PARTIAL_FILE = 18,
    CURLE_OUT_OF_MEMORY = 27,
    CURLE_OPERATION_TIMEDOUT = 28,
    CURLE_ABORTED_BY_CALLBACK = 42,

    CURL_GLOBAL_DEFAULT = 3,
    CURL_HTTP_VERSION_1_1 = 2,
    CURL_ERROR_SIZE = 256,
    CURL_SOCKET_TIMEOUT = -1,
    CURL_POLL_IN = 1,
    CURL_POLL_OUT = 2,
    CURL_POLL_REMOVE = 4,
    CURL_CSELECT_IN = 1,
    CURL_CSELECT_OUT = 2,
    CURLMSG_DONE = 1,
};

/* Each row gives a function's result, its name without "curl_", and its parameters. */
#define CURL_FUNCTIONS(X)                                                                          \
    X(int, global_init, long)                                                                      \
    X(const char *, version, void)                                                                 \
    X(const char *, easy_strerror, int)                                                            \
    X(CURL *, easy_init, void)                                                                     \
    X(int, easy_setopt, CURL *, int, ...)                                                          \
    X(int, easy_getinfo, CURL *, int, ...)                                                         \
    X(void, easy_reset, CURL *)                                                                    \
    X(void, easy_cleanup, CURL *)                                                                  \
    X(struct curl_slist *, slist_append, struct curl_slist *, const char *)                        \
    X(void, slist_free_all, struct curl_slist *)                                                   \
    X(CURLM *, multi_init, void)                                                                   \
    X(int, multi_setopt, CURLM *, int, ...)                                                        \
    X(int, multi_add_handle, CURLM *, CURL *)                                                      \
    X(int, multi_remove_handle, CURLM *, CURL *)                                                   \
    X(int, multi_socket_action, CURLM *, int, int, int *)                                          \
    X(CurlMessage *, multi_info_read, CURLM *, int *)                                              \
    X(int, multi_cleanup, CURLM *)

#define DECLARE_CURL_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    CURL_FUNCTIONS(DECLARE_CURL_FUNCTION)
} Libcurl;

extern Libcurl curl;

/* Loads the library, unless one is loaded already. Returns NULL, or else why that failed. */
const char *libcurl_load(const char *path);

/* A thread is between these two calls whenever it uses libcurl. A fork waits until no thread is,
 * because the child would find a lock of the TLS library held for ever. */
void libcurl_enter(void);
void libcurl_leave(void);
