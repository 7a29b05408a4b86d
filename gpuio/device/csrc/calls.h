#pragma once

#include "binding.h"

#include <stdbool.h>

/* Loads the driver, or sets ImportError. */
bool need_driver(void);

/* Adds calls.c's functions, and the error that they raise. */
bool add_calls(PyObject *module);
