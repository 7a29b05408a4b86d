/* libgpuio, which passes each call on to gpuio.capi in Python.
 *
 * api.c          the public functions
 * call.c         a call into the interpreter, and the message that it leaves
 * call_thread.c       keeps calls off the main thread of a Python that was joined
 * signals.c      leaves the program its signals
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
} Python;

extern Python py;

/* call.c */

/* Sets this thread's message, and gives -code. */
int fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Imports gpuio.capi, unless that is done. */
int load_bridge(void);

/* Calls the function of that name in gpuio/capi/_calls.py. `format` is Py_BuildValue's, of a tuple. */
int64_t call(const char *name, const char *format, ...);

/* From now on every call fails, and says this. */
void shut_out(const char *why);

/* call_thread.c */

/* `ident` is threading's, of the main thread. */
void avoid_thread(unsigned long ident);

bool must_detour(void);

/* Has another thread make the call, and waits for it. Gives an errno if none can be started. */
int detour(void (*run)(void *), void *argument);

/* signals.c */

/* For the threads that start meanwhile. Gives the mask to go back to. */
sigset_t block_the_program_s_signals(void);

void initialize_harmlessly(void);

/* With the GIL. */
void import_signal_harmlessly(void);

/* interpreter.c */

/* Whether the interpreter is ours, and not one that was joined. */
extern bool is_embedded;

int start_interpreter(const char *chosen);

/* find_python.c */

typedef struct {
    char executable[PATH_MAX];
    char library[PATH_MAX]; /* empty if it has none */
    char version[16];       /* "3.12." */
} Environment;

/* The folder that holds the package, to judge by where this library is. */
void find_root(char root[PATH_MAX]);

int find_environment(const char *chosen, Environment *);
