/* Copies that the kernel makes, for memory that may map a file. If another process has truncated
 * that file, they give EFAULT where memcpy would give SIGBUS. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "engine.h"

/* Write one list of ranges to a file in memory, and read that into the other list. */
static int copy_through_memfd(const struct iovec *from, size_t from_count, const struct iovec *to,
                              size_t to_count, ssize_t bytes) {
    int fd = memfd_create("gpuio-copy", MFD_CLOEXEC);
    if (fd < 0) return errno;
    ssize_t moved = pwritev(fd, from, from_count, 0);
    if (moved == bytes) moved = preadv(fd, to, to_count, 0);
    int status = moved == bytes ? 0 : moved < 0 ? errno : EFAULT;
    close(fd);
    return status;
}

int copy_by_kernel(const struct iovec *parts, size_t count, struct iovec packed, bool packs) {
    /* The parts are the call's local side, because the kernel pins the other side's pages, and it
     * cannot pin those of every mapping. */
    ssize_t copied =
        (packs ? process_vm_writev : process_vm_readv)(getpid(), parts, count, &packed, 1, 0);
    if (copied == (ssize_t)packed.iov_len) return 0;
    /* A seccomp profile may have refused that call, or `packed` may be memory that cannot be pinned.
     * The slower way works in both cases, so its result is the one that counts. */
    return packs ? copy_through_memfd(parts, count, &packed, 1, packed.iov_len)
                 : copy_through_memfd(&packed, 1, parts, count, packed.iov_len);
}
