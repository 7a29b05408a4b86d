/* Loads libcuda, and manages contexts for either vendor's driver. driver.h documents the
 * functions. */
#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>

#include "capture.h"
#include "threads.h"

enum { RETRY_NS = 1000000 };

Driver cu;
static bool attached, initialised_at_fork;
bool driver_lost_to_fork;

static bool fill_table(int dlopen_flags) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | dlopen_flags);
    if (!library) return false;
#define X(name, suffix, parameters)                                                               \
    if (!(*(void **)&cu.name = dlsym(library, "cu" #name suffix))) return false;
    DRIVER_FUNCTIONS(X)
#undef X
    *(void **)&cu.CtxRecordEvent = dlsym(library, "cuCtxRecordEvent");
    return attached = true;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads) {
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

bool libraries_have_changed(unsigned long long *loads_seen) {
    unsigned long long before = *loads_seen;
    dl_iterate_phdr(count_loads, loads_seen);
    return *loads_seen != before;
}

bool driver_attach(void) {
    if (attached || driver_lost_to_fork) return attached;
    static unsigned long long loads_seen;
    return libraries_have_changed(&loads_seen) && fill_table(RTLD_NOLOAD);
}

bool driver_load(void) {
    if (attached || driver_lost_to_fork) return attached;
    static unsigned long long loads_seen;
    return libraries_have_changed(&loads_seen) && fill_table(0);
}

void driver_before_fork(void) {
    CUcontext context;
    initialised_at_fork =
        driver_attach() && cu.CtxGetCurrent(&context) != CUDA_ERROR_NOT_INITIALIZED;
}

void driver_after_fork(void) {
    driver_lost_to_fork |= initialised_at_fork;
    attached &= !driver_lost_to_fork;
}

bool driver_allocation(CUdeviceptr address, CUdeviceptr *start, size_t *bytes) {
    /* Only memory from cuMemAlloc can be shared by the legacy IPC calls, so that identifies it. */
    int is_plain = 0;
    int attributes[] = {CU_POINTER_IS_LEGACY_IPC_CAPABLE, CU_POINTER_RANGE_START,
                        CU_POINTER_RANGE_SIZE};
    void *values[] = {&is_plain, start, bytes};
    *start = *bytes = 0;
    return !cu.PointerGetAttributes(3, attributes, values, address) && is_plain &&
           address - *start < *bytes;
}

int driver_context(int device, CUcontext *context) {
    static _Atomic(CUcontext) primary[MAX_DEVICES]; /* These are never released. */
    if (device < 0 || device >= MAX_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    if ((*context = primary[device])) return 0;
    const Driver *gpu = driver_of(device);
    int handle, status = gpu->Init(0);
    if (!status) status = gpu->DeviceGet(&handle, device);
    /* Creating a context allocates memory, which a capture forbids in any other mode. */
    int mode = CU_CAPTURE_MODE_RELAXED;
    gpu->ThreadExchangeStreamCaptureMode(&mode);
    if (!status) status = gpu->DevicePrimaryCtxRetain(context, handle);
    if (mode != CU_CAPTURE_MODE_RELAXED) gpu->ThreadExchangeStreamCaptureMode(&mode);
    if (!status) primary[device] = *context;
    return status;
}

int driver_push(int device, SavedThreadState *saved) {
    const Driver *gpu = driver_of(device);
    *saved = (SavedThreadState){.gpu = gpu, .capture_mode = CU_CAPTURE_MODE_RELAXED};
    CUcontext primary;
    int status = driver_context(device, &primary);
    if (status) return status;
    gpu->CtxGetCurrent(&saved->context);
    saved->has_switched = saved->context != primary;
    if (saved->has_switched) status = gpu->CtxSetCurrent(primary);
    saved->capture_mode = capture_relax(gpu);
    return status;
}

void driver_pop(const SavedThreadState *saved) {
    capture_restore(saved->gpu, saved->capture_mode);
    if (saved->has_switched) saved->gpu->CtxSetCurrent(saved->context);
}

int driver_enter(int device) {
    SavedThreadState never_restored;
    return driver_push(device, &never_restored);
}

bool driver_is_fatal(int result) {
    switch (result & ~FROM_HIP) {
    case 4:           /* the driver is shutting down */
    case 46:          /* the device is unavailable */
    case 214:         /* an uncorrectable ECC error */
    case 220:         /* an uncorrectable NVLink error */
    case 226:         /* an error that the GPU has contained */
    case 700:         /* an illegal address */
    case 702:         /* a kernel timed out */
    case 709 ... 710: /* the context was destroyed, or an assertion failed */
    case 714 ... 719: /* other faults of a kernel */
    case 721:         /* a kernel leaked tensor memory */
    case 806:         /* the MPS server has failed */
    case 810:         /* the MPS server has ended this client */
    case 911:         /* an external device has failed */
    case 999:         /* an internal error, as when the GPU has fallen off the bus */
        return true;
    default: return false;
    }
}

int driver_drain(const Driver *gpu, CUstream stream) {
    int status;
    while ((status = gpu->StreamSynchronize(stream)) && !driver_is_fatal(status))
        sleep_ns(RETRY_NS);
    return status;
}
