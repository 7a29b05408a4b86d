/* What the files that define `_gpu`'s Python functions share. */
#pragma once

#include "binding.h"

#include <stdbool.h>

/* Loads the device's driver. On failure it sets ImportError and returns false. */
bool require_driver(int device);

/* Adds the functions of py_driver.c, and DriverError, to the module. */
bool add_driver_functions(PyObject *module);

/* Adds the functions and the class of py_capture.c to the module. */
bool add_capture(PyObject *module);

/* Evaluates `call` in the device's context, without the GIL, and assigns its value to `status`. */
#define ON_DEVICE(device, call)                                                                   \
    WITHOUT_GIL({                                                                                 \
        SavedThreadState saved;                                                                   \
        if (!(status = driver_push(device, &saved))) status = (call);                             \
        driver_pop(&saved);                                                                       \
    })

/* Returns `result` if the driver's `status` is 0. Otherwise it drops `result`, sets DriverError and
 * returns NULL. */
PyObject *result_or_raise(int status, PyObject *result);

#define NONE Py_NewRef(Py_None)
