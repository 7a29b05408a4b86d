/* A stand-in cuFile that accepts files, for the real KvikIO to run on. It does no DMA. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

typedef struct { int code, cuda; } Error;
typedef struct { int kind, padding, fd; } Descriptor;
typedef struct {
    unsigned major, minor;
    size_t poll_bytes, direct_io_bytes;
    unsigned status_flags, control_flags, feature_flags;
} Properties;

enum { IO_NOT_SUPPORTED = 5008, DEVICE_POINTER_INVALID = 5012, PCI_P2P_DMA = 1 << 11 };
enum { P2P_FEATURE = 1 << 4, FIRST_WITH_P2P_FEATURE = 1160 };
static const Error OK, UNSUPPORTED = {IO_NOT_SUPPORTED, 0};

/* Tests set these. `ios_left` counts down, and every IO fails once it is 0. */
atomic_int standin_refuse_registration, standin_no_dma, standin_ios_left = -1;
atomic_int standin_io_errno, standin_control_flags, standin_version = 1140;
/* Tests read these. */
atomic_int standin_reads, standin_writes, standin_handles;

char *standin_device_bytes(const void *address, size_t size);

Error cuFileDriverGetProperties(Properties *properties) {
    *properties = (Properties){.control_flags = standin_control_flags};
    if (standin_no_dma) return OK;
    if (standin_version < FIRST_WITH_P2P_FEATURE) properties->status_flags = PCI_P2P_DMA;
    else properties->feature_flags = P2P_FEATURE;
    return OK;
}

/* It opens the file again without the caller's O_DIRECT, because the real cuFile handles
 * alignment. */
Error cuFileHandleRegister(intptr_t *handle, Descriptor *descriptor) {
    if (standin_refuse_registration) return UNSUPPORTED;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor->fd);
    *handle = open(path, (fcntl(descriptor->fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    standin_handles += *handle >= 0;
    return *handle < 0 ? UNSUPPORTED : OK;
}

void cuFileHandleDeregister(intptr_t handle) {
    standin_handles--;
    close(handle);
}

static ssize_t transfer(int write, intptr_t handle, char *base, size_t size, off_t offset,
                        off_t into) {
    int left = standin_ios_left;
    while (left > 0 && !atomic_compare_exchange_weak(&standin_ios_left, &left, left - 1)) {}
    /* cuFile reports a file system's error as -1, with errno set. */
    if (!left && standin_io_errno) return errno = standin_io_errno, -1;
    if (!left) return -IO_NOT_SUPPORTED;
    char *bytes = standin_device_bytes(base + into, size);
    if (!bytes) return -DEVICE_POINTER_INVALID;
    ++*(write ? &standin_writes : &standin_reads);
    return write ? pwrite(handle, bytes, size, offset) : pread(handle, bytes, size, offset);
}

ssize_t cuFileRead(intptr_t handle, char *base, size_t size, off_t offset, off_t into) {
    return transfer(0, handle, base, size, offset, into);
}

ssize_t cuFileWrite(intptr_t handle, char *base, size_t size, off_t offset, off_t into) {
    return transfer(1, handle, base, size, offset, into);
}

Error cuFileGetVersion(int *version) {
    *version = standin_version;
    return OK;
}

#define SUCCEEDS(name) Error cuFile##name(void) { return OK; }
SUCCEEDS(DriverOpen) SUCCEEDS(DriverClose) SUCCEEDS(DriverClose_v2)
SUCCEEDS(BufRegister) SUCCEEDS(BufDeregister)

/* KvikIO looks these up. gpuio must change none of cuFile's settings, and needs none of the rest. */
#define REFUSES(name) Error cuFile##name(void) { return UNSUPPORTED; }
REFUSES(DriverSetPollMode) REFUSES(DriverSetMaxCacheSize) REFUSES(DriverSetMaxPinnedMemSize)
REFUSES(BatchIOSetUp) REFUSES(BatchIOSubmit) REFUSES(BatchIOGetStatus) REFUSES(BatchIOCancel)
REFUSES(BatchIODestroy) REFUSES(ReadAsync) REFUSES(WriteAsync) REFUSES(StreamRegister)
REFUSES(StreamDeregister)
