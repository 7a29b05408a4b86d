"""What `Context.empty`, `Context.map` and `Context.expose` do."""

import re
from typing import Any

from gpuio._base.errors import UnavailableError
from gpuio._base.options import GPU_NAME
from gpuio._core import Core, io_ops
from gpuio._core.dispatcher import Dispatcher
from gpuio._core.operation import Operation
from gpuio._runtime.callbacks import log
from gpuio.device import HOST, _buffers
from gpuio.device._arrays import ArraySpec, array_at
from gpuio.device._driver import gpu_named
from gpuio.transports import MappedRegion, Source, Transport
from gpuio.transports.registry import with_current_gpu


def empty(dispatcher: Dispatcher, form: ArraySpec, device: object) -> Any:
    pool, default = dispatcher.gpus.pool, dispatcher.options.device
    if device is None and form.framework == "numpy":
        device = "cpu"
    name = default if device is None else str(device)
    if name is not None and not re.fullmatch(f"cpu|pinned|{GPU_NAME}", name):
        raise ValueError(f'unknown device {device!r}: use "cpu", "pinned", "cuda:N" or "rocm:N"')

    if name == "pinned":
        form = form.settled(HOST)
        try:
            gpu = gpu_named(None if default == "cpu" else default, form.framework)
            return pool.on_host(form, pin_for=gpu)
        except UnavailableError:
            pass
        except OSError as error:
            log.info("An array could not be pinned, so its copies will be slower: %s", error)
    elif name != "cpu":
        try:
            gpu = gpu_named(name, form.framework)
        except UnavailableError:
            if name or form.framework == "cupy":
                raise
        else:
            return pool.on_gpu(form.settled(gpu), gpu)
    return pool.on_host(form.settled(HOST))


async def map_steps(
    op: Operation, transport: Transport, source: Source, form: ArraySpec, create: bool
) -> Any:
    if transport.needs_current_gpu(source, for_map=True):
        source = with_current_gpu(source, op.core.options.device, form.framework)
    size = form.nbytes if create else None
    mapping: MappedRegion = await io_ops.metadata_op(
        op, transport, source, lambda target: transport.map(target, source, size)
    )
    op.route = mapping.route
    if create:
        _tell_of_a_name(op.core)
    try:
        return _view(mapping, form)
    except (ValueError, UnavailableError) as error:
        raise type(error)(f"{source.text}: {error}") from None


def expose(dispatcher: Dispatcher, source: Source, transport: Transport, array: Any) -> None:
    try:
        transport.expose(source, _buffers.exposed(array), _buffers.is_writable(array))
    except OSError as error:
        error.filename = source.text
        raise
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source.text}: {error}") from None
    _tell_of_a_name(dispatcher)


def _tell_of_a_name(dispatcher: Core) -> None:
    with dispatcher.lock:
        if dispatcher.cache_observer:
            dispatcher.cache_observer.on_new_name()


def _view(mapping: MappedRegion, form: ArraySpec) -> Any:
    if form.nbytes is None:
        form = form._replace(shape=(mapping.nbytes // form.dtype.itemsize,))
    elif form.nbytes > mapping.nbytes:
        raise ValueError(
            f"the shape {form.shape} of {form.dtype} takes {form.nbytes} bytes, "
            f"but the region has {mapping.nbytes}"
        )
    on_gpu = bool(mapping.gpu_address) and not (form.framework == "numpy" and mapping.address)
    if form.framework == "cupy" and not on_gpu:
        raise UnavailableError(mapping.route.reason or "for a CuPy array, add ?pin=true")
    address = mapping.gpu_address if on_gpu else mapping.address
    form = form.settled(mapping.gpu if on_gpu else HOST)
    if not mapping.writable and form.framework != "numpy":
        raise ValueError(f"the region is read-only, which no {form.framework} array can be")
    release = [mapping.keep].clear
    return array_at(address, form, on_gpu, mapping.gpu, release, writable=mapping.writable)
