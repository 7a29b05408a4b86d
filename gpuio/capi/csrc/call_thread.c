/* Makes a call on a new thread when the caller's thread does not suit Python. There are two cases.
 *
 * The main thread of a Python that was joined runs signal handlers, between any two steps of
 * gpuio's Python code. If a handler raised there, C would get a failure for a request that is still
 * running. With another thread, the handlers run once the program's own code is running again.
 *
 * A thread of a JVM, or a fiber, may have too little stack left for Python, which would crash. */
#include "capi.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A call that imports NumPy uses about 50 KiB of stack on Python 3.11, so this leaves a margin. */
enum { MIN_STACK_BYTES = 256 << 10, NEW_STACK_BYTES = 8 << 20 };

typedef struct {
    void (*run)(void *), *argument;
    int (*set_context)(void *);
    void *context; /* The caller's CUDA context, which determines the current GPU. */
} ThreadCall;

static _Atomic pthread_t main_thread;

void set_main_thread(unsigned long ident) { main_thread = ident; }

static bool is_joined_main_thread(void) {
    return main_thread && (pthread_equal(pthread_self(), main_thread) || syscall(SYS_gettid) == getpid());
}

/* Memory outside the thread's own stack is a fiber's stack, whose size is unknown. */
static bool has_enough_stack(void) {
    static _Thread_local void *bottom;
    static _Thread_local size_t bytes;
    pthread_attr_t attributes;
    if (!bytes) {
        if (pthread_getattr_np(pthread_self(), &attributes)) return true;
        pthread_attr_getstack(&attributes, &bottom, &bytes);
        pthread_attr_destroy(&attributes);
    }
    const size_t left = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)bottom;
    return left >= MIN_STACK_BYTES && left <= bytes;
}

_Thread_local bool is_in_callback;

bool needs_new_thread(void) {
    return !is_in_callback && (is_joined_main_thread() || !has_enough_stack());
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

/* Returns an errno if no thread can be started. */
static int call_on_new_thread(void (*run)(void *), void *argument) {
    ThreadCall call = {.run = run, .argument = argument};
    capture_cuda_context(&call);
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, NEW_STACK_BYTES);
    const sigset_t before = block_program_signals();
    const int code = pthread_create(&thread, &attributes, thread_main, &call);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (code) return code;

    /* The caller may or may not hold the GIL. Taking it first lets us release it in either case. */
    const int gil = py.PyGILState_Ensure();
    void *state = py.PyEval_SaveThread();
    pthread_join(thread, NULL);
    py.PyEval_RestoreThread(state);
    py.PyGILState_Release(gil);
    return 0;
}

void call_on_suitable_thread(void (*run)(void *), void *argument) {
    if (!needs_new_thread() || call_on_new_thread(run, argument)) run(argument);
}
