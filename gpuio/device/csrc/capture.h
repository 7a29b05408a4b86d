/* Keeps gpuio's calls from invalidating a graph that the application is capturing.
 *
 * By default, while any thread captures, the driver forbids every thread such calls as querying an
 * event, allocating and pinning. A thread in the relaxed mode may make them. But in no mode may it
 * query a stream that is being captured, or wait for the whole context. */
#pragma once

#include "driver.h"

/* The mode is the thread's own, but the driver may refuse the call on a thread that has no context.
 * Any context that exists will do then, and if there is none, there is no capture either. */
static inline void exchange_capture_mode(const Driver *gpu, int *mode) {
    if (gpu->ThreadExchangeStreamCaptureMode(mode) != CUDA_ERROR_INVALID_CONTEXT) return;
    CUcontext callers = NULL, any;
    unsigned flags;
    for (int device = 0, active; !gpu->DevicePrimaryCtxGetState(device, &flags, &active); device++) {
        if (!active || driver_context(device, &any)) continue;
        gpu->CtxGetCurrent(&callers);
        gpu->CtxSetCurrent(any);
        gpu->ThreadExchangeStreamCaptureMode(mode);
        gpu->CtxSetCurrent(callers);
        return;
    }
}

/* Puts this thread in the relaxed mode, and returns the mode that it was in. */
static inline int capture_relax(const Driver *gpu) {
    int mode = CU_CAPTURE_MODE_RELAXED;
    exchange_capture_mode(gpu, &mode);
    return mode;
}

static inline void capture_restore(const Driver *gpu, int mode) {
    if (mode != CU_CAPTURE_MODE_RELAXED) exchange_capture_mode(gpu, &mode);
}

/* Returns 0 if one of the application's streams may be used, and never invalidates a capture.
 * The default stream may not be while a stream that synchronises with it is being captured. */
static inline int capture_check(const Driver *gpu, CUstream stream) {
    int is_capturing = 0, status = gpu->StreamIsCapturing(stream, &is_capturing);
    return status ? status : is_capturing ? CUDA_ERROR_CAPTURE_UNSUPPORTED : 0;
}

/* As StreamQuery, for one of the application's streams. */
static inline int query_unless_captured(const Driver *gpu, CUstream stream) {
    int status = capture_check(gpu, stream);
    return status ? status : gpu->StreamQuery(stream);
}

static inline bool is_capture_error(int result) {
    result &= ~FROM_HIP;
    return CUDA_ERROR_CAPTURE_UNSUPPORTED <= result && result <= CUDA_ERROR_CAPTURE_WRONG_THREAD;
}
