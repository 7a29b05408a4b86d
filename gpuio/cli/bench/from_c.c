/* Usage: from_c FILE BYTES gpu|host. For each line of its input, this program reads the file
 * through gpuio.h, verifies every word, and prints the seconds that the read took. It builds
 * without the CUDA toolkit. */
#include <dlfcn.h>
#include <gpuio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { VERIFY_BYTES = 16 << 20 };
static void *driver;

static void require(int holds, const char *message) {
    if (!holds) fprintf(stderr, "%s\n", message), exit(1);
}

/* Calls a driver function by name. Those used here take at most four arguments, which are all
 * integers or pointers. */
static void cuda(const char *name, const void *a, const void *b, size_t c, size_t d) {
    int (*function)(const void *, const void *, size_t, size_t);
    *(void **)&function = dlsym(driver, name);
    require(function && !function(a, b, c, d), name);
}

static char *allocate(size_t bytes) {
    void *context = NULL, *memory = NULL;
    if (!driver) {
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(memory != MAP_FAILED, "out of memory");
        madvise(memory, bytes, MADV_HUGEPAGE);
        return memory;
    }
    cuda("cuInit", 0, 0, 0, 0);
    cuda("cuDevicePrimaryCtxRetain", &context, 0, 0, 0);
    cuda("cuCtxSetCurrent", context, 0, 0, 0);
    cuda("cuMemAlloc_v2", &memory, (void *)bytes, 0, 0);
    return memory;
}

static void clear(char *memory, size_t bytes) {
    if (!driver) memset(memory, 0, bytes);
    if (driver) cuda("cuMemsetD8_v2", memory, 0, bytes, 0), cuda("cuCtxSynchronize", 0, 0, 0, 0);
}

static void verify(const char *memory, size_t bytes) {
    static uint64_t copy[VERIFY_BYTES / 8];
    for (size_t offset = 0; offset < bytes; offset += VERIFY_BYTES) {
        const uint64_t *words = driver ? copy : (const uint64_t *)(memory + offset);
        if (driver) cuda("cuMemcpyDtoHAsync_v2", copy, memory + offset, VERIFY_BYTES, 0);
        if (driver) cuda("cuCtxSynchronize", 0, 0, 0, 0);
        for (size_t i = 0; i < VERIFY_BYTES / 8; i++)
            require(words[i] == (offset / 8 + i + 1) * 0x9E3779B97F4A7C15, "wrong bytes arrived");
    }
}

int main(int count, char **arguments) {
    require(count == 4, "usage: from_c FILE BYTES gpu|host");
    const size_t bytes = strtoull(arguments[2], NULL, 10);
    if (!strcmp(arguments[3], "gpu"))
        require(!!(driver = dlopen("libcuda.so.1", RTLD_NOW)), "there is no NVIDIA driver");
    char *memory = allocate(bytes), line[8];
    gpuio_context_t context;
    gpuio_handle_t file;
    require(!gpuio_init(&context, NULL) && !gpuio_open(context, arguments[1], &file), gpuio_last_error());
    while (fgets(line, sizeof line, stdin)) {
        /* This first read only warms up. */
        require(gpuio_read(context, file, 0, memory, bytes) >= 0, gpuio_last_error());
        clear(memory, bytes);
        const double started = gpuio_time();
        require(gpuio_read(context, file, 0, memory, bytes) >= 0, gpuio_last_error());
        const double seconds = gpuio_time() - started;
        verify(memory, bytes);
        printf("%.9f\n", seconds), fflush(stdout);
    }
    require(!gpuio_finalize(context), gpuio_last_error());
}
