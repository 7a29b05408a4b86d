#pragma once

#include "binding.h"

#include <stdbool.h>

/* Loads the device's driver, or sets ImportError. */
bool need_driver(int device);

/* Adds calls.c's functions, and the error that they raise. */
bool add_calls(PyObject *module);

/* Adds py_capture.c's functions and class. */
bool add_capture(PyObject *module);

/* Sets `status` to the value of `call`, made in the device's context and without the GIL. */
#define ON_DEVICE(device, call)                                                                   \
    WITHOUT_GIL({                                                                                 \
        ThreadState callers;                                                                      \
        if (!(status = driver_push(device, &callers))) status = (call);                           \
        driver_pop(&callers);                                                                     \
    })

/* `result`, whose reference it takes, or NULL with a DriverError if there is a status. */
PyObject *unless(int status, PyObject *result);

#define NONE Py_NewRef(Py_None)
