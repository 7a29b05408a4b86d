#define _GNU_SOURCE
#include "library.h"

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
#define REFUSE(...) (void)snprintf(refusal, sizeof refusal, __VA_ARGS__)

Hip hip;
bool rocm_is_expected;
atomic_bool rocm_is_ready;

static void *library;
static int (*hsa_system_get_info)(int, void *);
static atomic_bool was_called;
static bool was_initialised_at_fork, is_lost;
static char refusal[512];

static bool adopt(const char *path, int dlopen_flags) {
    if (!(library = dlopen(path, RTLD_NOW | dlopen_flags))) return false;
    *(void **)&hsa_system_get_info = dlsym(library, "hsa_system_get_info");
    *refusal = 0;
    return true;
}

static int copy_path_if_hip(struct dl_phdr_info *info, size_t size, void *path) {
    (void)size;
    return !strncmp(basename(info->dlpi_name), LIBRARY, strlen(LIBRARY)) &&
           snprintf(path, PATH_MAX, "%s", info->dlpi_name);
}

/* By its path, since PyTorch brings a copy of its own, and a second would know none of its memory. */
bool rocm_find(void) {
    static unsigned long long loads_seen;
    char path[PATH_MAX];
    return library || (has_loaded_more(&loads_seen) && dl_iterate_phdr(copy_path_if_hip, path) &&
                       adopt(path, RTLD_NOLOAD));
}

/* Whether there is one. If that cannot be loaded, no other may silently take its place. */
static bool load_from(const char *root) {
    /* The last is any other version, which is then refused by its name. */
    static const char *const suffixes[] = {".7", ".6", ".5", ""};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s%s" LIBRARY "%s", root, *root ? "/lib/" : "", suffixes[i]);
        if (adopt(path, 0)) return true;
        const char *error = dlerror();
        if (strncmp(error, path, strlen(path)) || !strstr(error, strerror(ENOENT))) {
            REFUSE("HIP cannot be loaded (%.400s): repair the installation of ROCm", error);
            return true;
        }
    }
    return false;
}

bool rocm_load(void) {
    if (is_lost) return false;
    const char *named = getenv("ROCM_PATH");
    if (!rocm_find() && !(named && load_from(named)) && !load_from("") && !load_from("/opt/rocm"))
        REFUSE("there is no HIP runtime (" LIBRARY "): install ROCm's hip-runtime-amd, or import a "
               "ROCm build of PyTorch first");
    return library;
}

static void fill_table(void) {
    const char *missing = NULL;
#define X(name, parameters)                                                                       \
    if (!(*(void **)&hip.name = dlsym(library, "hip" #name))) missing = "hip" #name;
    HIP_FUNCTIONS(X)
    X(GetErrorName, )
#undef X
    *(void **)&hip.ThreadExchangeStreamCaptureMode = dlsym(library, "hipThreadExchangeStreamCaptureMode");
    was_called = true;
    int status = hip.RuntimeGetVersion ? hip.RuntimeGetVersion(&hip.version) : 0;
    int major = hip.version / HIP_MAJOR_UNIT, minor = hip.version % HIP_MAJOR_UNIT / HIP_MINOR_UNIT;
    if (hip.version && (major < HIP_OLDEST_MAJOR || major > HIP_NEWEST_MAJOR))
        REFUSE("gpuio does not know the ABI of HIP %d.%d: install ROCm with HIP %d to %d", major,
               minor, HIP_OLDEST_MAJOR, HIP_NEWEST_MAJOR);
    else if (missing) REFUSE("this " LIBRARY " lacks %s: install ROCm's hip-runtime-amd", missing);
    else if (status) REFUSE("HIP reports %s", hip.GetErrorName(status));
    else rocm_is_ready = true;
}

void rocm_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
}

/* HIP cannot be asked, but the HSA runtime beneath it can. With none to ask, it is safer to
 * initialise HIP than to miss its streams. */
static bool is_initialised(void) {
    uint16_t major;
    return was_called || !hsa_system_get_info ||
           hsa_system_get_info(HSA_VERSION_ATTRIBUTE, &major) != HSA_NOT_INITIALIZED;
}

bool rocm_attach(void) {
    if (!rocm_is_ready && !is_lost && rocm_find() && is_initialised()) rocm_start();
    return rocm_is_ready;
}

const char *rocm_refusal(void) { return refusal; }

void rocm_before_fork(void) {
    was_initialised_at_fork = rocm_is_expected && rocm_find() && is_initialised();
}

void rocm_after_fork(void) {
    if (!was_initialised_at_fork) return;
    is_lost = true;
    rocm_is_ready = false;
    REFUSE("HIP was initialised before this process was forked: start it with spawn");
}
