/* Reads many arrays into columns, and makes no object for each. */
#pragma once

#include "binding.h"

/* Adds `array_table` to the module. */
bool add_array_table(PyObject *module);
