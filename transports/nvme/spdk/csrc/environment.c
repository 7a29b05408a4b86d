/* Starts SPDK's environment, and collects the errors that it logs. */
#include "spdk_driver.h"

#include <spdk/env_dpdk.h>
#include <spdk/log.h>

/* Without huge pages, SPDK reserves this much memory. Only what it uses is resident. */
enum { PLAIN_MEMORY_MIB = 1024 };

static _Thread_local char first_error[256];
static _Thread_local bool has_error;

typedef struct {
    bool has_huge_pages;
    int status;
} StartArgs;

static void on_log(int level, const char *file, const int line, const char *function,
                   const char *format, va_list arguments) {
    (void)file, (void)line, (void)function;
    if (level > SPDK_LOG_ERROR || has_error) return;
    vsnprintf(first_error, sizeof first_error, format, arguments);
    has_error = true;
}

const char *environment_take_error(void) {
    const char *text = has_error ? first_error : "";
    has_error = false;
    return text;
}

static void *start(void *argument) {
    StartArgs *args = argument;
    char core[32];
    /* The default is core 0, which this process may not be allowed to use. */
    snprintf(core, sizeof core, "0@%d", sched_getcpu());
    /* An allow list with no real device makes SPDK take only the devices that are named later. */
    struct spdk_pci_addr none = {.domain = 0xffff};
    struct spdk_env_opts options = {.opts_size = sizeof options};
    spdk_env_opts_init(&options);
    options.name = "gpuio";
    options.core_mask = NULL, options.lcore_map = core;
    options.pci_allowed = &none, options.num_pci_addr = 1;
    options.env_context = "--log-level=lib.eal:error";
    if (!args->has_huge_pages) options.no_huge = true, options.mem_size = PLAIN_MEMORY_MIB;
    spdk_log_open(on_log);
    args->status = spdk_env_init(&options) ? EIO : 0;
    return NULL;
}

/* SPDK pins the thread that starts it to one core, so a temporary thread does that. */
int environment_start(bool has_huge_pages) {
    if (!spdk_env_dpdk_external_init()) return 0; /* The application has started SPDK. */
    StartArgs args = {.has_huge_pages = has_huge_pages};
    pthread_t thread;
    int status = start_thread(&thread, start, &args);
    if (!status) pthread_join(thread, NULL);
    return status ? status : args.status;
}
