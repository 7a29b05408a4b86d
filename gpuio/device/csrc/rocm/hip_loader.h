/* Finds the HIP runtime that the process has loaded, or loads one. The caller must hold the GIL,
 * unless a function says otherwise.
 *
 * Any call of HIP initialises it, and from then on a forked child cannot use a GPU. Importing a
 * ROCm build of PyTorch loads HIP without initialising it, and reading a file into host memory must
 * not initialise it either. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Until this is set, nothing looks for HIP on its own, so other machines pay only for this test. */
extern bool rocm_is_expected;

/* This is true if the functions of the table `rocm` may be called. */
extern atomic_bool rocm_is_ready;

/* Returns whether the process has loaded HIP. */
bool rocm_find(void);

/* Makes the table ready if the process has initialised HIP. Returns whether it is ready. */
bool rocm_attach(void);

/* Loads HIP, unless the process has already done so. Returns whether it is loaded. */
bool rocm_load(void);

/* Initialises the loaded HIP and fills the table. This is slow, and does not need the GIL. */
void rocm_start(void);

/* Returns why HIP could not be loaded or started, and what to do about it, or else "". */
const char *rocm_error(void);

void rocm_before_fork(void);
void rocm_after_fork(void);
