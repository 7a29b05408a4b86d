/* A stand-in HIP runtime, of the version MAJOR: 5, 6 or 7. It shares no declaration with gpuio.
 *
 * It follows HIP's rules where they differ from CUDA's:
 * - Any call initialises it. A thread always has a device, and keeps its last error.
 * - GPUs see registered memory at a second address, and the read-only flag is ignored.
 * - A copy treats an address that HIP does not know as host memory.
 * - Destroying a stream waits for its work. In HIP 5, the stream 1 does not exist. */
#define _GNU_SOURCE
#include "gpus.h"

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    PEER_ALREADY_ENABLED = 704,
    NO_SUCH_STREAM = 709,
    NOT_REGISTERED = 713,
};
enum { TYPE_HOST = MAJOR < 6 ? 0 : 1, TYPE_DEVICE, TYPE_MANAGED = MAJOR < 6 ? TYPE_HOST : 3 };

/* Tests set these. */
atomic_int standin_version = MAJOR * 10000000 + 200001, standin_no_devices, standin_refuse_pinning,
    standin_one_address, standin_no_peer_access, standin_no_concurrent_managed, standin_packs;
/* Tests read these. */
atomic_int standin_initialised, standin_copies, standin_streams, standin_events,
    standin_registrations, standin_read_only_registrations, standin_managed, standin_advised,
    standin_prefetched_to, standin_peers;

/* Errors and devices */

static __thread int current, last_error;

/* Records a call's result and returns it. Before HIP 7, a success also overwrites the last
 * error. */
static int set_last_error(int status) {
    standin_initialised = 1;
    if (MAJOR < 7 || (status && status != NOT_READY)) last_error = status;
    return status;
}

#define REQUIRE(condition, error) if (!(condition)) return set_last_error(error)
#define CHECK(call) for (int error = (call); error;) return set_last_error(error)
#define REQUIRE_DEVICE(device) REQUIRE((unsigned)(device) < DEVICES, INVALID_DEVICE)

int hsa_system_get_info(int attribute, void *value) { return standin_initialised ? 0 : 0x100B; }

int hipPeekAtLastError(void) { return set_last_error(last_error); }
int hipGetLastError(void) {
    int error = hipPeekAtLastError();
    last_error = 0;
    return error;
}
const char *hipGetErrorName(int error) {
    return error == OUT_OF_MEMORY     ? "hipErrorOutOfMemory"
           : error == NO_DEVICE       ? "hipErrorNoDevice"
           : error == ILLEGAL_ADDRESS ? "hipErrorIllegalAddress"
                                      : "hipErrorUnknown";
}

int hipRuntimeGetVersion(int *version) { *version = standin_version; return set_last_error(0); }
int hipGetDeviceCount(int *count) {
    *count = standin_no_devices ? 0 : DEVICES;
    return set_last_error(*count ? 0 : NO_DEVICE);
}
int hipGetDevice(int *device) { *device = current; return set_last_error(0); }
int hipSetDevice(int device) { REQUIRE_DEVICE(device); current = device; return set_last_error(0); }
int hipDeviceGetName(char *name, int size, int device) {
    REQUIRE_DEVICE(device);
    snprintf(name, size, "AMD stand-in");
    return set_last_error(0);
}
int hipDeviceTotalMem(size_t *size, int device) {
    REQUIRE_DEVICE(device);
    *size = (size_t)64 << 30;
    return set_last_error(0);
}
int hipDeviceGetAttribute(int *value, int attribute, int device) {
    REQUIRE_DEVICE(device);
    *value = attribute == 9 && !standin_no_concurrent_managed;
    return set_last_error(0);
}
int hipDeviceGetPCIBusId(char *id, int size, int device) {
    REQUIRE_DEVICE(device);
    snprintf(id, size, "0000:e%d:1f.0", device);
    return set_last_error(0);
}
int hipDeviceCanAccessPeer(int *can, int device, int other) {
    REQUIRE_DEVICE(device);
    REQUIRE_DEVICE(other);
    *can = device != other && !standin_no_peer_access;
    return set_last_error(0);
}
int hipDeviceEnablePeerAccess(int other, unsigned flags) {
    REQUIRE_DEVICE(other);
    return set_last_error(
        atomic_fetch_or(&standin_peers, 1 << current) >> current & 1 ? PEER_ALREADY_ENABLED : 0);
}
int hipDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 1, *greatest = -1;
    return set_last_error(0);
}
int hipDeviceSynchronize(void) {
    CHECK(check_whole_device(current));
    CHECK(take_refusal(&standin_refused_waits));
    drain(current);
    return set_last_error(0);
}

/* Memory. The second address of registered memory is a host region whose `bytes` lie elsewhere. */

static char *second_address_of(char *address) {
    LOCKED for (Region *region = regions; region; region = region->next)
        if (region->device == HOST && region->start != region->bytes && region->bytes <= address &&
            address < region->bytes + region->size)
            address = region->start + (address - region->bytes);
    return address;
}

/* With `standin_packs`, allocations are cut from this arena with no gaps. `packed` is its end. */
static char *arena, *packed;

int hipMalloc(char **address, size_t size) {
    CHECK(check_unsafe_call());
    if (standin_packs && !arena) packed = arena = map(1 << 30, PROT_NONE);
    *address = standin_packs ? (packed += size) - size : map(size + PAGE, PROT_NONE);
    return set_last_error(
        add_region(*address, map(size, PROT_READ | PROT_WRITE), size, current, current));
}
int hipMallocManaged(char **address, size_t size, unsigned flags) {
    CHECK(check_unsafe_call());
    REQUIRE(flags == 1, INVALID_VALUE);
    standin_managed++;
    *address = map(size, PROT_READ | PROT_WRITE);
    return set_last_error(add_region(*address, *address, size, current, current));
}
int hipFree(char *address) {
    CHECK(check_unsafe_call());
    Region region = remove_region(address);
    REQUIRE(region.start, INVALID_VALUE);
    if (is_managed(region)) standin_managed--;
    else if (!arena || region.start < arena || region.start >= packed)
        munmap(region.start, region.size + PAGE);
    return set_last_error(munmap(region.bytes, region.size));
}
int hipMemAdvise(char *address, size_t size, int advice, int device) {
    REQUIRE_DEVICE(device);
    REQUIRE(is_managed(find_region(address, size)) && advice == 5, INVALID_VALUE);
    standin_advised |= 1 << device;
    return set_last_error(0);
}
int hipMemPrefetchAsync(char *address, size_t size, int device, Stream *stream) {
    REQUIRE(device >= HOST && device < DEVICES, INVALID_DEVICE);
    REQUIRE(is_managed(find_region(address, size)), INVALID_VALUE);
    standin_prefetched_to = device;
    return set_last_error(0);
}
int hipHostRegister(char *address, size_t size, unsigned flags) {
    CHECK(check_unsafe_call());
    REQUIRE(size && flags < 16 && !standin_refuse_pinning, INVALID_VALUE);
    standin_registrations++;
    standin_read_only_registrations += flags >> 3;
    if (!standin_one_address) add_region(map(size, PROT_NONE), address, size, HOST, current);
    return set_last_error(add_region(address, address, size, HOST, current));
}
int hipHostUnregister(char *address) {
    CHECK(check_unsafe_call());
    char *second = second_address_of(address);
    Region region = remove_region(address);
    REQUIRE(region.start, NOT_REGISTERED);
    if (second != address) munmap(remove_region(second).start, region.size);
    standin_registrations--;
    return set_last_error(0);
}
int hipHostGetDevicePointer(char **on_gpu, char *address, unsigned flags) {
    REQUIRE(find_region(address, 1).start && !flags, INVALID_VALUE);
    *on_gpu = second_address_of(address);
    return set_last_error(0);
}
int hipMemGetAddressRange(char **start, size_t *size, char *address) {
    Region region = find_region(address, 1);
    REQUIRE(region.start, NOT_FOUND);
    *start = region.start, *size = region.size;
    return set_last_error(0);
}

typedef struct {
    int type, device;
    char *on_gpu, *on_host;
    int is_managed;
    unsigned flags;
} Attributes;

int hipPointerGetAttributes(Attributes *found, char *address) {
    Region region = find_region(address, 1);
    *found = (Attributes){0};
    REQUIRE(address && (region.start || MAJOR >= 6), INVALID_VALUE);
    if (!region.start) found->device = -2;
    else if (is_managed(region))
        *found = (Attributes){TYPE_MANAGED, region.context, address, address, 1};
    else if (region.device != HOST) *found = (Attributes){TYPE_DEVICE, region.context, address};
    else
        *found = (Attributes){TYPE_HOST, region.context, second_address_of(address),
                              bytes_of(region, address)};
    return set_last_error(0);
}

/* Streams and events */

enum { MOST_STREAMS = 1 << 16 };
static Stream streams[MOST_STREAMS];

/* Returns a handle's stream, or NULL if it is not HIP's. Here the per-thread stream, 2, is the
 * default stream. */
static Stream *resolve(Stream *handle) {
    uintptr_t number = (uintptr_t)handle;
    if (number <= 2) return number == 1 && MAJOR < 6 ? NULL : &defaults[current];
    return number - (uintptr_t)streams < sizeof streams && !handle->destroyed ? handle : NULL;
}

#define RESOLVE(stream) REQUIRE(stream = resolve(stream), NO_SUCH_STREAM)

int hipStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    static atomic_int created;
    int index = created++;
    REQUIRE(index < MOST_STREAMS, OUT_OF_MEMORY);
    standin_streams++;
    *(*stream = &streams[index]) = (Stream){.device = current, .blocking = !flags};
    return set_last_error(0);
}

static int check_stream_end(Stream *stream, bool wait) {
    RESOLVE(stream);
    CHECK(check_stream(stream));
    if (wait) CHECK(take_refusal(&standin_refused_waits));
    StreamPosition position = current_position(stream);
    return set_last_error(check_position(&position, wait));
}
int hipStreamQuery(Stream *stream) { return check_stream_end(stream, false); }
int hipStreamSynchronize(Stream *stream) { return check_stream_end(stream, true); }

int hipThreadExchangeStreamCaptureMode(int *mode) {
    return set_last_error(exchange_capture_mode(mode));
}
int hipStreamBeginCapture(Stream *stream, int mode) {
    return set_last_error(begin_capture(stream));
}
int hipStreamEndCapture(Stream *stream, void **graph) {
    return set_last_error(end_capture(stream));
}
int hipStreamIsCapturing(Stream *stream, int *state) {
    RESOLVE(stream);
    return set_last_error(capture_state(stream, state));
}

int hipStreamDestroy(Stream *stream) {
    RESOLVE(stream);
    check_stream_end(stream, true);
    standin_streams--;
    LOCKED stream->destroyed = true, pthread_cond_signal(&stream->has_work);
    return set_last_error(0);
}

typedef struct { StreamPosition position; int device; } Event;

int hipEventCreateWithFlags(Event **event, unsigned flags) {
    standin_events++;
    (*event = calloc(1, sizeof **event))->device = current;
    return set_last_error(0);
}
int hipEventDestroy(Event *event) { standin_events--; free(event); return set_last_error(0); }
int hipEventQuery(Event *event) {
    CHECK(check_unsafe_call());
    CHECK(take_refusal(&standin_refused_queries));
    return set_last_error(check_position(&event->position, false));
}
int hipEventRecord(Event *event, Stream *stream) {
    RESOLVE(stream);
    REQUIRE(stream->device == event->device, INVALID_HANDLE);
    StreamPosition position = current_position(stream);
    LOCKED event->position = position;
    return set_last_error(0);
}

int hipStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    RESOLVE(stream);
    Work work = {.run = run_wait};
    LOCKED work.position = event->position;
    return set_last_error(queue(stream, work));
}

int hipLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    RESOLVE(stream);
    return set_last_error(
        queue(stream, (Work){.run = run_function, .function = function, .to = argument}));
}

/* Copies */

/* Returns where the bytes really are, or NULL if they run past the end of their region. */
static char *bytes_to_copy(char *address, size_t size) {
    return find_region(address, 1).start ? bytes_of(find_region(address, size), address) : address;
}

int hipMemcpyAsync(char *to, char *from, size_t size, int kind, Stream *stream) {
    RESOLVE(stream);
    Work work = {.run = run_copy,
                 .to = bytes_to_copy(to, size),
                 .from = bytes_to_copy(from, size),
                 .size = size};
    REQUIRE(kind == 4 && work.to && work.from, INVALID_VALUE);
    standin_copies++;
    queue(stream, work);
    bool is_pageable = !find_region(to, 1).start || !find_region(from, 1).start;
    return is_pageable ? hipStreamSynchronize(stream) : set_last_error(0);
}
