#include "locate.h"

#include "driver.h"
#include "rocm/hip_loader.h"

/* Asks one driver about an address, and returns false if that driver does not know it. Pinned host
 * memory belongs to no GPU. The streams that may be using it are taken to be those of the current
 * GPU, or else of the GPU that pinned it. */
static inline bool locate_with(const Driver *gpu, CUdeviceptr address, int *device,
                               int *stream_device) {
    int type = 0, managed = 0, ordinal = HOST;
    int attributes[] = {CU_POINTER_MEMORY_TYPE, CU_POINTER_IS_MANAGED, CU_POINTER_DEVICE_ORDINAL};
    void *values[] = {&type, &managed, &ordinal};
    if (gpu->PointerGetAttributes(3, attributes, values, address) || !type) return false;
    *stream_device = ordinal;
    if (type != CU_MEMORY_HOST || managed) *device = ordinal;
    else if (!gpu->CtxGetDevice(&ordinal)) *stream_device = ordinal;
    return true;
}

void locate_address(uint64_t address, int *device, int *stream_device) {
    *device = *stream_device = HOST;
    if (driver_attach() && locate_with(&cu, address, device, stream_device)) return;
    if (rocm_is_expected && rocm_attach()) locate_with(&rocm, address, device, stream_device);
}

/* The remembered locations are a direct-mapped cache, so a new entry simply replaces an old one. */
enum { LOCATION_BITS = 12 };

typedef struct {
    PyObject *weak_owner;
    uint64_t address;
    int gpu;
} Location;

static Location *entry_for(uint64_t address) {
    static Location locations[1 << LOCATION_BITS];
    return &locations[address * UINT64_C(0x9E3779B97F4A7C15) >> (64 - LOCATION_BITS)];
}

void remember_location(PyObject *owner, uint64_t address, int gpu) {
    PyObject *weak_owner = PyWeakref_NewRef(owner, NULL);
    if (!weak_owner) return PyErr_Clear();
    Location *entry = entry_for(address);
    Py_XDECREF(entry->weak_owner);
    *entry = (Location){weak_owner, address, gpu};
}

int recall_location(PyObject *owner, uint64_t address) {
    const Location *entry = entry_for(address);
    if (!entry->weak_owner || entry->address != address || driver_lost_to_fork) return HOST;
    /* CPython shares one weak reference to an object, and finding it is quicker than calling it. */
    PyObject *weak_owner = PyWeakref_NewRef(owner, NULL);
    if (!weak_owner) PyErr_Clear();
    const bool is_same = weak_owner == entry->weak_owner && entry->address == address;
    Py_XDECREF(weak_owner);
    return is_same ? entry->gpu : HOST;
}
