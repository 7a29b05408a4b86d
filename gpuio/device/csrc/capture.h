/* Keeps gpuio's calls from invalidating a CUDA graph that the application is capturing.
 *
 * By default, while any thread captures, the driver forbids all threads to query an event,
 * allocate, pin memory and so on. A thread in the relaxed capture mode may make those calls. But no
 * mode allows it to query a stream that is being captured, or to wait for the whole context. */
#pragma once

#include "driver.h"

/* Swaps this thread's capture mode with `*mode`. The mode belongs to the thread, but the driver may
 * refuse the call on a thread that has no context. Then any existing context is made current for
 * the call. If none exists, nothing can be capturing either. */
static inline void exchange_capture_mode(const Driver *gpu, int *mode) {
    if (gpu->ThreadExchangeStreamCaptureMode(mode) != CUDA_ERROR_INVALID_CONTEXT) return;
    CUcontext saved = NULL, any;
    unsigned flags;
    for (int device = 0, active; !gpu->DevicePrimaryCtxGetState(device, &flags, &active);
         device++) {
        if (!active || driver_context(device, &any)) continue;
        gpu->CtxGetCurrent(&saved);
        gpu->CtxSetCurrent(any);
        gpu->ThreadExchangeStreamCaptureMode(mode);
        gpu->CtxSetCurrent(saved);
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

/* Returns 0 if one of the application's streams may be used. This check never invalidates a
 * capture. The default stream may not be used while a stream that synchronises with it is being
 * captured. */
static inline int capture_check(const Driver *gpu, CUstream stream) {
    int is_capturing = 0, status = gpu->StreamIsCapturing(stream, &is_capturing);
    return status ? status : is_capturing ? CUDA_ERROR_CAPTURE_UNSUPPORTED : 0;
}

/* Calls StreamQuery on one of the application's streams, unless a capture forbids that. */
static inline int query_unless_captured(const Driver *gpu, CUstream stream) {
    int status = capture_check(gpu, stream);
    return status ? status : gpu->StreamQuery(stream);
}

static inline bool is_capture_error(int result) {
    result &= ~FROM_HIP;
    return CUDA_ERROR_CAPTURE_UNSUPPORTED <= result && result <= CUDA_ERROR_CAPTURE_WRONG_THREAD;
}
