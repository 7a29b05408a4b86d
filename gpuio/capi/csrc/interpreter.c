/* Joins the interpreter that is running, or starts one. An interpreter that we start is never
 * finalized, because NumPy could not be imported into a second one. */
#include "capi.h"

#include <dlfcn.h>
#include <link.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

PythonApi py;
bool is_embedded;
static PythonInfo python_info;
static sem_t started;

static bool fill_table(void *library) {
#define X(result, name, parameters)                                                               \
    if (!(*(void **)&py.name = dlsym(library, #name))) return false;
    PYTHON_FUNCTIONS(X)
#undef X
    return true;
}

static int find_libpython(struct dl_phdr_info *info, size_t size, void *path) {
    (void)size;
    if (!strstr(info->dlpi_name, "/libpython3.")) return 0;
    return snprintf(path, PATH_MAX, "%s", info->dlpi_name);
}

/* Returns whether the process has a Python already, since it can hold only one. A plug-in may have
 * loaded libpython locally, so this makes its symbols global for the extension modules. */
static bool has_python(void) {
    char path[PATH_MAX];
    if (dl_iterate_phdr(find_libpython, path)) dlopen(path, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    return fill_table(RTLD_DEFAULT);
}

/* Python's main thread must outlive every thread of the program, so it is a thread that does
 * nothing else. */
static void *python_main_thread(void *unused) {
    pthread_setname_np(pthread_self(), "gpuio-python");
    char *locale = strdup(setlocale(LC_CTYPE, NULL));
    py.Py_SetProgramName(py.Py_DecodeLocale(python_info.executable, NULL));
    initialize_keeping_handlers();
    if (locale) setlocale(LC_CTYPE, locale);
    free(locale);
    import_signal_keeping_sigint();
    py.Py_DecRef(py.PyImport_ImportModule("threading"));
    py.PyErr_Clear();
    py.PyEval_SaveThread();
    sem_post(&started);
    for (;;) pause();
    return unused;
}

static void refuse_in_child(void) {
    refuse_calls("gpuio cannot be used in a forked child: fork before gpuio_init, or exec");
}

static int start(const char *chosen) {
    const bool is_loaded = has_python();
    if (is_loaded && py.Py_IsInitialized()) return 0;
    struct stat input;
    if (!fstat(STDIN_FILENO, &input) && S_ISDIR(input.st_mode))
        return fail(EISDIR, "Python cannot start with a folder as its standard input");
    int result = find_python(chosen, &python_info);
    if (result) return result;

    const char *executable = python_info.executable, *version = python_info.version;
    const int digits = (int)strlen(version) - 1;
    if (is_loaded && strncmp(py.Py_GetVersion(), version, digits + 1))
        return fail(ELIBBAD, "this program is linked to Python %.*s, but %s is %.*s",
                    (int)strcspn(py.Py_GetVersion(), " "), py.Py_GetVersion(), executable, digits, version);
    if (!is_loaded && !*python_info.library)
        return fail(ELIBACC, "%s has no shared library: install libpython%.*s, or conda's libpython, "
                    "or use a Python that was built with --enable-shared", executable, digits, version);
    if (!is_loaded) {
        void *library = dlopen(python_info.library, RTLD_NOW | RTLD_GLOBAL);
        if (!library || !fill_table(library)) return fail(ELIBACC, "%s", dlerror());
    }

    pthread_t thread;
    sem_init(&started, 0, 0);
    int code = pthread_create(&thread, NULL, python_main_thread, NULL);
    if (code) return fail(code, "no thread can be started for Python (%s)", strerror(code));
    pthread_detach(thread);
    while (sem_wait(&started)) {}
    pthread_atfork(NULL, NULL, refuse_in_child);
    is_embedded = true;
    return 0;
}

/* The lock's holder must never wait for the GIL, which a thread that waits for the lock may
 * hold. */
int start_interpreter(const char *chosen) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_running;
    pthread_mutex_lock(&lock);
    const int result = is_running ? 0 : start(chosen);
    is_running = !result;
    pthread_mutex_unlock(&lock);
    return result;
}
