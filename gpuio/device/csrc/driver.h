/* The table of functions through which gpuio calls a GPU's driver. `cu` holds libcuda's own
 * functions. `rocm` holds those of rocm/hip_driver.c, for AMD's GPUs. Both libraries are loaded
 * with dlopen, so neither building nor importing gpuio needs CUDA or ROCm. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct CUctx *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef uint64_t CUdeviceptr;

enum {
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    CUDA_ERROR_CAPTURE_UNSUPPORTED = 900, /* This is the first of the errors of graph capture. */
    CUDA_ERROR_CAPTURE_WRONG_THREAD = 908, /* This is the last of them. */
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_STREAM_LEGACY = 1,
    CU_STREAM_PER_THREAD = 2,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_HOST_REGISTER_PORTABLE = 1,
    CU_HOST_REGISTER_MAPPED = 2,
    CU_HOST_REGISTER_READ_ONLY = 8,
    CU_POINTER_MEMORY_TYPE = 2,
    CU_POINTER_IS_MANAGED = 8,
    CU_POINTER_DEVICE_ORDINAL = 9,
    CU_POINTER_IS_LEGACY_IPC_CAPABLE = 10,
    CU_POINTER_RANGE_START = 11,
    CU_POINTER_RANGE_SIZE = 12,
    CU_POINTER_ACCESS_FLAGS = 16,
    CU_ACCESS_READ_WRITE = 3,
    CU_MEMORY_HOST = 1,
    CU_MEMORY_DEVICE = 2,
    CU_MEM_ATTACH_GLOBAL = 1,
    CU_MEM_ADVISE_SET_ACCESSED_BY = 5,
    CU_DEVICE_CONCURRENT_MANAGED_ACCESS = 89,
};

enum {
    FIRST_AMD = 64, /* NVIDIA's GPUs are numbered from 0, and AMD's from here. */
    MAX_DEVICES = 2 * FIRST_AMD,
    FROM_HIP = 1 << 16, /* This bit marks an error as HIP's, so that HIP is asked for its name. */
};

/* X(name, suffix of the exported symbol, parameters) */
#define DRIVER_FUNCTIONS(X)                                                                       \
    X(Init, "", (unsigned))                                                                       \
    X(GetErrorName, "", (int, const char **))                                                     \
    X(DriverGetVersion, "", (int *))                                                              \
    X(DeviceGet, "", (int *, int))                                                                \
    X(DeviceGetName, "", (char *, int, int))                                                      \
    X(DeviceTotalMem, "_v2", (size_t *, int))                                                     \
    X(DeviceGetCount, "", (int *))                                                                \
    X(DeviceGetAttribute, "", (int *, int, int))                                                  \
    X(DeviceGetPCIBusId, "", (char *, int, int))                                                  \
    X(DeviceCanAccessPeer, "", (int *, int, int))                                                 \
    X(DevicePrimaryCtxRetain, "", (CUcontext *, int))                                             \
    X(DevicePrimaryCtxGetState, "", (int, unsigned *, int *))                                     \
    X(CtxGetCurrent, "", (CUcontext *))                                                           \
    X(CtxSetCurrent, "", (CUcontext))                                                             \
    X(CtxGetDevice, "", (int *))                                                                  \
    X(CtxSynchronize, "", (void))                                                                 \
    X(CtxGetStreamPriorityRange, "", (int *, int *))                                              \
    X(CtxEnablePeerAccess, "", (CUcontext, unsigned))                                             \
    X(PointerGetAttributes, "", (unsigned, int *, void **, CUdeviceptr))                          \
    X(MemAlloc, "_v2", (CUdeviceptr *, size_t))                                                   \
    X(MemAllocManaged, "", (CUdeviceptr *, size_t, unsigned))                                     \
    X(MemFree, "_v2", (CUdeviceptr))                                                              \
    X(MemGetAddressRange, "_v2", (CUdeviceptr *, size_t *, CUdeviceptr))                          \
    X(MemAdvise, "", (CUdeviceptr, size_t, int, int))                                             \
    X(MemPrefetchAsync, "", (CUdeviceptr, size_t, int, CUstream))                                 \
    X(MemHostRegister, "_v2", (void *, size_t, unsigned))                                         \
    X(MemHostUnregister, "", (void *))                                                            \
    X(MemHostGetDevicePointer, "_v2", (CUdeviceptr *, void *, unsigned))                          \
    X(MemcpyAsync, "", (CUdeviceptr, CUdeviceptr, size_t, CUstream))                              \
    X(MemcpyPeerAsync, "", (CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream))    \
    X(MemcpyHtoDAsync, "_v2", (CUdeviceptr, const void *, size_t, CUstream))                      \
    X(MemcpyDtoHAsync, "_v2", (void *, CUdeviceptr, size_t, CUstream))                            \
    X(StreamCreateWithPriority, "", (CUstream *, unsigned, int))                                  \
    X(StreamDestroy, "_v2", (CUstream))                                                           \
    X(StreamIsCapturing, "", (CUstream, int *))                                                   \
    X(ThreadExchangeStreamCaptureMode, "", (int *))                                               \
    X(StreamQuery, "", (CUstream))                                                                \
    X(StreamSynchronize, "", (CUstream))                                                          \
    X(StreamWaitEvent, "", (CUstream, CUevent, unsigned))                                         \
    X(EventCreate, "", (CUevent *, unsigned))                                                     \
    X(EventDestroy, "_v2", (CUevent))                                                             \
    X(EventRecord, "", (CUevent, CUstream))                                                       \
    X(EventQuery, "", (CUevent))                                                                  \
    X(ModuleLoadData, "", (CUmodule *, const void *))                                             \
    X(ModuleGetFunction, "", (CUfunction *, CUmodule, const char *))                              \
    X(LaunchKernel, "",                                                                           \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,          \
       CUstream, void **, void **))

typedef struct {
#define X(name, suffix, parameters) int(*name) parameters;
    DRIVER_FUNCTIONS(X)
#undef X
    int (*CtxRecordEvent)(CUcontext, CUevent); /* This is NULL before CUDA 12.5. */
} Driver;

extern Driver cu;
extern const Driver rocm;

static inline const Driver *driver_of(int device) { return device < FIRST_AMD ? &cu : &rocm; }

/* Returns whether the process has loaded any library since the last call with this counter. A
 * dlopen that fails searches the disk, so callers repeat one only if this returns true. */
bool libraries_have_changed(unsigned long long *loads_seen);

/* Fills `cu` if the process has loaded libcuda, and returns whether `cu` can be used. It never
 * loads or initialises libcuda, and is cheap enough for every request. The caller must hold the
 * GIL. */
bool driver_attach(void);

/* Loads libcuda if need be, and fills `cu`. The caller must hold the GIL. */
bool driver_load(void);

/* A forked child cannot use a driver that its parent had initialised, and may hang if it calls
 * it. */
extern bool driver_lost_to_fork;
void driver_before_fork(void);
void driver_after_fork(void);

/* Finds the cuMemAlloc allocation that holds an address. Returns false for any other memory, such
 * as that of a memory pool or of cuMemMap, where one array may span several of the driver's
 * ranges. */
bool driver_allocation(CUdeviceptr address, CUdeviceptr *start, size_t *bytes);

/* Finds the device's primary context. Returns a CUresult. */
int driver_context(int device, CUcontext *);

/* Makes the device's primary context current on this thread, and puts the thread in the relaxed
 * capture mode. Neither is undone, so this is only for gpuio's own threads. Returns a CUresult. */
int driver_enter(int device);

typedef struct {
    const Driver *gpu;
    CUcontext context;
    bool has_switched;
    int capture_mode;
} SavedThreadState;

/* `driver_push` does what `driver_enter` does, on any thread, and `driver_pop` undoes it. The
 * caller must call `driver_pop` even if the push failed. */
int driver_push(int device, SavedThreadState *saved);
void driver_pop(const SavedThreadState *saved);

/* Returns whether a result means that the context has failed or is gone, so that none of its work
 * runs any more. Any other error means only that the call failed, and says nothing about the
 * work. */
bool driver_is_fatal(int result);

/* Waits for the work on one of gpuio's own streams, and retries whenever the driver refuses the
 * call. Returns 0 or a fatal result. */
int driver_drain(const Driver *, CUstream);
