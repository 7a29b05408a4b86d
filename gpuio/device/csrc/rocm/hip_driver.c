/* The driver table for AMD's GPUs. It implements CUDA's driver API with HIP's runtime API.
 *
 * Its functions take and return gpuio's device numbers, which start at FIRST_AMD. HIP has a current
 * device instead of a context, so the device's number also serves as its context. The flags and
 * results that are passed through unchanged have the same values in HIP as in CUDA. */
#include <pthread.h>
#include <stdlib.h>

#include "../driver.h"
#include "hip.h"

#define INDEX(device) ((device) < 0 ? (device) : (device) - FIRST_AMD)
#define CONTEXT_OF(device) ((CUcontext)(intptr_t)(device))
#define DEVICE_OF(context) ((int)(intptr_t)(context))

/* Turns HIP's result into the table's. It also clears the thread's last error, which PyTorch would
 * otherwise blame on its next kernel. */
static int checked(int error) {
    if (error && hip.PeekAtLastError() == error) hip.GetLastError();
    return !error || error == CUDA_ERROR_NOT_READY ? error : error | FROM_HIP;
}

#define HIP(name, ...) checked(hip.name(__VA_ARGS__))

static int error_name(int result, const char **name) {
    *name = hip.GetErrorName(result & ~FROM_HIP);
    return 0;
}

/* Devices */

static int count_devices(int *count) { return HIP(GetDeviceCount, count); }

static int initialise(unsigned flags) {
    (void)flags;
    return count_devices(&(int){0});
}

static int runtime_version(int *version) { return HIP(RuntimeGetVersion, version); }

static int find_device(int *handle, int device) {
    int count = 0, status = count_devices(&count);
    *handle = device;
    return status || INDEX(device) < count ? status : CUDA_ERROR_INVALID_DEVICE | FROM_HIP;
}

static int device_name(char *name, int size, int device) {
    return HIP(DeviceGetName, name, size, INDEX(device));
}

static int device_bytes(size_t *bytes, int device) {
    return HIP(DeviceTotalMem, bytes, INDEX(device));
}

static int device_bus_id(char *id, int size, int device) {
    return HIP(DeviceGetPCIBusId, id, size, INDEX(device));
}

static int device_attribute(int *value, int attribute, int device) {
    if (attribute != CU_DEVICE_CONCURRENT_MANAGED_ACCESS) return HIP_ERROR_NOT_SUPPORTED | FROM_HIP;
    return HIP(DeviceGetAttribute, value, HIP_CONCURRENT_MANAGED_ACCESS, INDEX(device));
}

static int can_access_peer(int *can_access, int device, int other) {
    return HIP(DeviceCanAccessPeer, can_access, INDEX(device), INDEX(other));
}

/* Contexts */

static int context_of(CUcontext *context, int device) {
    *context = CONTEXT_OF(device);
    return 0;
}

static int get_device(int *device) {
    int index, status = HIP(GetDevice, &index);
    if (!status) *device = FIRST_AMD + index;
    return status;
}

static int get_context(CUcontext *context) {
    int device, status = get_device(&device);
    return status ? status : context_of(context, device);
}

/* Setting a device also resets the thread's NUMA policy, so it is set only if it changes. */
static int set_context(CUcontext context) {
    CUcontext current = NULL;
    if (!context || (!get_context(&current) && current == context)) return 0;
    return HIP(SetDevice, INDEX(DEVICE_OF(context)));
}

static int synchronize_device(void) { return HIP(DeviceSynchronize); }

static int priority_range(int *least, int *greatest) {
    return HIP(DeviceGetStreamPriorityRange, least, greatest);
}

static int enable_peer_access(CUcontext other, unsigned flags) {
    int status = HIP(DeviceEnablePeerAccess, INDEX(DEVICE_OF(other)), flags);
    return status == (CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED | FROM_HIP) ? 0 : status;
}

/* Memory */

/* Registered memory has a second address for the GPUs, which the host cannot touch. That address is
 * reported as device memory, so that only HIP copies to and from it. */
static int memory_type(const HipPointer *found, void *address) {
    bool is_pinned = found->type == HIP_HOST_MEMORY(hip.version / HIP_MAJOR_UNIT);
    return is_pinned && found->host_pointer == address ? CU_MEMORY_HOST : CU_MEMORY_DEVICE;
}

/* For memory that it does not know, ROCm 5 returns an error, and later versions a negative
 * device. */
static int pointer_attributes(unsigned count, int *attributes, void **values, CUdeviceptr address) {
    HipPointer found = {0};
    int status = HIP(PointerGetAttributes, &found, (void *)address);
    if (status || found.device < 0) return status;
    for (unsigned i = 0; i < count; i++) {
        int *value = values[i];
        switch (attributes[i]) {
        case CU_POINTER_MEMORY_TYPE: *value = memory_type(&found, (void *)address); break;
        case CU_POINTER_IS_MANAGED: *value = found.is_managed; break;
        case CU_POINTER_DEVICE_ORDINAL: *value = FIRST_AMD + found.device; break;
        default: return HIP_ERROR_NOT_SUPPORTED | FROM_HIP;
        }
    }
    return 0;
}

/* Makes a call that stores an address in `pointer`, copies that to `*address`, and returns. */
#define RETURN_ADDRESS(address, call)                                                             \
    void *pointer = NULL;                                                                         \
    int status = (call);                                                                          \
    if (!status) *(address) = (uintptr_t)pointer;                                                 \
    return status

static int allocate(CUdeviceptr *address, size_t bytes) {
    RETURN_ADDRESS(address, HIP(Malloc, &pointer, bytes));
}

static int allocate_managed(CUdeviceptr *address, size_t bytes, unsigned flags) {
    RETURN_ADDRESS(address, HIP(MallocManaged, &pointer, bytes, flags));
}

static int address_range(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
    RETURN_ADDRESS(start, HIP(MemGetAddressRange, &pointer, bytes, (void *)address));
}

static int address_on_gpu(CUdeviceptr *address, void *memory, unsigned flags) {
    RETURN_ADDRESS(address, HIP(HostGetDevicePointer, &pointer, memory, flags));
}

static int free_memory(CUdeviceptr address) { return HIP(Free, (void *)address); }

static int advise(CUdeviceptr address, size_t bytes, int advice, int device) {
    return HIP(MemAdvise, (void *)address, bytes, advice, INDEX(device));
}

/* HIP ignores the flag for read-only memory, and would let the GPU write to the page cache. */
static int register_memory(void *memory, size_t bytes, unsigned flags) {
    if (flags & CU_HOST_REGISTER_READ_ONLY) return HIP_ERROR_NOT_SUPPORTED | FROM_HIP;
    return HIP(HostRegister, memory, bytes, flags);
}

static int unregister_memory(void *memory) { return HIP(HostUnregister, memory); }

/* Streams and events */

/* Translates a stream's handle. An older HIP would take CU_STREAM_LEGACY for a pointer. */
static HipStream native(CUstream stream) {
    return (uintptr_t)stream == CU_STREAM_LEGACY ? NULL : (HipStream)stream;
}

/* Destroying a HIP stream blocks until its work is done, and leaves its events pointing at freed
 * memory. So no stream is destroyed. Each stays in this pool, and is reused once it is idle. */
typedef struct PooledStream {
    struct PooledStream *next;
    HipStream stream;
    int device, priority;
    unsigned flags;
    bool is_free;
} PooledStream;

static PooledStream *stream_pool;
static pthread_mutex_t stream_pool_mutex = PTHREAD_MUTEX_INITIALIZER;

static HipStream take_free_stream(const PooledStream *like) {
    pthread_mutex_lock(&stream_pool_mutex);
    PooledStream *pooled = stream_pool;
    while (pooled &&
           !(pooled->is_free && pooled->device == like->device && pooled->flags == like->flags &&
             pooled->priority == like->priority && !HIP(StreamQuery, pooled->stream)))
        pooled = pooled->next;
    if (pooled) pooled->is_free = false;
    pthread_mutex_unlock(&stream_pool_mutex);
    return pooled ? pooled->stream : NULL;
}

static int create_pooled(PooledStream *wanted) {
    PooledStream *pooled = malloc(sizeof *pooled);
    int status =
        pooled ? HIP(StreamCreateWithPriority, &wanted->stream, wanted->flags, wanted->priority)
               : CUDA_ERROR_OUT_OF_MEMORY | FROM_HIP;
    if (status) return free(pooled), status;
    *pooled = *wanted;
    pthread_mutex_lock(&stream_pool_mutex);
    pooled->next = stream_pool;
    stream_pool = pooled;
    pthread_mutex_unlock(&stream_pool_mutex);
    return 0;
}

static int create_stream(CUstream *stream, unsigned flags, int priority) {
    PooledStream wanted = {.flags = flags, .priority = priority};
    int status = get_device(&wanted.device);
    if (!status && !(wanted.stream = take_free_stream(&wanted))) status = create_pooled(&wanted);
    if (!status) *stream = (CUstream)wanted.stream;
    return status;
}

static int release_stream(CUstream stream) {
    pthread_mutex_lock(&stream_pool_mutex);
    for (PooledStream *pooled = stream_pool; pooled; pooled = pooled->next)
        pooled->is_free |= pooled->stream == native(stream);
    pthread_mutex_unlock(&stream_pool_mutex);
    return 0;
}

static int is_capturing(CUstream stream, int *state) {
    return HIP(StreamIsCapturing, native(stream), state);
}

static int exchange_capture_mode(int *mode) {
    return hip.ThreadExchangeStreamCaptureMode ? HIP(ThreadExchangeStreamCaptureMode, mode) : 0;
}

static int query_stream(CUstream stream) { return HIP(StreamQuery, native(stream)); }
static int synchronize_stream(CUstream stream) { return HIP(StreamSynchronize, native(stream)); }

static int wait_for_event(CUstream stream, CUevent event, unsigned flags) {
    return HIP(StreamWaitEvent, native(stream), (HipEvent)event, flags);
}

static int create_event(CUevent *event, unsigned flags) {
    HipEvent created = NULL;
    int status = HIP(EventCreateWithFlags, &created, flags);
    if (!status) *event = (CUevent)created;
    return status;
}

static int destroy_event(CUevent event) { return HIP(EventDestroy, (HipEvent)event); }
static int query_event(CUevent event) { return HIP(EventQuery, (HipEvent)event); }

static int record_event(CUevent event, CUstream stream) {
    return HIP(EventRecord, (HipEvent)event, native(stream));
}

/* Copies. HIP infers their direction from the addresses, because the memory that gpuio treats as
 * the GPU's may lie on the host. */

static int copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return HIP(MemcpyAsync, (void *)to, (void *)from, bytes, HIP_MEMCPY_DEFAULT, native(stream));
}

static int copy_between(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                        CUcontext from_context, size_t bytes, CUstream stream) {
    (void)to_context, (void)from_context;
    return copy(to, from, bytes, stream);
}

static int upload(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return copy(to, (uintptr_t)from, bytes, stream);
}

static int download(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy((uintptr_t)to, from, bytes, stream);
}

static int prefetch(CUdeviceptr address, size_t bytes, int to, CUstream stream) {
    return HIP(MemPrefetchAsync, (void *)address, bytes, INDEX(to), native(stream));
}

/* gpuio's kernels are PTX, which HIP cannot load. Without a module, no launch is ever tried. */
static int refuse_module(CUmodule *module, const void *ptx) {
    (void)module, (void)ptx;
    return HIP_ERROR_NOT_SUPPORTED | FROM_HIP;
}

/* The table has no functions for kernels. It also has no DevicePrimaryCtxGetState, because a thread
 * always has a current device. */
const Driver rocm = {
    .Init = initialise,
    .GetErrorName = error_name,
    .DriverGetVersion = runtime_version,
    .DeviceGet = find_device,
    .DeviceGetName = device_name,
    .DeviceTotalMem = device_bytes,
    .DeviceGetCount = count_devices,
    .DeviceGetAttribute = device_attribute,
    .DeviceGetPCIBusId = device_bus_id,
    .DeviceCanAccessPeer = can_access_peer,
    .DevicePrimaryCtxRetain = context_of,
    .CtxGetCurrent = get_context,
    .CtxSetCurrent = set_context,
    .CtxGetDevice = get_device,
    .CtxSynchronize = synchronize_device,
    .CtxGetStreamPriorityRange = priority_range,
    .CtxEnablePeerAccess = enable_peer_access,
    .PointerGetAttributes = pointer_attributes,
    .MemAlloc = allocate,
    .MemAllocManaged = allocate_managed,
    .MemFree = free_memory,
    .MemGetAddressRange = address_range,
    .MemAdvise = advise,
    .MemPrefetchAsync = prefetch,
    .MemHostRegister = register_memory,
    .MemHostUnregister = unregister_memory,
    .MemHostGetDevicePointer = address_on_gpu,
    .MemcpyAsync = copy,
    .MemcpyPeerAsync = copy_between,
    .MemcpyHtoDAsync = upload,
    .MemcpyDtoHAsync = download,
    .StreamCreateWithPriority = create_stream,
    .StreamDestroy = release_stream,
    .StreamIsCapturing = is_capturing,
    .ThreadExchangeStreamCaptureMode = exchange_capture_mode,
    .StreamQuery = query_stream,
    .StreamSynchronize = synchronize_stream,
    .StreamWaitEvent = wait_for_event,
    .EventCreate = create_event,
    .EventDestroy = destroy_event,
    .EventRecord = record_event,
    .EventQuery = query_event,
    .ModuleLoadData = refuse_module,
};
