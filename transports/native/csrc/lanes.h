/* A client's data connections to one server. Python dials and authenticates them; a worker takes
 * one for each batch, asks for it, and gives it back idle. docs/protocol.md has the frames. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_LANES = 32, REMOTE_CHUNK_BYTES = 4 << 20 };

typedef struct {
    atomic_ullong traffic; /* bytes, both ways */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    int status; /* not 0 once the server is lost */
    size_t count;
    struct {
        int fd;
        bool busy;
    } all[MAX_LANES];
} Lanes;

void lanes_init(Lanes *);
/* Takes over a socket, or closes it if there is no use for it. */
void lanes_add(Lanes *, int fd);
/* Ends every exchange with this errno, now and from now on. */
void lanes_fail(Lanes *, int status);
