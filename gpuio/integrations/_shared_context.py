"""The context that an adapter uses, and shares with others."""

import functools
from typing import Any

import gpuio


def context_or_shared(context: gpuio.BlockingContext | None) -> gpuio.BlockingContext:
    """Return the caller's context, or else one that the adapters share until the process ends."""
    if context is None:
        return _shared_context()
    if not context.blocking:
        raise TypeError("context= takes a blocking context: gpuio.Context(blocking=True)")
    return context


def retrieved(request: Any) -> Any:
    """Keep the context from raising a request's failure later, whether or not its caller does."""
    request.add_done_callback(lambda done: done.cancelled() or done.exception())
    return request


@functools.cache
def _shared_context() -> gpuio.BlockingContext:
    return gpuio.Context(blocking=True)
