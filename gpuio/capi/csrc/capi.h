/* The internals of libgpuio, which passes each call on to gpuio.capi in Python.
 *
 * api.c          the public functions
 * call.c         makes each call into the interpreter, and keeps the error message
 * call_thread.c  makes a call on a new thread when the caller's does not suit Python
 * signals.c      keeps Python from changing the program's signal handlers
 * interpreter.c  joins the interpreter that is running, or starts one
 * find_python.c  finds the Python that gpuio is installed for
 *
 * It links to no libpython, so that one build serves every version: it finds the functions of the
 * stable ABI by name. A result is a count, or a negative errno that came from `fail`. */
#pragma once

#define _GNU_SOURCE
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <wchar.h>

#pragma GCC visibility push(default)
#include "gpuio.h"
#pragma GCC visibility pop

typedef struct PyObject PyObject;

/* X(result, name, parameters) */
#define PYTHON_FUNCTIONS(X)                                                                       \
    X(const char *, Py_GetVersion, (void))                                                        \
    X(int, Py_IsInitialized, (void))                                                              \
    X(wchar_t *, Py_DecodeLocale, (const char *, size_t *))                                       \
    X(void, Py_SetProgramName, (const wchar_t *))                                                 \
    X(void, Py_InitializeEx, (int))                                                               \
    X(void *, PyEval_SaveThread, (void))                                                          \
    X(void, PyEval_RestoreThread, (void *))                                                       \
    X(int, PyGILState_Ensure, (void))                                                             \
    X(void, PyGILState_Release, (int))                                                            \
    X(PyObject *, PyImport_ImportModule, (const char *))                                          \
    X(PyObject *, PyDict_New, (void))                                                             \
    X(PyObject *, PyDict_GetItemString, (PyObject *, const char *))                               \
    X(PyObject *, Py_CompileString, (const char *, const char *, int))                            \
    X(PyObject *, PyEval_EvalCode, (PyObject *, PyObject *, PyObject *))                          \
    X(PyObject *, Py_VaBuildValue, (const char *, va_list))                                       \
    X(PyObject *, PyObject_CallFunction, (PyObject *, const char *, ...))                         \
    X(int, PyArg_ParseTuple, (PyObject *, const char *, ...))                                     \
    X(void, PyErr_Clear, (void))                                                                  \
    X(void, Py_IncRef, (PyObject *))                                                              \
    X(void, Py_DecRef, (PyObject *))

typedef struct {
#define X(result, name, parameters) result(*name) parameters;
    PYTHON_FUNCTIONS(X)
#undef X
} PythonApi;

extern PythonApi py;

/* call.c */

/* Sets this thread's error message, and returns -code. */
int fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Imports gpuio.capi._bridge and connects to it, unless that has been done. */
int load_bridge(void);

/* Calls the function of that name in gpuio/capi/_calls.py. `format` is a format of Py_BuildValue
 * that makes the tuple of arguments. */
int64_t call_python(const char *name, const char *format, ...);

/* Makes every later call fail with ESHUTDOWN and this message. */
void refuse_calls(const char *why);

/* call_thread.c */

/* Records the main thread of a joined Python. `ident` is its threading.get_ident(). */
void set_main_thread(unsigned long ident);

/* A callback's calls stay on its thread, by which the Python code knows them. */
extern _Thread_local bool is_in_callback;

/* Returns whether this thread's calls are made by another thread. */
bool needs_new_thread(void);

/* Calls `run`. If that needs a new thread, this waits for it without the GIL. If no thread can be
 * started, the call is made on this one after all. */
void call_on_suitable_thread(void (*run)(void *), void *argument);

/* signals.c */

/* Blocks every signal but those of faults, so that the threads that start meanwhile never take the
 * program's signals. Returns the mask to restore. */
sigset_t block_program_signals(void);

/* Initializes Python without letting it take the program's handlers of faults. */
void initialize_keeping_handlers(void);

/* Imports Python's signal module without letting it take SIGINT. The caller holds the GIL. */
void import_signal_keeping_sigint(void);

/* interpreter.c */

/* True if this library started the interpreter, and false if it joined one. */
extern bool is_embedded;

/* Joins or starts the interpreter, once. `chosen` is the config's `python`, and may be NULL. */
int start_interpreter(const char *chosen);

/* find_python.c */

typedef struct {
    char executable[PATH_MAX];
    char library[PATH_MAX]; /* This is empty if that Python has no shared library. */
    char version[16];       /* For example, "3.12." */
} PythonInfo;

/* Finds the folder that holds the gpuio package, from the path of this library. */
void find_root(char root[PATH_MAX]);

/* Chooses a Python, and runs it briefly to learn its version and its shared library. */
int find_python(const char *chosen, PythonInfo *);
