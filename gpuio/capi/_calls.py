"""What each function of gpuio.h does. Pointers and handles are numbers, and text is bytes."""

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
from gpuio._base.errors import ClosedError
from gpuio.capi._errors import Refusal, describe
from gpuio.capi._objects import File, Pending, Proxy, Session, is_in_a_callback
from gpuio.device import HOST, _gpu, gpu_named
from gpuio.device._buffers import span
from gpuio.device._streams import LEGACY_STREAM
from gpuio.device._vendors import name_of

DURABLE, PARTIAL, IDLE, WRITABLE, UNCHECKED = 1, 2, 4, 8, 16
PRIORITIES = dict(enumerate(["normal", "urgent", "background"]))


def init(number: int, *config: Any) -> None:
    names = "engine", "device", "token", "staging_bytes", "cache_bytes", "threads", "stall_timeout"
    options: dict[str, Any] = {
        name: os.fsdecode(value) if isinstance(value, bytes) else value
        for name, value in zip(names, config, strict=True)
        if value
    }
    ctx = gpuio.Context(blocking=True, **options)
    Session(ctx, ctx._dispatcher.options.device).publish(number)


def finalize(context: int) -> None:
    if is_in_a_callback():
        raise Refusal(errno.EDEADLK, "a callback cannot end a context, which waits for callbacks")
    Session.take(context).close()


def stats(context: int, address: int, nbytes: int) -> int:
    text = json.dumps(Session.at(context).ctx.stats()).encode()
    if nbytes:
        _put(address, text[: nbytes - 1] + b"\0")
    return len(text)


def open(context: int, uri: bytes | None, number: int) -> None:
    session = Session.at(context)
    File(session, session.ctx.open(_text(uri)), is_writable=False).publish(number)


def create(context: int, uri: bytes | None, nbytes: int, flags: int, number: int) -> None:
    session, source = Session.at(context), _text(uri)
    ctx, durable = session.ctx, bool(_known(flags, DURABLE))
    if ctx._dispatcher.resolve(source)[1].fixed_size:
        ctx.map(source, nbytes, create=True, framework="numpy")
        handle = ctx.open(source, "r+", durable=durable)
    else:
        handle = ctx.open(source, "w", durable=durable)
        try:
            if nbytes:
                handle.write(b"\0", nbytes - 1)
        except BaseException:
            handle._close(abandon=True)
            raise
    File(session, handle, is_writable=True).publish(number)


def close(context: int, handle: int, discard: bool) -> None:
    File.of(context, handle)  # raises if it is another context's
    File.take(handle).close(discard)


def size(context: int, handle: int) -> int:
    return int(File.of(context, handle).reader.stat().size)


def spoil(context: int, handle: int, code: int, why: bytes) -> None:
    """For a write that the library itself refuses."""
    _spoil(context, handle, Refusal(code, os.fsdecode(why)))


def _spoiling(call: Callable[..., int | None]) -> Callable[..., int | None]:
    """A write that is refused spoils a file that is being created, as one that fails does."""

    def watched(context: int, handle: int, write: bool, *rest: Any) -> int | None:
        try:
            return call(context, handle, write, *rest)
        except Exception as error:
            if write:
                _spoil(context, handle, error)
            raise

    return watched


@_spoiling
def transfer(context: int, handle: int, write: bool, offset: int, address: int, nbytes: int) -> int:
    file, buffer = File.of(context, handle), _memory(address, nbytes)
    return int(file.writer.write(buffer, offset) if write else file.reader.read(buffer, offset))


@_spoiling
def submit(
    context: int,
    handle: int,
    write: bool,
    offset: int,
    address: int,
    nbytes: int,
    how: tuple[int, int, float, int, int, int],
    number: int,
) -> None:
    file, buffer = File.of(context, handle), _memory(address, nbytes)
    priority, flags, deadline, stream, callback, user_data = how
    if priority not in PRIORITIES:
        raise ValueError(f"the priority {priority} is not GPUIO_NORMAL, _URGENT or _BACKGROUND")
    options: dict[str, Any] = {"priority": PRIORITIES[priority], "deadline": deadline or None}
    if _known(flags, IDLE | (DURABLE if write else PARTIAL)) & IDLE:
        options["after"] = "idle"
    elif stream:
        gpu = _gpu.locate(address)[1]
        device = gpu if gpu != HOST else gpu_named(None)
        options["after"] = types.SimpleNamespace(
            __cuda_stream__=lambda: (0, stream), device_id=device
        )
    options["durable" if write else "partial"] = bool(flags & (DURABLE | PARTIAL))
    begin = file.writer.write if write else file.reader.read
    pending = Pending(file.session, number, callback, user_data)
    pending.start(lambda: begin(buffer, offset, wait=False, **options))


def wait(request: int, seconds: float) -> int:
    pending = Pending.at(request)
    if math.isnan(seconds):
        raise ValueError("seconds must be a number, not NaN")
    return pending.wait(None if seconds > threading.TIMEOUT_MAX else max(seconds, 0))


def cancel(request: int) -> None:
    if not Pending.at(request).request.cancel():
        raise Refusal(errno.EALREADY, "it is too late to cancel the request")


def proxy_create(
    context: int,
    uri: bytes | None,
    element_bytes: int,
    count: int,
    offset: int,
    flags: int,
    number: int,
) -> None:
    session = Session.at(context)
    if not element_bytes:
        raise ValueError("an element must have at least one byte")
    try:  # Python's default would be the host where there is no CuPy
        device = session.device or name_of(gpu_named(None))
    except gpuio.UnavailableError:
        device = "cpu"
    mode: Any = "r+" if _known(flags, WRITABLE | UNCHECKED) & WRITABLE else "r"
    shape = count, element_bytes
    array = session.ctx.array(
        _text(uri),
        shape,
        "u1",
        offset,
        mode=mode,
        device=device,
        check_changes=not flags & UNCHECKED,
    )
    Proxy(session, array, is_writable=mode == "r+").publish(number)


def proxy_destroy(number: int) -> None:
    proxy = Proxy.take(number)
    try:
        proxy.end_view()
    finally:
        proxy.array.close()


def proxy_prefetch(number: int, start: int, count: int) -> None:
    proxy = Proxy.at(number)
    proxy.array.prefetch(proxy.rows(start, count).start, count)


def proxy_sync(number: int) -> None:
    Proxy.at(number).array.sync()


def proxy_read(number: int, start: int, count: int, address: int) -> None:
    proxy = Proxy.at(number)
    proxy.array.fetch(proxy.rows(start, count), _memory(address, count, proxy.array.shape[1]))


def proxy_write(number: int, start: int, count: int, address: int) -> None:
    proxy = Proxy.at(number)
    if not proxy.is_writable:
        raise Refusal(errno.EPERM, "the proxy is read-only: create it with GPUIO_WRITABLE")
    proxy.array.store(proxy.rows(start, count), _memory(address, count, proxy.array.shape[1]))


def proxy_gather(number: int, indices: int, count: int, address: int) -> None:
    array = Proxy.at(number).array
    array.fetch(_memory(indices, count, typestr="<i8"), _memory(address, count, array.shape[1]))


def proxy_begin_view(number: int, address: int, nbytes: int) -> None:
    proxy = Proxy.at(number)
    _put(address, b"" if proxy.has_view else bytes(nbytes))  # it may be that view's own
    _put(address, proxy.begin_view())


def proxy_end_view(number: int) -> None:
    if not Proxy.at(number).end_view():
        raise ValueError("the proxy has no view")


def _spoil(context: int, handle: int, error: Exception) -> None:
    with contextlib.suppress(ClosedError):
        file = File.of(context, handle)
        file.refusal = file.refusal or describe(error)


def _text(uri: bytes | None) -> str:
    if uri is None:
        raise ValueError("the URI is NULL")
    return os.fsdecode(uri)


def _known(flags: int, allowed: int) -> int:
    if flags & ~allowed:
        raise ValueError(f"the flag {flags & ~allowed:#x} means nothing to this call")
    return flags


def _memory(address: int, *shape: int, typestr: str = "|u1") -> Any:
    if not address and all(shape):
        raise Refusal(errno.EFAULT, "the pointer is NULL")
    if math.prod(shape) >> 63:
        raise ValueError(f"no memory is {math.prod(shape)} long: was the size negative?")
    is_cuda_s = all(shape) and _gpu.locate(address)[1] != HOST  # pinned memory too
    return span(address, shape, is_cuda_s, typestr, stream=LEGACY_STREAM)


def _put(address: int, data: bytes) -> None:
    if not address:
        raise Refusal(errno.EFAULT, "the pointer is NULL")
    ctypes.memmove(address, data, len(data))
