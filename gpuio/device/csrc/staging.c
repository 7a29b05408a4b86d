/* A GPU's pinned slots. They are made one at a time, when first needed, because pinning is slow
 * and holds up the application's CUDA calls. */
#define _GNU_SOURCE
#include "staging.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "numa.h"
#include "threads.h"

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, MIN_SLOTS = 4, MAX_SLOTS = 512, BARE_SLOTS = 16 };
enum { BACKLOG_MEMORY_NS = 1000000, HURRY_MEMORY_NS = 1000000000 };

Staging *staging_new(int device, size_t budget_bytes) {
    Staging *staging = calloc(1, sizeof *staging);
    if (!staging) return NULL;
    size_t share = (budget_bytes / MIN_SLOTS - sizeof(CopyTable)) / PAGE * PAGE;
    staging->device = device;
    staging->gpu = driver_of(device);
    staging->node = -1;
    Shelf *full = &staging->full;
    full->slot_bytes = MIN(share, 2 * HUGE_PAGE);
    full->limit = MIN(budget_bytes / (full->slot_bytes + sizeof(CopyTable)), MAX_SLOTS);
    staging->bare.limit = BARE_SLOTS;
    mutex_init_brief(&staging->mutex);
    pthread_cond_init(&staging->released, NULL);
    return staging;
}

/* Memory on a huge page pins twenty times faster than cuMemHostAlloc's. */
static void *allocate(const Staging *staging, size_t bytes) {
    char *area = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)area % HUGE_PAGE, pages = (bytes + PAGE - 1) / PAGE * PAGE;
    char *memory = area + before;
    if (before) munmap(area, before);
    munmap(memory + pages, HUGE_PAGE - before);
    madvise(memory, bytes, MADV_HUGEPAGE);
    madvise(memory, bytes, MADV_DONTFORK);
    if (staging->node >= 0) place_on_node(memory, pages, staging->node, NODE_PREFERRED);
    for (size_t at = 0; at < bytes; at += PAGE) memory[at] = 0; /* fault outside the driver's lock */
    return memory;
}

/* What counts against the budget. A bare shelf's tables do not: they carry no data. */
static size_t charge(const Shelf *shelf, size_t bytes) { return shelf->slot_bytes ? bytes : 0; }

/* Returns the address at which kernels see the memory, or 0 if it could not be pinned. */
static CUdeviceptr pin(Staging *staging, Shelf *shelf, void *memory, size_t bytes) {
    CUdeviceptr on_gpu = 0;
    const Driver *gpu = staging->gpu;
    if (gpu->MemHostRegister(memory, bytes, CU_HOST_REGISTER_MAPPED)) return 0;
    if (gpu->MemHostGetDevicePointer(&on_gpu, memory, 0)) gpu->MemHostUnregister(memory);
    else staging->pinned_bytes += charge(shelf, bytes);
    return on_gpu;
}

static void discard(Staging *staging, Shelf *shelf, void *memory, size_t bytes, bool pinned) {
    if (pinned) {
        staging->gpu->MemHostUnregister(memory);
        staging->pinned_bytes -= charge(shelf, bytes);
    }
    if (memory) munmap(memory, bytes);
}

/* Enters the GPU's context, and makes the streams and tables on first use. Call with the mutex. */
static int set_up(Staging *staging, Shelf *shelf) {
    int least, greatest, status = driver_enter(staging->device);
    if (status || shelf->tables) return -status;
    const Driver *gpu = staging->gpu;
    status = gpu->CtxGetStreamPriorityRange(&least, &greatest);
    for (int i = 0; i < STREAMS && !status; i++)
        if (!staging->streams[i])
            status = gpu->StreamCreateWithPriority(&staging->streams[i], CU_STREAM_NON_BLOCKING,
                                                   i < BULK_KERNEL ? least : greatest);
    if (status) return -status;

    size_t table_bytes = shelf->limit * sizeof(CopyTable);
    if (!shelf->slots) shelf->slots = calloc(shelf->limit, sizeof(StagingSlot));
    if (!shelf->slots || !(shelf->tables = allocate(staging, table_bytes))) return ENOMEM;
    shelf->tables_on_gpu = pin(staging, shelf, shelf->tables, table_bytes);
    return 0;
}

static int furnish(StagingSlot *slot) {
    size_t bytes = slot->shelf->slot_bytes;
    const Driver *gpu = slot->staging->gpu;
    int status = slot->done ? 0 : gpu->EventCreate(&slot->done, CU_EVENT_DISABLE_TIMING);
    if (status || !bytes || slot->public.data) return -status;
    if (!(slot->public.data = allocate(slot->staging, bytes))) return ENOMEM;
    slot->data_on_gpu = pin(slot->staging, slot->shelf, slot->public.data, bytes);
    slot->public.pinned = slot->data_on_gpu != 0;
    return 0;
}

static StagingSlot *take(Staging *staging, Shelf *shelf) {
    StagingSlot *slot = shelf->free;
    shelf->taken++;
    if (slot) {
        shelf->free = slot->next_free;
        return slot;
    }
    size_t index = shelf->made++;
    slot = &shelf->slots[index];
    slot->staging = staging;
    slot->shelf = shelf;
    slot->table = &shelf->tables[index];
    slot->public.copies = slot->table->copies;
    if (shelf->tables_on_gpu) slot->table_on_gpu = shelf->tables_on_gpu + index * sizeof(CopyTable);
    return slot;
}

static int acquire(Staging *staging, Shelf *shelf, Claim claim, bool wait, Slot **out) {
    size_t limit = shelf->limit;
    limit = claim == CLAIM_SPARE ? limit / 2 : claim == CLAIM_BULK ? limit - 1 : limit;
    pthread_mutex_lock(&staging->mutex);
    int status = set_up(staging, shelf);
    while (!status && shelf->taken >= limit) {
        if (wait) pthread_cond_wait(&staging->released, &staging->mutex);
        else status = EAGAIN;
    }
    StagingSlot *slot = status ? NULL : take(staging, shelf);
    pthread_mutex_unlock(&staging->mutex);

    if (slot && (status = furnish(slot))) staging_release(&slot->public);
    if (!status) *out = &slot->public;
    return status;
}

int staging_acquire(Staging *staging, Claim claim, bool wait, Slot **out) {
    return acquire(staging, &staging->full, claim, wait, out);
}

int staging_acquire_bare(Staging *staging, Claim claim, bool wait, Slot **out) {
    return acquire(staging, &staging->bare, claim, wait, out);
}

Slot *staging_try_acquire(Staging *staging, bool bare) {
    Shelf *shelf = bare ? &staging->bare : &staging->full;
    if (pthread_mutex_trylock(&staging->mutex)) return NULL; /* its holder may be pinning */
    StagingSlot *slot = shelf->free;
    bool ready = slot && slot->done && slot->table_on_gpu && (bare || slot->data_on_gpu);
    if (ready) take(staging, shelf);
    pthread_mutex_unlock(&staging->mutex);
    return ready ? &slot->public : NULL;
}

bool staging_is_hurried(const Staging *staging) {
    return now_ns() - staging->urgent_ns < HURRY_MEMORY_NS;
}

void staging_settle(const Staging *staging) {
    static __thread cpu_set_t home;
    static __thread int node = -1;
    int wanted = staging && CPU_COUNT(&staging->cpus) ? staging->node : -1;
    if (wanted == node || (node < 0 && sched_getaffinity(0, sizeof home, &home))) return;
    sched_setaffinity(0, sizeof home, wanted < 0 ? &home : &staging->cpus);
    node = wanted;
}

/* The bus idles for some microseconds between copies, so when it is the limit they should be long.
 * When the CPUs are, short ones are faster, as they stay in the cache. */
size_t staging_chunk_bytes(const Staging *staging) {
    bool bus_is_full = now_ns() - staging->backlogged_ns < BACKLOG_MEMORY_NS;
    size_t most = staging->full.slot_bytes;
    return bus_is_full ? most : MIN(most, HUGE_PAGE);
}

size_t staging_slot_bytes(const Staging *staging) { return staging->full.slot_bytes; }

int staging_borrow(Staging *staging, void *data, size_t bytes, Slot **out) {
    pthread_mutex_lock(&staging->mutex);
    int status = set_up(staging, &staging->bare); /* for the streams */
    pthread_mutex_unlock(&staging->mutex);
    if (status) return status;

    StagingSlot *slot = calloc(1, sizeof *slot);
    if (!slot) return ENOMEM;
    status = staging->gpu->EventCreate(&slot->done, CU_EVENT_DISABLE_TIMING);
    if (!status) status = staging->gpu->MemHostRegister(data, bytes, CU_HOST_REGISTER_READ_ONLY);
    if (status) {
        if (slot->done) staging->gpu->EventDestroy(slot->done);
        free(slot);
        return -status;
    }
    slot->staging = staging;
    slot->borrowed_bytes = bytes;
    slot->public = (Slot){.data = data, .copies = &slot->only_copy, .pinned = true};
    staging->borrowed_bytes += bytes;
    *out = &slot->public;
    return 0;
}

void staging_release(Slot *public) {
    StagingSlot *slot = (StagingSlot *)public;
    Staging *staging = slot->staging;
    if (slot->borrowed_bytes) {
        driver_enter(staging->device);
        staging->gpu->MemHostUnregister(public->data);
        staging->gpu->EventDestroy(slot->done);
        staging->borrowed_bytes -= slot->borrowed_bytes;
        free(slot);
        return;
    }
    pthread_mutex_lock(&staging->mutex);
    Shelf *shelf = slot->shelf;
    slot->next_free = shelf->free; /* last in, first out: that slot is still in the CPU's cache */
    shelf->free = slot;
    shelf->taken--;
    pthread_cond_broadcast(&staging->released);
    pthread_mutex_unlock(&staging->mutex);
}

static void empty(Staging *staging, Shelf *shelf) {
    for (StagingSlot *slot = shelf->free; slot; slot = slot->next_free) {
        if (slot->done) staging->gpu->EventDestroy(slot->done);
        discard(staging, shelf, slot->public.data, shelf->slot_bytes, slot->public.pinned);
    }
    discard(staging, shelf, shelf->tables, shelf->limit * sizeof(CopyTable), shelf->tables_on_gpu);
    free(shelf->slots);
    shelf->slots = shelf->free = NULL;
    shelf->tables = NULL;
    shelf->made = shelf->tables_on_gpu = 0;
}

void staging_close(Staging *staging) {
    pthread_mutex_lock(&staging->mutex);
    bool in_use = staging->full.taken || staging->bare.taken || staging->borrowed_bytes;
    if (staging->streams[0] && !in_use) {
        ThreadState callers;
        driver_push(staging->device, &callers);
        for (int i = 0; i < STREAMS && staging->streams[i]; i++) {
            /* A revoked kernel still reads its table. */
            driver_drain(staging->gpu, staging->streams[i]);
            staging->gpu->StreamDestroy(staging->streams[i]);
            staging->streams[i] = NULL;
        }
        empty(staging, &staging->full);
        empty(staging, &staging->bare);
        memset(staging->backlogs, 0, sizeof staging->backlogs);
        driver_pop(&callers);
    }
    pthread_mutex_unlock(&staging->mutex);
}
