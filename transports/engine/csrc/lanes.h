/* A client's data connections to one server. Python dials and authenticates them; a worker takes
 * one for each request, and gives it back idle. A status is 0 or an errno. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

enum { MAX_LANES = 32 };

typedef struct {
    bool is_open, is_taken;
    int fd;
    uint64_t number;       /* the server's for it */
    atomic_ullong traffic; /* bytes, both ways */
    atomic_bool crossing;  /* its worker is waiting for nothing but the server */
} Lane;

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    int status; /* not 0 once the server is lost */
    unsigned refusals;
    size_t count;
    Lane all[MAX_LANES];
} Lanes;

/* A worker's hold on one. */
typedef struct {
    Lanes *lanes;
    const atomic_ullong *abandoned_ns; /* soon after this is set, waits end in ECANCELED */
    bool writes; /* then they go on until the server hangs up, as till then the file may change */
    Lane *lane;
    bool finished_sending;
} Lease;

void lanes_init(Lanes *);
/* Takes over a socket, or closes it if there is no use for it. */
void lanes_add(Lanes *, int fd, uint64_t number);
/* If there is no lane, those who wait for one get ECONNREFUSED. */
void lanes_refuse(Lanes *);
/* Ends every exchange with this errno, now and from now on. */
void lanes_fail(Lanes *, int status);

int lane_take(Lease *);
/* Sends or receives all of these parts, which it uses up. */
int lane_cross(Lease *, struct iovec *parts, size_t count, bool sending);
/* One that is not in step with the server is closed. */
void lane_give_back(Lease *, bool in_step);
