"""The context that an adapter uses."""

import functools

import gpuio


def context_or_shared(context: gpuio.BlockingContext | None) -> gpuio.BlockingContext:
    """Return the caller's context, or else one that the adapters share until the process ends."""
    if context is None:
        return _shared_context()
    if not context.blocking:
        raise TypeError("context= takes a blocking context: gpuio.Context(blocking=True)")
    return context


@functools.cache
def _shared_context() -> gpuio.BlockingContext:
    return gpuio.Context(blocking=True)
