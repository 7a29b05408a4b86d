/* The driver for /dev/ng*. It sends NVMe commands to the controller, bypassing the block layer. */
#define _GNU_SOURCE
#include <linux/nvme_ioctl.h>
#include <sys/ioctl.h>

#include "drive.h"

enum { NVME_WRITE = 1, NVME_READ = 2 };

/* io_uring's struct for a command is newer than the headers of some supported systems. Its
 * layout is that of the ioctl's struct, with the result at the end unused. */
typedef struct nvme_passthru_cmd NvmeCommand;
_Static_assert(sizeof(NvmeCommand) == RING_COMMAND_BYTES, "struct nvme_uring_cmd");
#define URING_CMD_IO _IOWR('N', 0x80, NvmeCommand)

/* Return the errno for a command's result. If the ring has not done the command, use the ioctl. */
static int finish(int fd, NvmeCommand *command, int result) {
    while (result == -EAGAIN || result == -EINTR || result == -EOPNOTSUPP) {
        if ((result = ioctl(fd, NVME_IOCTL_IO_CMD, command)) < 0) result = -errno;
        /* This thread gets no signals, so EINTR means that the kernel has given up waiting. */
        if (result == -EINTR) return EIO;
        if (result == -EOPNOTSUPP) break;
    }
    return result < 0 ? -result : errno_of_nvme(result);
}

static int run(const Drive *drive, Ring *ring, bool write, const Command *commands, size_t count) {
    NvmeCommand nvme[MAX_COMMANDS];
    RingOp ops[MAX_COMMANDS];
    for (size_t i = 0; i < count; i++) {
        uint64_t sector = commands[i].offset / drive->sector_bytes;
        nvme[i] = (NvmeCommand){
            .opcode = write ? NVME_WRITE : NVME_READ,
            .nsid = drive->nsid,
            .addr = (uintptr_t)commands[i].memory,
            .data_len = commands[i].bytes,
            .cdw10 = (uint32_t)sector,
            .cdw11 = sector >> 32,
            .cdw12 = commands[i].bytes / drive->sector_bytes - 1,
        };
        ops[i] = (RingOp){.fd = drive->fd,
                          .memory = (char *)&nvme[i],
                          .bytes = sizeof *nvme,
                          .offset = URING_CMD_IO,
                          .result = -EAGAIN};
    }
    if (ring) ring_run(ring, ops, count);
    int status = 0;
    for (size_t i = 0; i < count && !status; i++)
        status = finish(drive->fd, &nvme[i], ops[i].result);
    return status;
}

Driver passthrough_driver = {run, COMMAND_RING};
