/* Python runs a program's signal handlers on its main thread, between any two steps of ours. One
 * that raised would give C a failure for a request that goes on. So that thread's calls are made by
 * another, and its handlers run once it is back in the program's own Python code. */
#include "capi.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

typedef struct {
    void (*run)(void *), *argument;
    int (*set_context)(void *);
    void *context; /* CUDA's, which tells the current GPU */
} Detour;

static _Atomic pthread_t main_thread;

void avoid_thread(unsigned long ident) { main_thread = ident; }

bool must_detour(void) {
    return main_thread && (pthread_equal(pthread_self(), main_thread) || gettid() == getpid());
}

static void note_the_gpu(Detour *detour) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!cuda) return;
    int (*get_context)(void **);
    *(void **)&get_context = dlsym(cuda, "cuCtxGetCurrent");
    if (get_context && !get_context(&detour->context) && detour->context)
        *(void **)&detour->set_context = dlsym(cuda, "cuCtxSetCurrent");
    dlclose(cuda);
}

static void *stand_in(void *argument) {
    const Detour *detour = argument;
    if (detour->set_context) detour->set_context(detour->context);
    detour->run(detour->argument);
    return NULL;
}

int detour(void (*run)(void *), void *argument) {
    Detour detour = {.run = run, .argument = argument};
    note_the_gpu(&detour);
    pthread_t thread;
    const sigset_t before = block_the_program_s_signals();
    const int code = pthread_create(&thread, NULL, stand_in, &detour);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code) return code;

    const int gil = py.PyGILState_Ensure(); /* the caller may have it, or not */
    void *state = py.PyEval_SaveThread();
    pthread_join(thread, NULL);
    py.PyEval_RestoreThread(state);
    py.PyGILState_Release(gil);
    return 0;
}
