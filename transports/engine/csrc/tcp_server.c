/* A server's side of a TCP transfer: a job whose buffer is a socket. The job ends short as soon
 * as the socket keeps it waiting, so that a slow client holds no worker. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include "engine.h"

enum { MAX_WAIT_MS = 2, MAX_TOTAL_WAIT_NS = 8000000 };

/* Make one system call for the rest of the piece. Only a file that is memory can be written. */
static ssize_t move_some(Piece *piece) {
    Job *job = piece->job;
    off_t offset = piece->offset + piece->done;
    size_t bytes = piece->bytes - piece->done;
    if (!job->file->access) return sendfile(job->socket, job->file->fd, &offset, bytes);
    char *memory = (char *)(job->file->base + offset);
    return job->write ? recv(job->socket, memory, bytes, 0)
                      : send(job->socket, memory, bytes, MSG_NOSIGNAL);
}

void tcp_server_transfer(Batch *batch) {
    Piece *piece = &batch->pieces[0];
    struct pollfd ready = {.fd = piece->job->socket, .events = batch->write ? POLLIN : POLLOUT};
    for (uint64_t waited_ns = 0; piece->done < piece->bytes;) {
        ssize_t moved = move_some(piece);
        if (moved > 0) {
            piece->done += moved;
            continue;
        }
        if (!moved || (errno != EAGAIN && errno != EINTR)) {
            piece->status = moved ? errno : batch->write ? ECONNRESET : 0;
            return;
        }
        uint64_t start_ns = now_ns();
        if (waited_ns > MAX_TOTAL_WAIT_NS || !poll(&ready, 1, MAX_WAIT_MS)) return;
        waited_ns += now_ns() - start_ns;
    }
}
