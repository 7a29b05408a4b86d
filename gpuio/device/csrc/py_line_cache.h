#pragma once

#include <stdbool.h>

#include "binding.h"

/* Adds the class LineCache, its constants and `split_isolated` to the module. */
bool add_line_cache(PyObject *module);
