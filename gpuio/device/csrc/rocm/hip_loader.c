#define _GNU_SOURCE
#include "hip_loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../driver.h"
#include "hip.h"

#define LIBRARY "libamdhip64.so"
#define SET_ERROR(...) (void)snprintf(error_text, sizeof error_text, __VA_ARGS__)

Hip hip;
bool rocm_is_expected;
atomic_bool rocm_is_ready;

static void *library;
static int (*hsa_system_get_info)(int, void *);
static atomic_bool was_called;
static bool was_initialised_at_fork, lost_to_fork;
static char error_text[512];

static bool open_library(const char *path, int dlopen_flags) {
    if (!(library = dlopen(path, RTLD_NOW | dlopen_flags))) return false;
    *(void **)&hsa_system_get_info = dlsym(library, "hsa_system_get_info");
    *error_text = 0;
    return true;
}

static int copy_path_if_hip(struct dl_phdr_info *info, size_t size, void *path) {
    (void)size;
    return !strncmp(basename(info->dlpi_name), LIBRARY, strlen(LIBRARY)) &&
           snprintf(path, PATH_MAX, "%s", info->dlpi_name);
}

/* The loaded library is opened by its full path, because PyTorch brings its own copy of HIP. A
 * second copy would know none of PyTorch's memory. */
bool rocm_find(void) {
    static unsigned long long loads_seen;
    char path[PATH_MAX];
    return library || (libraries_have_changed(&loads_seen) &&
                       dl_iterate_phdr(copy_path_if_hip, path) && open_library(path, RTLD_NOLOAD));
}

/* Tries to load HIP from a ROCm folder, or with "" from the library path. Returns whether a HIP
 * exists there, even if it cannot be loaded, so that no other silently takes a broken one's
 * place. */
static bool load_from(const char *root) {
    /* The last suffix finds any other version, so that the error can name that version. */
    static const char *const suffixes[] = {".7", ".6", ".5", ""};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s%s" LIBRARY "%s", root, *root ? "/lib/" : "", suffixes[i]);
        if (open_library(path, 0)) return true;
        const char *error = dlerror();
        if (strncmp(error, path, strlen(path)) || !strstr(error, strerror(ENOENT))) {
            SET_ERROR("HIP cannot be loaded (%.400s): repair the installation of ROCm", error);
            return true;
        }
    }
    return false;
}

bool rocm_load(void) {
    if (lost_to_fork) return false;
    const char *rocm_path = getenv("ROCM_PATH");
    if (!rocm_find() && !(rocm_path && load_from(rocm_path)) && !load_from("") &&
        !load_from("/opt/rocm"))
        SET_ERROR("there is no HIP runtime (" LIBRARY "): install ROCm's hip-runtime-amd, "
                  "or import a ROCm build of PyTorch first");
    return library;
}

static void fill_table(void) {
    const char *missing = NULL;
#define X(name, parameters)                                                                       \
    if (!(*(void **)&hip.name = dlsym(library, "hip" #name))) missing = "hip" #name;
    HIP_FUNCTIONS(X)
    X(GetErrorName, )
#undef X
    *(void **)&hip.ThreadExchangeStreamCaptureMode =
        dlsym(library, "hipThreadExchangeStreamCaptureMode");
    was_called = true;
    int status = hip.RuntimeGetVersion ? hip.RuntimeGetVersion(&hip.version) : 0;
    int major = hip.version / HIP_MAJOR_UNIT, minor = hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT;
    if (hip.version && (major < HIP_OLDEST_MAJOR || major > HIP_NEWEST_MAJOR))
        SET_ERROR("gpuio does not know the ABI of HIP %d.%d: install ROCm with HIP %d to %d", major,
               minor, HIP_OLDEST_MAJOR, HIP_NEWEST_MAJOR);
    else if (missing)
        SET_ERROR("this " LIBRARY " lacks %s: install ROCm's hip-runtime-amd", missing);
    else if (status) SET_ERROR("HIP reports %s", hip.GetErrorName(status));
    else rocm_is_ready = true;
}

void rocm_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
}

/* Returns whether the process has initialised HIP. Asking HIP would initialise it, so this asks the
 * HSA runtime beneath it. Without that runtime it returns true, because initialising HIP is safer
 * than missing its streams. */
static bool is_initialised(void) {
    uint16_t major;
    return was_called || !hsa_system_get_info ||
           hsa_system_get_info(HSA_VERSION_ATTRIBUTE, &major) != HSA_NOT_INITIALIZED;
}

bool rocm_attach(void) {
    if (!rocm_is_ready && !lost_to_fork && rocm_find() && is_initialised()) rocm_start();
    return rocm_is_ready;
}

const char *rocm_error(void) { return error_text; }

void rocm_before_fork(void) {
    was_initialised_at_fork = rocm_is_expected && rocm_find() && is_initialised();
}

void rocm_after_fork(void) {
    if (!was_initialised_at_fork) return;
    lost_to_fork = true;
    rocm_is_ready = false;
    SET_ERROR("HIP was initialised before this process was forked: start it with spawn");
}
