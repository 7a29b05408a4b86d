/* Signals and their handlers belong to the program, so starting Python must not change them. */
#include "capi.h"

#include <pthread.h>
#include <stdlib.h>

static const int FAULT_SIGNALS[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
enum { FAULT_COUNT = sizeof FAULT_SIGNALS / sizeof *FAULT_SIGNALS };

sigset_t block_program_signals(void) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int i = 0; i < FAULT_COUNT; i++) sigdelset(&blocked, FAULT_SIGNALS[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    return before;
}

/* With one of these variables set, Python would install its own handlers for faults. Even a moment
 * of that can kill a JVM, whose threads take SIGSEGV in their ordinary work. So the variables are
 * empty while Python starts. Other threads may go on calling getenv, since glibc replaces a variable
 * that exists in place, and frees nothing. */
static const char *const FAULT_HANDLER_VARIABLES[] = {"PYTHONFAULTHANDLER", "PYTHONDEVMODE"};
enum { VARIABLE_COUNT = sizeof FAULT_HANDLER_VARIABLES / sizeof *FAULT_HANDLER_VARIABLES };

void initialize_keeping_handlers(void) {
    const char *values[VARIABLE_COUNT];
    struct sigaction before[FAULT_COUNT];
    for (int i = 0; i < VARIABLE_COUNT; i++)
        if ((values[i] = getenv(FAULT_HANDLER_VARIABLES[i])))
            setenv(FAULT_HANDLER_VARIABLES[i], "", 1);
    for (int i = 0; i < FAULT_COUNT; i++) sigaction(FAULT_SIGNALS[i], NULL, &before[i]);
    py.Py_InitializeEx(0);
    /* A sitecustomize module may still have installed handlers. */
    for (int i = 0; i < FAULT_COUNT; i++) sigaction(FAULT_SIGNALS[i], &before[i], NULL);
    for (int i = 0; i < VARIABLE_COUNT; i++)
        if (values[i]) setenv(FAULT_HANDLER_VARIABLES[i], values[i], 1);
}

static void take_default_action(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

/* Importing `signal` installs Python's handler for SIGINT if that has the default one. So SIGINT
 * gets a placeholder for the time of the import. */
void import_signal_keeping_sigint(void) {
    struct sigaction before, placeholder = {.sa_handler = take_default_action};
    sigaction(SIGINT, NULL, &before);
    if (before.sa_handler == SIG_DFL) sigaction(SIGINT, &placeholder, NULL);
    py.Py_DecRef(py.PyImport_ImportModule("_signal"));
    py.PyErr_Clear();
    if (before.sa_handler == SIG_DFL) sigaction(SIGINT, &before, NULL);
}
