#include "shim.h"

#include <spdk/env_dpdk.h>
#include <spdk/log.h>

enum { PLAIN_MEMORY_MIB = 1024 }; /* without huge pages, it is set aside; only what is used is resident */

static _Thread_local char complaint[256];
static _Thread_local bool has_complained;

typedef struct {
    bool has_huge_pages;
    int status;
} Start;

static void note(int level, const char *file, const int line, const char *function, const char *format,
                 va_list arguments) {
    (void)file, (void)line, (void)function;
    if (level > SPDK_LOG_ERROR || has_complained) return;
    vsnprintf(complaint, sizeof complaint, format, arguments);
    has_complained = true;
}

const char *environment_complaint(void) {
    const char *text = has_complained ? complaint : "";
    has_complained = false;
    return text;
}

static void *start(void *argument) {
    Start *request = argument;
    char core[32];
    snprintf(core, sizeof core, "0@%d", sched_getcpu()); /* the default, core 0, may not be ours */
    struct spdk_pci_addr none = {.domain = 0xffff}; /* so it takes only the devices that are named */
    struct spdk_env_opts options = {.opts_size = sizeof options};
    spdk_env_opts_init(&options);
    options.name = "gpuio";
    options.core_mask = NULL, options.lcore_map = core;
    options.pci_allowed = &none, options.num_pci_addr = 1;
    options.env_context = "--log-level=lib.eal:error";
    if (!request->has_huge_pages) options.no_huge = true, options.mem_size = PLAIN_MEMORY_MIB;
    spdk_log_open(note);
    request->status = spdk_env_init(&options) ? EIO : 0;
    return NULL;
}

/* SPDK pins the thread that starts it to a core, so that is one which ends. */
int environment_start(bool has_huge_pages) {
    if (!spdk_env_dpdk_external_init()) return 0; /* the application has started it */
    Start request = {.has_huge_pages = has_huge_pages};
    pthread_t thread;
    int status = start_thread(&thread, start, &request);
    if (!status) pthread_join(thread, NULL);
    return status ? status : request.status;
}
