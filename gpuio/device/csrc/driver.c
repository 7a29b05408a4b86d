#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>

Driver cu;
static bool attached, initialised_at_fork;
bool driver_is_lost;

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

/* A dlopen that fails searches the disk, so it is tried again only once some library has been loaded. */
bool has_loaded_more(unsigned long long *loads_seen) {
    unsigned long long before = *loads_seen;
    dl_iterate_phdr(count_loads, loads_seen);
    return *loads_seen != before;
}

bool driver_attach(void) {
    if (attached || driver_is_lost) return attached;
    static unsigned long long loads_seen;
    return has_loaded_more(&loads_seen) && fill_table(RTLD_NOLOAD);
}

bool driver_load(void) {
    if (attached || driver_is_lost) return attached;
    static unsigned long long loads_seen;
    return has_loaded_more(&loads_seen) && fill_table(0);
}

void driver_before_fork(void) {
    CUcontext context;
    initialised_at_fork = driver_attach() && cu.CtxGetCurrent(&context) != CUDA_ERROR_NOT_INITIALIZED;
}

void driver_after_fork(void) {
    driver_is_lost |= initialised_at_fork;
    attached &= !driver_is_lost;
}

bool driver_allocation(CUdeviceptr address, CUdeviceptr *start, size_t *bytes) {
    int is_plain = 0; /* only cuMemAlloc's memory can be shared by the legacy IPC calls */
    int wanted[] = {CU_POINTER_IS_LEGACY_IPC_CAPABLE, CU_POINTER_RANGE_START, CU_POINTER_RANGE_SIZE};
    void *answers[] = {&is_plain, start, bytes};
    *start = *bytes = 0;
    return !cu.PointerGetAttributes(3, wanted, answers, address) && is_plain && address - *start < *bytes;
}

int driver_context(int device, CUcontext *context) {
    static _Atomic(CUcontext) primary[MAX_DEVICES]; /* retained for the life of the process */
    if (device < 0 || device >= MAX_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    if ((*context = primary[device])) return 0;
    const Driver *gpu = driver_of(device);
    int handle, status = gpu->Init(0);
    if (!status) status = gpu->DeviceGet(&handle, device);
    if (!status) status = gpu->DevicePrimaryCtxRetain(context, handle);
    if (!status) primary[device] = *context;
    return status;
}

int driver_enter(int device) {
    CUcontext context, current = NULL;
    int status = driver_context(device, &context);
    if (status) return status;
    const Driver *gpu = driver_of(device);
    gpu->CtxGetCurrent(&current);
    return current == context ? 0 : gpu->CtxSetCurrent(context);
}
