/* A stand-in CUDA driver, with the two GPUs of gpus.h. It runs gpuio's own kernels on the host. */
#define _GNU_SOURCE
#include "copy_table.h"
#include "crc32.h"
#include "gpus.h"
#include "pattern.h"
#include "permutation.h"

static char *pointer_on_gpu(uintptr_t address);
#define POINTER pointer_on_gpu
#include "line_cache.h"

enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, PEER_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_SUPPORTED = 801,
};

/* Tests set these. */
atomic_int standin_refuse_pinning, standin_gpu_is_full, standin_no_peer_access,
    standin_no_concurrent_managed, standin_most_allocated, standin_frees_wait, standin_packs;
/* Tests read these. */
atomic_int standin_initialised, standin_contexts, standin_launches, standin_copies, standin_streams,
    standin_events, standin_registrations, standin_allocations, standin_managed, standin_advised,
    standin_prefetches, standin_prefetched_to, standin_prefetched_bytes, standin_peers,
    standin_checksummed_pieces;

/* Contexts */

typedef struct { int device; } Context;
static Context contexts[DEVICES] = {{0}, {1}};
static __thread Context *stack[16];
static __thread int depth;
#define CURRENT stack[depth]
#define NEED_CONTEXT if (!CURRENT) return INVALID_CONTEXT
#define CHECK(call) for (int error = (call); error;) return error
#define UNSAFE_IN_CAPTURE CHECK(check_unsafe_call())

int cuInit(unsigned flags) { standin_initialised = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stand-in");
    return 0;
}
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)16 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 89 && !standin_no_concurrent_managed;
    return 0;
}
int cuDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:F%d:1F.7", device);
    return 0;
}
int cuDeviceCanAccessPeer(int *can, int device, int other) {
    *can = !standin_no_peer_access;
    return 0;
}
int cuCtxEnablePeerAccess(Context *other, unsigned flags) {
    UNSAFE_IN_CAPTURE;
    NEED_CONTEXT;
    int bit = 1 << CURRENT->device;
    return atomic_fetch_or(&standin_peers, bit) & bit ? PEER_ALREADY_ENABLED : 0;
}
int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return !standin_initialised ? NOT_INITIALIZED : ordinal < DEVICES ? 0 : INVALID_DEVICE;
}
int cuDevicePrimaryCtxRetain(Context **context, int device) {
    standin_contexts |= 1 << device;
    *context = &contexts[device];
    return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = standin_contexts >> device & 1;
    return device < DEVICES ? 0 : INVALID_DEVICE;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxCreate_v2(void) { return NOT_SUPPORTED; }
int cuCtxDestroy_v2(void) { return NOT_SUPPORTED; }
int cuCtxGetCurrent(Context **context) {
    *context = CURRENT;
    return standin_initialised ? 0 : NOT_INITIALIZED;
}
int cuCtxSetCurrent(Context *context) { CURRENT = context; return 0; }
int cuCtxPushCurrent_v2(Context *context) { stack[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(Context **context) {
    if (context) *context = CURRENT;
    depth--;
    return 0;
}
int cuCtxGetDevice(int *device) { NEED_CONTEXT; *device = CURRENT->device; return 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return 0; }
int cuGetErrorName(int status, const char **name) {
    *name = status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN";
    return 0;
}
int cuGetErrorString(int status, const char **text) { return cuGetErrorName(status, text); }

/* Memory */

/* Returns where a range of device memory really is, or NULL. The other stand-ins call this too. */
char *standin_device_bytes(const void *address, size_t size) {
    Region region = find_region(address, size);
    return region.start && region.device != HOST ? region.bytes + ((char *)address - region.start)
                                                 : NULL;
}

/* Peer access does not extend to pooled memory, which has grants of its own. */
static bool can_access(int device, Region region) {
    if (region.start == region.bytes || region.device == device) return true;
    return region.is_pooled ? region.is_shared : standin_peers >> device & 1;
}

/* With `standin_packs`, allocations are cut from this arena with no gaps. `packed` is its end. */
static char *arena, *packed;

int cuMemAlloc_v2(char **address, size_t size) {
    UNSAFE_IN_CAPTURE;
    NEED_CONTEXT;
    if (standin_most_allocated && size > (size_t)standin_most_allocated) return OUT_OF_MEMORY;
    standin_allocations++;
    if (standin_packs && !arena) packed = arena = map(1 << 30, PROT_NONE);
    *address = standin_packs ? (packed += size) - size : map(size + PAGE, PROT_NONE);
    return add_region(*address, map(size, PROT_READ | PROT_WRITE), size, CURRENT->device,
                      CURRENT->device);
}
int cuMemAllocManaged(char **address, size_t size, unsigned flags) {
    UNSAFE_IN_CAPTURE;
    NEED_CONTEXT;
    standin_managed++;
    *address = map(size, PROT_READ | PROT_WRITE);
    return add_region(*address, *address, size, CURRENT->device, CURRENT->device);
}
int cuMemAdvise(char *address, size_t size, int advice, int device) {
    if (!is_managed(find_region(address, size)) || advice != 5) return INVALID_VALUE;
    standin_advised |= 1 << device;
    return 0;
}
int cuMemPrefetchAsync(char *address, size_t size, int device, void *stream) {
    if (!is_managed(find_region(address, size))) return INVALID_VALUE;
    standin_prefetches++;
    standin_prefetched_to = device;
    standin_prefetched_bytes += size;
    return 0;
}
int cuMemFree_v2(char *address) {
    UNSAFE_IN_CAPTURE;
    if (standin_frees_wait && CURRENT) drain(CURRENT->device);
    Region region = remove_region(address);
    if (!region.start) return INVALID_VALUE;
    if (is_managed(region)) standin_managed--;
    else if (!arena || region.start < arena || region.start >= packed)
        munmap(region.start, region.size + PAGE);
    return munmap(region.bytes, region.size);
}
int cuMemHostAlloc(char **address, size_t size, unsigned flags) {
    UNSAFE_IN_CAPTURE;
    NEED_CONTEXT;
    *address = map(size, PROT_READ | PROT_WRITE);
    return add_region(*address, *address, size, HOST, CURRENT->device);
}
int cuMemFreeHost(char *address) {
    UNSAFE_IN_CAPTURE;
    Region region = remove_region(address);
    return region.start ? munmap(region.start, region.size) : INVALID_VALUE;
}
int cuMemHostRegister_v2(char *address, size_t size, unsigned flags) {
    UNSAFE_IN_CAPTURE;
    NEED_CONTEXT;
    if (standin_refuse_pinning) return OUT_OF_MEMORY;
    if (find_region(address, 1).start) return ALREADY_REGISTERED;
    standin_registrations++;
    return add_region(address, address, size, HOST, CURRENT->device);
}
int cuMemHostUnregister(char *address) {
    UNSAFE_IN_CAPTURE;
    if (standin_frees_wait && CURRENT) drain(CURRENT->device);
    if (!remove_region(address).start) return NOT_REGISTERED;
    standin_registrations--;
    return 0;
}
int cuMemHostGetDevicePointer_v2(char **on_gpu, char *address, unsigned flags) {
    *on_gpu = address;
    return find_region(address, 1).start ? 0 : INVALID_VALUE;
}
int cuMemGetAddressRange_v2(char **start, size_t *size, char *address) {
    Region region = find_region(address, 1);
    if (start) *start = region.start;
    if (size) *size = region.size;
    return region.start ? 0 : INVALID_VALUE;
}
int cuPointerGetAttributes(unsigned count, int *attributes, void **values, char *address) {
    if (!standin_initialised) return NOT_INITIALIZED;
    Region region = find_region(address, 1);
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
        case 1: *(Context **)values[i] = region.start ? &contexts[region.context] : NULL; break;
        case 2: *(int *)values[i] = !region.start ? 0 : region.device == HOST ? 1 : 2; break;
        case 3: *(char **)values[i] = region.start ? address : NULL; break;
        case 8: *(int *)values[i] = is_managed(region); break;
        case 9: *(int *)values[i] = region.start ? region.context : -2; break;
        case 10: *(bool *)values[i] = region.start != region.bytes && !region.is_pooled; break;
        case 11: if (region.start) *(char **)values[i] = region.start; break;
        case 12: if (region.start) *(size_t *)values[i] = region.size; break;
        case 16:
            NEED_CONTEXT;
            *(int *)values[i] = region.start && can_access(CURRENT->device, region) ? 3 : 0;
            break;
        default: return INVALID_VALUE;
        }
    return 0;
}
int cuPointerGetAttribute(void *value, int attribute, char *address) {
    return find_region(address, 1).start ? cuPointerGetAttributes(1, &attribute, &value, address)
                                         : INVALID_VALUE;
}

/* Streams and events */

/* Handles 0 to 2 are the default streams. */
static Stream *resolve(Stream *handle) {
    return (uintptr_t)handle > 2 ? handle : &defaults[CURRENT->device];
}

static int enqueue(Stream *handle, Work work) {
    NEED_CONTEXT;
    Stream *stream = resolve(handle);
    return stream->device != CURRENT->device || stream->destroyed ? INVALID_HANDLE
                                                                  : queue(stream, work);
}

static int check_stream_end(Stream *handle, bool wait) {
    NEED_CONTEXT;
    CHECK(check_stream(resolve(handle)));
    if (wait) CHECK(take_refusal(&standin_refused_waits));
    StreamPosition position = current_position(resolve(handle));
    return check_position(&position, wait);
}

/* Destroyed streams are never freed, because an event may point to one. This counts their bytes. */
atomic_int standin_dead_stream_bytes;

int cuStreamCreate(Stream **stream, unsigned flags) {
    NEED_CONTEXT;
    standin_streams++;
    (*stream = calloc(1, sizeof **stream))->device = CURRENT->device;
    (*stream)->blocking = !flags;
    return 0;
}
int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}
int cuStreamDestroy_v2(Stream *stream) {
    standin_streams--;
    standin_dead_stream_bytes += sizeof *stream + sizeof(size_t);
    LOCKED stream->destroyed = true, pthread_cond_signal(&stream->has_work);
    return 0;
}
int cuStreamQuery(Stream *stream) { return check_stream_end(stream, false); }
int cuStreamSynchronize(Stream *stream) { return check_stream_end(stream, true); }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    NEED_CONTEXT;
    return exchange_capture_mode(mode);
}
int cuStreamBeginCapture_v2(Stream *stream, int mode) { return begin_capture(stream); }
int cuStreamEndCapture(Stream *stream, void **graph) { return end_capture(stream); }
int cuStreamIsCapturing(Stream *stream, int *state) {
    NEED_CONTEXT;
    return capture_state(resolve(stream), state);
}

int cuCtxSynchronize(void) {
    NEED_CONTEXT;
    CHECK(check_whole_device(CURRENT->device));
    CHECK(take_refusal(&standin_refused_waits));
    drain(CURRENT->device);
    return standin_fail_copies ? ILLEGAL_ADDRESS : 0;
}

int cuEventCreate(StreamPosition **event, unsigned flags) {
    NEED_CONTEXT;
    standin_events++;
    *event = calloc(1, sizeof **event);
    return 0;
}
int cuEventDestroy_v2(StreamPosition *event) { standin_events--; free(event); return 0; }
int cuEventQuery(StreamPosition *event) {
    UNSAFE_IN_CAPTURE;
    CHECK(take_refusal(&standin_refused_queries));
    return check_position(event, false);
}
int cuEventSynchronize(StreamPosition *event) {
    UNSAFE_IN_CAPTURE;
    return check_position(event, true);
}
int cuEventRecord(StreamPosition *event, Stream *stream) {
    NEED_CONTEXT;
    StreamPosition position = current_position(resolve(stream));
    LOCKED *event = position;
    return 0;
}

int cuStreamWaitEvent(Stream *stream, StreamPosition *event, unsigned flags) {
    Work work = {.run = run_wait};
    LOCKED work.position = *event;
    return enqueue(stream, work);
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return enqueue(stream, (Work){.run = run_function, .function = function, .to = argument});
}

/* Copies */

static int copy(char *to, char *from, size_t size, Stream *stream, const char *host) {
    if (!to || !from) return INVALID_VALUE;
    standin_copies++;
    int status = enqueue(stream, (Work){.run = run_copy, .to = to, .from = from, .size = size});
    /* Like a real driver, it waits for a copy of pageable memory. */
    return status || find_region(host, size).start ? status : cuStreamSynchronize(stream);
}
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, Stream *stream) {
    return copy(standin_device_bytes(to, size), from, size, stream, from);
}
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, Stream *stream) {
    return copy(to, standin_device_bytes(from, size), size, stream, to);
}
int cuMemcpyPeerAsync(char *to, Context *to_context, char *from, Context *from_context, size_t size,
                      Stream *stream) {
    if (find_region(to, 1).context != to_context->device ||
        find_region(from, 1).context != from_context->device)
        return INVALID_VALUE;
    return copy(standin_device_bytes(to, size), standin_device_bytes(from, size), size, stream, to);
}
int cuMemcpyAsync(char *to, char *from, size_t size, Stream *stream) {
    NEED_CONTEXT;
    for (Region *side = (Region[]){find_region(to, 1), find_region(from, 1)}, *end = side + 2;
         side < end; side++)
        if (side->is_pooled && !can_access(CURRENT->device, *side)) return INVALID_VALUE;
    char *known_to = bytes_of(find_region(to, size), to),
         *known_from = bytes_of(find_region(from, size), from);
    if (known_to && known_from) return copy(known_to, known_from, size, stream, to);
    return (standin_device_bytes(to, 1) ? cuMemcpyHtoDAsync_v2
                                        : cuMemcpyDtoHAsync_v2)(to, from, size, stream);
}

int cuMemsetD8_v2(char *to, unsigned char value, size_t size) {
    char *bytes = standin_device_bytes(to, size);
    return bytes && memset(bytes, value, size) ? 0 : INVALID_VALUE;
}

/* Kernels. Only gpuio's own exist, and each is imitated by a function here. */

static int run_copy_kernel(Work *work) {
    while (standin_gpu_is_full) usleep(100);
    CopyTable *table = (CopyTable *)work->to;
    if (standin_fail_copies || !find_region(table, sizeof *table).start) return ILLEGAL_ADDRESS;
    for (size_t block = 0; block < work->size; block++) {
        if (work->ticket) {
            table->started[work->ticket % TICKET_STREAMS] = work->ticket;
            if (table->valid != work->ticket) continue;
        }
        Copy piece = table->copies[block];
        char *at = (char *)((uintptr_t)work->from + piece.at);
        Region other = find_region(at, piece.bytes);
        char *gpu = standin_device_bytes((char *)piece.address, piece.bytes),
             *host = bytes_of(other, at);
        if (!gpu || !host || !can_access(work->device, other)) return ILLEGAL_ADDRESS;
        memcpy(work->to_gpu ? gpu : host, work->to_gpu ? host : gpu, piece.bytes);
    }
    if (work->ticket) table->ended[work->ticket % TICKET_STREAMS] = work->ticket;
    return 0;
}

static __thread Region known_regions[8];
static __thread int running_on;

static char *pointer_on_gpu(uintptr_t address) {
    char *at = (char *)address;
    for (Region *region = known_regions; region < known_regions + 8; region++) {
        if (!region->start) *region = find_region(at, 1);
        if (!region->start || region->device != running_on) break;
        if (region->start <= at && at < region->start + region->size) return bytes_of(*region, at);
    }
    fprintf(stderr, "the cache's kernel touched %p, which is not to_context GPU's memory\n", at);
    abort();
}

/* It runs the items backwards, because a GPU promises no order either. */
static int run_cache_kernel(Work *work) {
    while (standin_gpu_is_full) usleep(100);
    CacheTask task = *(CacheTask *)work->to;
    free(work->to);
    if (standin_fail_copies) return ILLEGAL_ADDRESS;
    memset(known_regions, 0, sizeof known_regions);
    running_on = work->device;
    for (int64_t item = task.items; item--;)
        for (unsigned count = threads_per_item(task.kind), lane = count; lane--;)
            run_item(&task, item, (ThreadGroup){lane, count});
    return 0;
}

static int run_pattern_kernel(Work *work) {
    PatternTask task = *(PatternTask *)work->to;
    free(work->to);
    uint64_t *words = (uint64_t *)standin_device_bytes((char *)task.address, task.nbytes);
    uint64_t *result = (uint64_t *)standin_device_bytes((char *)task.result, 2 * sizeof *result);
    if (standin_fail_copies || !words || (task.result && !result)) return ILLEGAL_ADDRESS;
    for (uint64_t i = 0; i * 8 < task.nbytes; i++) {
        unsigned wrong = pattern_step(&task, words, i);
        if (wrong && !result[1]) result[0] = i * 8 + __builtin_ctz(wrong);
        if (wrong) result[1] += __builtin_popcount(wrong);
    }
    return 0;
}

static int run_permute_kernel(Work *work) {
    enum { THREADS = 3 };
    PermuteTask task = *(PermuteTask *)work->to;
    free(work->to);
    task.table = (uintptr_t)standin_device_bytes((char *)task.table, 3 * 8 * task.piece_count);
    if (standin_fail_copies || !task.table) return ILLEGAL_ADDRESS;
    for (uint64_t i = 0; i < task.piece_count; i++) {
        PermutedPiece piece = piece_of(&task, i);
        piece.row = standin_device_bytes(piece.row, piece.first + piece.nbytes);
        piece.scratch = standin_device_bytes(piece.scratch, piece.nbytes);
        if (!piece.row || !piece.scratch) return ILLEGAL_ADDRESS;
        for (int thread = 0; thread < THREADS; thread++)
            permute_share(piece, task.to_rows, thread, THREADS);
    }
    return 0;
}

static Crc32Tables crc32_tables;
__attribute__((constructor)) static void fill_tables(void) { crc32_fill_tables(&crc32_tables); }

static int run_crc32_kernel(Work *work) {
    while (standin_gpu_is_full) usleep(100);
    Crc32Task task = *(Crc32Task *)work->to;
    free(work->to);
    const Crc32Piece *pieces = (Crc32Piece *)task.pieces;
    uint32_t *terms = (uint32_t *)task.terms;
    if (standin_fail_copies || !find_region(pieces, task.count * sizeof *pieces).start ||
        !find_region(terms, task.count * sizeof *terms).start)
        return ILLEGAL_ADDRESS;
    for (uint64_t i = 0; i < task.count; i++) {
        const char *address = (char *)pieces[i].address;
        const void *bytes = standin_device_bytes(address, pieces[i].nbytes);
        if (!bytes || !can_access(work->device, find_region(address, 1))) return ILLEGAL_ADDRESS;
        terms[i] = 0;
        for (int lane = 0; lane < CRC32_LANES; lane++)
            terms[i] ^= crc32_share(&crc32_tables, crc32_tables.stride, pieces[i], bytes, lane);
    }
    standin_checksummed_pieces += task.count;
    return 0;
}

int cuModuleLoadData(void **module, const char *ptx) {
    UNSAFE_IN_CAPTURE;
    *module = (void *)ptx;
    return 0;
}
int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = !strcmp(name, "gpuio_cache")     ? run_cache_kernel
                : !strcmp(name, "gpuio_pattern") ? run_pattern_kernel
                : !strcmp(name, "gpuio_permute") ? run_permute_kernel
                : !strcmp(name, "gpuio_crc32")   ? run_crc32_kernel
                                                 : run_copy_kernel;
    return strstr(module, name) ? 0 : INVALID_VALUE;
}
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                   Stream *stream, void **arguments, void **extra) {
    standin_launches++;
    if (function != run_copy_kernel) {
        size_t size = function == run_cache_kernel     ? sizeof(CacheTask)
                      : function == run_pattern_kernel ? sizeof(PatternTask)
                      : function == run_crc32_kernel   ? sizeof(Crc32Task)
                                                       : sizeof(PermuteTask);
        char *task = memcpy(malloc(size), arguments[0], size);
        return enqueue(stream, (Work){.run = function, .to = task, .device = CURRENT->device});
    }
    return enqueue(stream, (Work){
                               .run = run_copy_kernel,
                               .size = *(uint32_t *)arguments[5],
                               .to = *(char **)arguments[0],
                               .from = *(char **)arguments[1],
                               .ticket = *(uint64_t *)arguments[2],
                               .to_gpu = *(int *)arguments[3],
                               .device = CURRENT->device,
                           });
}
