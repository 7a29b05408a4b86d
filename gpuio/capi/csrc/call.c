/* Makes each call into the interpreter, and keeps each thread's error message. */
#include "capi.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { PY_FILE_INPUT = 257 };

/* The 3 is BRIDGE_VERSION in _bridge.py. Raise both whenever a call's name or arguments change. */
static const char LOADER[] =
    "def load(root, *arguments):\n"
    "    import importlib.util, os, sys\n"
    "    try:\n"
    "        root = os.fsdecode(root)\n"
    "        if not importlib.util.find_spec('gpuio') and os.path.isdir(root + '/gpuio/capi'):\n"
    "            sys.path.append(root)\n"
    "        from gpuio.capi._bridge import connect\n"
    "        return connect(3, *arguments), b''\n"
    "    except Exception as error:\n"
    "        why = f'{sys.executable} cannot import gpuio ({error}): pip install it there'\n"
    "        return None, os.fsencode(why)\n";

static _Thread_local char message[PATH_MAX + 1024];
static _Atomic(PyObject *) bridge;
static _Atomic(const char *) why_refused;
static atomic_int calls_in_flight;

const char *gpuio_last_error(void) { return message; }

int fail(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return -code;
}

void refuse_calls(const char *why) { why_refused = why; }

/* Python's exit would kill a thread that was still in a call, so wait for those. Their contexts are
 * closed by now, so they will return soon. */
static void on_python_exit(void) {
    refuse_calls("the program has ended the Python that gpuio had joined");
    while (calls_in_flight > 0) usleep(1000);
}

static void reset_after_fork(void) { calls_in_flight = 0; }

static void run_callback(gpuio_callback_t callback, gpuio_request_t request, int64_t result,
                    const char *why, void *user_data) {
    fail(0, "%s", why);
    is_in_callback = true;
    callback(request, result, user_data);
    is_in_callback = false;
}

typedef struct {
    const char *name, *format;
    va_list values;
    char *message; /* This is the buffer of the thread that called gpuio. */
    long long result;
} PythonCall;

static void import_bridge(void *argument) {
    PythonCall *call = argument;
    char root[PATH_MAX];
    find_root(root);
    const int gil = py.PyGILState_Ensure();
    import_signal_keeping_sigint();
    PyObject *names = py.PyDict_New();
    PyObject *code = py.Py_CompileString(LOADER, "libgpuio", PY_FILE_INPUT);
    PyObject *ran = names && code ? py.PyEval_EvalCode(code, names, names) : NULL;
    PyObject *answer = NULL;
    if (ran)
        answer = py.PyObject_CallFunction(py.PyDict_GetItemString(names, "load"), "yKKKi", root,
                                          run_callback, on_python_exit, set_main_thread,
                                          is_embedded);
    PyObject *function;
    const char *why = "Python failed while gpuio was imported";
    if (answer && py.PyArg_ParseTuple(answer, "Oy", &function, &why) && !*why) {
        py.Py_IncRef(function);
        bridge = function;
        pthread_atfork(NULL, NULL, reset_after_fork);
    } else {
        call->result = -ENOPKG;
        snprintf(call->message, sizeof message, "%s", why);
    }
    py.PyErr_Clear();
    py.Py_DecRef(answer), py.Py_DecRef(ran), py.Py_DecRef(code), py.Py_DecRef(names);
    py.PyGILState_Release(gil);
}

int load_bridge(void) {
    if (why_refused) return fail(ESHUTDOWN, "%s", why_refused);
    PythonCall call = {.message = message};
    if (!bridge) call_on_suitable_thread(import_bridge, &call);
    return call.result;
}

static void enter_python(void *argument) {
    PythonCall *call = argument;
    const int gil = py.PyGILState_Ensure();
    PyObject *arguments = py.Py_VaBuildValue(call->format, call->values);
    PyObject *answer =
        arguments ? py.PyObject_CallFunction(bridge, "sO", call->name, arguments) : NULL;
    const char *why;
    if (!answer || !py.PyArg_ParseTuple(answer, "Ly", &call->result, &why)) {
        py.PyErr_Clear();
        call->result = -EIO, why = "Python failed in the midst of the call";
    }
    if (call->result < 0) snprintf(call->message, sizeof message, "%s", why);
    py.Py_DecRef(answer), py.Py_DecRef(arguments);
    py.PyGILState_Release(gil);
}

static int64_t run_call(PythonCall *call) {
    if (why_refused) return fail(ESHUTDOWN, "%s", why_refused);
    if (!bridge) return fail(EBADF, "there is no context: call gpuio_init first");

    /* Python expects SIGPIPE and SIGXFSZ to be ignored, but their handlers are the program's. So we
     * block them instead. Any thread that starts meanwhile keeps them blocked, and gets EPIPE or
     * EFBIG just as if they were ignored. */
    sigset_t fatal, before;
    sigemptyset(&fatal), sigaddset(&fatal, SIGPIPE), sigaddset(&fatal, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &fatal, &before);
    call_on_suitable_thread(enter_python, call);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return call->result;
}

int64_t call_python(const char *name, const char *format, ...) {
    PythonCall call = {.name = name, .format = format, .message = message};
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    va_start(call.values, format);
    calls_in_flight++;
    const int64_t result = run_call(&call);
    calls_in_flight--;
    va_end(call.values);
    pthread_setcancelstate(cancel_state, NULL);
    return result;
}
