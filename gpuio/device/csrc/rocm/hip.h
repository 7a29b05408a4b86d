/* The part of HIP's ABI that gpuio uses, declared here so that building needs no ROCm. It is the
 * same in ROCm 5, 6 and 7, except for HIP_HOST_MEMORY. tests/device/rocm/abi.cpp checks it against
 * the real headers. */
#pragma once

#include <stddef.h>

typedef struct ihipStream_t *HipStream;
typedef struct ihipEvent_t *HipEvent;

typedef struct {
    int type, device;
    void *device_pointer, *host_pointer;
    int is_managed;
    unsigned allocation_flags;
} HipPointer;

enum {
    HIP_OLDEST_MAJOR = 5,
    HIP_NEWEST_MAJOR = 7,
    /* The runtime's version number counts its major and minor parts in these units. */
    HIP_MAJOR_UNIT = 10000000,
    HIP_MINOR_UNIT = 100000,
    HIP_ERROR_NOT_SUPPORTED = 801,
    HIP_MEMCPY_DEFAULT = 4,
    HIP_CONCURRENT_MANAGED_ACCESS = 9,
    HSA_VERSION_ATTRIBUTE = 0, /* HSA is the runtime beneath HIP. */
    HSA_NOT_INITIALIZED = 0x100B,
};

/* The memory type of pinned memory. From ROCm 6 on, 0 means memory that HIP does not know. */
#define HIP_HOST_MEMORY(major) ((major) < 6 ? 0 : 1)

/* X(name without "hip", parameters). Each returns a hipError_t. */
#define HIP_FUNCTIONS(X)                                                                          \
    X(RuntimeGetVersion, (int *))                                                                 \
    X(PeekAtLastError, (void))                                                                    \
    X(GetLastError, (void))                                                                       \
    X(GetDeviceCount, (int *))                                                                    \
    X(GetDevice, (int *))                                                                         \
    X(SetDevice, (int))                                                                           \
    X(DeviceGetName, (char *, int, int))                                                          \
    X(DeviceTotalMem, (size_t *, int))                                                            \
    X(DeviceGetAttribute, (int *, int, int))                                                      \
    X(DeviceGetPCIBusId, (char *, int, int))                                                      \
    X(DeviceCanAccessPeer, (int *, int, int))                                                     \
    X(DeviceEnablePeerAccess, (int, unsigned))                                                    \
    X(DeviceGetStreamPriorityRange, (int *, int *))                                               \
    X(DeviceSynchronize, (void))                                                                  \
    X(PointerGetAttributes, (HipPointer *, const void *))                                         \
    X(Malloc, (void **, size_t))                                                                  \
    X(MallocManaged, (void **, size_t, unsigned))                                                 \
    X(Free, (void *))                                                                             \
    X(MemGetAddressRange, (void **, size_t *, void *))                                            \
    X(MemAdvise, (const void *, size_t, int, int))                                                \
    X(MemPrefetchAsync, (const void *, size_t, int, HipStream))                                   \
    X(HostRegister, (void *, size_t, unsigned))                                                   \
    X(HostUnregister, (void *))                                                                   \
    X(HostGetDevicePointer, (void **, void *, unsigned))                                          \
    X(MemcpyAsync, (void *, const void *, size_t, int, HipStream))                                \
    X(StreamCreateWithPriority, (HipStream *, unsigned, int))                                     \
    X(StreamIsCapturing, (HipStream, int *))                                                      \
    X(StreamQuery, (HipStream))                                                                   \
    X(StreamSynchronize, (HipStream))                                                             \
    X(StreamWaitEvent, (HipStream, HipEvent, unsigned))                                           \
    X(EventCreateWithFlags, (HipEvent *, unsigned))                                               \
    X(EventDestroy, (HipEvent))                                                                   \
    X(EventRecord, (HipEvent, HipStream))                                                         \
    X(EventQuery, (HipEvent))

typedef struct {
#define X(name, parameters) int(*name) parameters;
    HIP_FUNCTIONS(X)
#undef X
    const char *(*GetErrorName)(int);
    /* This is NULL in a HIP that is too old to have capture modes. */
    int (*ThreadExchangeStreamCaptureMode)(int *);
    int version;
} Hip;

extern Hip hip;
