#pragma once

#include <stdbool.h>

#include "binding.h"

/* Adds the class Lines, and its constants. */
bool add_cache(PyObject *module);
