/* Sums a file's bytes, reading the next block while it adds up the current one.
 *
 *     cc checksum.c $(gpuio config) -o checksum && ./checksum FILE_OR_URI */
#include <gpuio.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 4 << 20 };

static int64_t check(int64_t result) {
    if (result < 0) {
        fprintf(stderr, "checksum: %s\n", gpuio_last_error());
        exit(1);
    }
    return result;
}

int main(int count, char **arguments) {
    static unsigned char blocks[2][BLOCK_BYTES];
    if (count != 2) return fputs("usage: checksum FILE_OR_URI\n", stderr), 2;

    gpuio_context_t context;
    gpuio_handle_t file;
    check(gpuio_init(&context, NULL));
    check(gpuio_open(context, arguments[1], &file));

    const gpuio_options_t options = {.size = sizeof options, .flags = GPUIO_PARTIAL};
    gpuio_request_t request;
    uint64_t offset = 0, sum = 0;
    check(gpuio_read_async(context, file, 0, blocks[0], BLOCK_BYTES, &options, &request));
    for (int64_t arrived, current = 0; (arrived = check(gpuio_wait(request))); current = !current) {
        offset += arrived;
        check(gpuio_read_async(context, file, offset, blocks[!current], BLOCK_BYTES, &options, &request));
        for (int64_t i = 0; i < arrived; i++) sum += blocks[current][i];
    }
    printf("%" PRIu64 " bytes, whose sum is %" PRIu64 "\n", offset, sum);

    check(gpuio_close(context, file));
    check(gpuio_finalize(context));
}
