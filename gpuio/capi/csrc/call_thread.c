/* Keeps calls off the main thread of a Python that was joined. Python runs signal handlers on its
 * main thread, between any two steps of gpuio's Python code. If a handler raised there, C would get
 * a failure for a request that is still running. So another thread makes the main thread's calls,
 * and the handlers run once the main thread is back in the program's own code. */
#include "capi.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

typedef struct {
    void (*run)(void *), *argument;
    int (*set_context)(void *);
    void *context; /* The caller's CUDA context, which determines the current GPU. */
} ThreadCall;

static _Atomic pthread_t main_thread;

void set_main_thread(unsigned long ident) { main_thread = ident; }

bool is_joined_main_thread(void) {
    return main_thread && (pthread_equal(pthread_self(), main_thread) || gettid() == getpid());
}

static void capture_cuda_context(ThreadCall *call) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!cuda) return;
    int (*get_context)(void **);
    *(void **)&get_context = dlsym(cuda, "cuCtxGetCurrent");
    if (get_context && !get_context(&call->context) && call->context)
        *(void **)&call->set_context = dlsym(cuda, "cuCtxSetCurrent");
    dlclose(cuda);
}

static void *thread_main(void *argument) {
    const ThreadCall *call = argument;
    if (call->set_context) call->set_context(call->context);
    call->run(call->argument);
    return NULL;
}

int call_on_new_thread(void (*run)(void *), void *argument) {
    ThreadCall call = {.run = run, .argument = argument};
    capture_cuda_context(&call);
    pthread_t thread;
    const sigset_t before = block_program_signals();
    const int code = pthread_create(&thread, NULL, thread_main, &call);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code) return code;

    /* The caller may or may not hold the GIL. Taking it first lets us release it in either case. */
    const int gil = py.PyGILState_Ensure();
    void *state = py.PyEval_SaveThread();
    pthread_join(thread, NULL);
    py.PyEval_RestoreThread(state);
    py.PyGILState_Release(gil);
    return 0;
}
