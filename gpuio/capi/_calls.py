"""One function for each call of gpuio.h. csrc/api.c calls them by name.

Pointers and handles arrive as integers, and text as bytes. A function that creates an object is
given its `new_handle` by C. Change BRIDGE_VERSION whenever a name or an argument here changes.
"""

import contextlib
import ctypes
import errno
import json
import math
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import gpuio
from gpuio._api import core_of, open_file_of
from gpuio._base.errors import ClosedError
from gpuio.capi._errors import ErrnoError, errno_and_message
from gpuio.capi._objects import CContext, CFile, CProxy, CRequest, is_callback_thread
from gpuio.device import HOST, LEGACY_STREAM, format_device, locate, resolve_gpu, wrap_address

# These mirror the enums of gpuio.h.
DURABLE, PARTIAL, IDLE, WRITABLE, UNCHECKED = 1, 2, 4, 8, 16
C_PRIORITIES = dict(enumerate(["normal", "urgent", "background"]))


def init(new_handle: int, *config: Any) -> None:
    """Make a context. A field of the config that is zero or NULL keeps its default."""
    names = (
        *("engine", "device", "token", "staging_bytes", "cache_bytes", "threads"),
        *("stall_timeout", "trusted_network"),
    )
    options: dict[str, Any] = {
        name: os.fsdecode(value) if isinstance(value, bytes) else value
        for name, value in zip(names, config, strict=True)
        if value
    }
    ctx = gpuio.Context(blocking=True, **options)
    CContext(ctx, core_of(ctx).options.device).register(new_handle)


def finalize(context: int) -> None:
    if is_callback_thread():
        raise ErrnoError(
            errno.EDEADLK, "a callback cannot end a context, which waits for callbacks"
        )
    CContext.take(context).close()


def stats(context: int, address: int, nbytes: int) -> int:
    """Copy the statistics as `snprintf` would, and return their whole length."""
    text = json.dumps(CContext.lookup(context).ctx.stats()).encode()
    if nbytes:
        _copy_to(address, text[: nbytes - 1] + b"\0")
    return len(text)


def open(context: int, uri: bytes | None, new_handle: int) -> None:
    owner = CContext.lookup(context)
    CFile(owner, owner.ctx.open(_decode_uri(uri)), is_writable=False).register(new_handle)


def create(context: int, uri: bytes | None, nbytes: int, flags: int, new_handle: int) -> None:
    owner, source = CContext.lookup(context), _decode_uri(uri)
    ctx, durable = owner.ctx, bool(_check_flags(flags, DURABLE))
    if core_of(ctx).resolve(source)[1].fixed_size:
        ctx.map(source, nbytes, create=True, framework="numpy")
        handle = ctx.open(source, "r+", durable=durable)
    else:
        handle = ctx.open(source, "w", durable=durable)
        try:
            if nbytes:
                handle.write(b"\0", nbytes - 1)
        except BaseException:
            open_file_of(handle).close(abandon=True)
            raise
    CFile(owner, handle, is_writable=True).register(new_handle)


def close(context: int, handle: int, discard: bool) -> None:
    CFile.lookup_in(context, handle)  # This raises if the file is another context's.
    CFile.take(handle).close(discard)


def size(context: int, handle: int) -> int:
    return CFile.lookup_in(context, handle).reader.stat().size


def note_refused_write(context: int, handle: int, code: int, why: bytes) -> None:
    """Record a write that the library refused without calling `submit`."""
    _note_refused_write(context, handle, ErrnoError(code, os.fsdecode(why)))


def _noting_refused_writes(call: Callable[..., int | None]) -> Callable[..., int | None]:
    """Decorate a call so that a write that it refuses keeps a new file from taking its name."""

    def wrapper(context: int, handle: int, write: bool, *rest: Any) -> int | None:
        try:
            return call(context, handle, write, *rest)
        except Exception as error:
            if write:
                _note_refused_write(context, handle, error)
            raise

    return wrapper


@_noting_refused_writes
def transfer(context: int, handle: int, write: bool, offset: int, address: int, nbytes: int) -> int:
    file, buffer = CFile.lookup_in(context, handle), _as_buffer(address, nbytes)
    return file.writer.write(buffer, offset) if write else file.reader.read(buffer, offset)


@_noting_refused_writes
def submit(
    context: int,
    handle: int,
    write: bool,
    offset: int,
    address: int,
    nbytes: int,
    c_options: tuple[int, int, float, int, int, int],
    new_handle: int,
) -> None:
    """Queue a read or a write. `c_options` has the fields of gpuio_options_t after its size."""
    file, buffer = CFile.lookup_in(context, handle), _as_buffer(address, nbytes)
    priority, flags, deadline, stream, callback, user_data = c_options
    if priority not in C_PRIORITIES:
        raise ValueError(f"the priority {priority} is not GPUIO_NORMAL, _URGENT or _BACKGROUND")
    options: dict[str, Any] = {"priority": C_PRIORITIES[priority], "deadline": deadline or None}
    if _check_flags(flags, IDLE | (DURABLE if write else PARTIAL)) & IDLE:
        options["after"] = "idle"
    elif stream:
        gpu = locate(address)[1]
        device = gpu if gpu != HOST else resolve_gpu(None)
        options["after"] = types.SimpleNamespace(
            __cuda_stream__=lambda: (0, stream), device_id=device
        )
    options["durable" if write else "partial"] = bool(flags & (DURABLE | PARTIAL))
    transfer_call = file.writer.write if write else file.reader.read
    c_request = CRequest(file.owner, new_handle, callback, user_data)
    c_request.start(lambda: transfer_call(buffer, offset, wait=False, **options))


def wait(request: int, seconds: float) -> int:
    c_request = CRequest.lookup(request)
    if math.isnan(seconds):
        raise ValueError("seconds must be a number, not NaN")
    return c_request.wait(None if seconds > threading.TIMEOUT_MAX else max(seconds, 0))


def route(request: int, *fields: tuple[int, int]) -> None:
    """Copy a request's route. `fields` has the address and size of each text of gpuio_route_t."""
    found = CRequest.lookup(request).final_route()
    for text, (address, nbytes) in zip(found or (), fields, strict=False):
        _copy_to(address, os.fsencode(text or "")[: nbytes - 1] + b"\0")


def cancel(request: int) -> None:
    if not CRequest.lookup(request).request.cancel():
        raise ErrnoError(errno.EALREADY, "it is too late to cancel the request")


def proxy_create(
    context: int,
    uri: bytes | None,
    element_bytes: int,
    count: int,
    offset: int,
    flags: int,
    new_handle: int,
) -> None:
    owner = CContext.lookup(context)
    if not element_bytes:
        raise ValueError("an element must have at least one byte")
    try:  # A context's own default is the host if CuPy is absent, but C has GPUs without CuPy.
        device = owner.device or format_device(resolve_gpu(None))
    except gpuio.UnavailableError:
        device = "cpu"
    mode: Any = "r+" if _check_flags(flags, WRITABLE | UNCHECKED) & WRITABLE else "r"
    shape = count, element_bytes
    array = owner.ctx.array(
        _decode_uri(uri),
        shape,
        "u1",
        offset,
        mode=mode,
        device=device,
        check_changes=not flags & UNCHECKED,
    )
    CProxy(owner, array, is_writable=mode == "r+").register(new_handle)


def proxy_destroy(handle: int) -> None:
    proxy = CProxy.take(handle)
    try:
        proxy.end_view()
    finally:
        proxy.array.close()


def proxy_prefetch(handle: int, start: int, count: int) -> None:
    proxy = CProxy.lookup(handle)
    proxy.array.prefetch(proxy.rows(start, count).start, count)


def proxy_sync(handle: int) -> None:
    CProxy.lookup(handle).array.sync()


def proxy_read(handle: int, start: int, count: int, address: int) -> None:
    proxy = CProxy.lookup(handle)
    proxy.array.fetch(proxy.rows(start, count), _as_buffer(address, count, proxy.array.shape[1]))


def proxy_write(handle: int, start: int, count: int, address: int) -> None:
    proxy = CProxy.lookup(handle)
    if not proxy.is_writable:
        raise ErrnoError(errno.EPERM, "the proxy is read-only: create it with GPUIO_WRITABLE")
    proxy.array.store(proxy.rows(start, count), _as_buffer(address, count, proxy.array.shape[1]))


def proxy_gather(handle: int, indices: int, count: int, address: int) -> None:
    array = CProxy.lookup(handle).array
    array.fetch(
        _as_buffer(indices, count, typestr="<i8"), _as_buffer(address, count, array.shape[1])
    )


def proxy_begin_view(handle: int, address: int, nbytes: int) -> None:
    proxy = CProxy.lookup(handle)
    # Zero the struct in case this fails, unless it may hold the view that is already open.
    _copy_to(address, b"" if proxy.has_view else bytes(nbytes))
    _copy_to(address, proxy.begin_view())


def proxy_end_view(handle: int) -> None:
    if not CProxy.lookup(handle).end_view():
        raise ValueError("the proxy has no view")


def _note_refused_write(context: int, handle: int, error: Exception) -> None:
    with contextlib.suppress(ClosedError):
        file = CFile.lookup_in(context, handle)
        file.refused_write = file.refused_write or errno_and_message(error)


def _decode_uri(uri: bytes | None) -> str:
    if uri is None:
        raise ValueError("the URI is NULL")
    return os.fsdecode(uri)


def _check_flags(flags: int, allowed: int) -> int:
    """Return `flags`, or raise if it has a bit that is not in `allowed`."""
    if flags & ~allowed:
        raise ValueError(f"the flag {flags & ~allowed:#x} means nothing to this call")
    return flags


def _as_buffer(address: int, *shape: int, typestr: str = "|u1") -> Any:
    """Wrap C's memory as a buffer whose transfers follow CUDA's default stream."""
    if not address and all(shape):
        raise ErrnoError(errno.EFAULT, "the pointer is NULL")
    if math.prod(shape) >> 63:
        raise ValueError(f"no memory is {math.prod(shape)} long: was the size negative?")
    # Pinned host memory counts as CUDA's too.
    is_cuda_memory = all(shape) and locate(address)[1] != HOST
    return wrap_address(address, shape, is_cuda_memory, typestr, stream=LEGACY_STREAM)


def _copy_to(address: int, data: bytes) -> None:
    if not address:
        raise ErrnoError(errno.EFAULT, "the pointer is NULL")
    ctypes.memmove(address, data, len(data))
