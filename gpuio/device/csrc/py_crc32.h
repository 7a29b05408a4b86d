#pragma once

#include "binding.h"

/* Adds the functions of py_crc32.c, and their constant, to the module. */
bool add_crc32(PyObject *module);
