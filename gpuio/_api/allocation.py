"""The work of `Context.empty`, `Context.map` and `Context.expose`."""

import re
from typing import Any

from gpuio._base.errors import UnavailableError
from gpuio._base.options import GPU_NAME, device_text
from gpuio._core import Core, Operation, io_ops
from gpuio._runtime.callbacks import log
from gpuio.device import HOST, ArraySpec, array_at, exposed_memory_of, is_writable, resolve_gpu
from gpuio.transports import MappedRegion, Source, Transport
from gpuio.transports.registry import with_current_gpu


def empty(core: Core, spec: ArraySpec, device: object) -> Any:
    """Allocate on the device. Fall back to the host if pinning fails, or if no GPU was named."""
    pool, default = core.gpus.pool, core.options.device
    if device is None and spec.framework == "numpy":
        device = "cpu"
    name = default if device is None else device_text(device)
    if name is not None and not re.fullmatch(f"cpu|pinned|{GPU_NAME}", name):
        raise ValueError(f'unknown device {device!r}: use "cpu", "pinned", "cuda:N" or "rocm:N"')

    if name == "pinned":
        spec = spec.for_device(HOST)
        try:
            gpu = resolve_gpu(None if default == "cpu" else default, spec.framework)
            return pool.on_host(spec, pin_for=gpu)
        except UnavailableError:
            pass
        except OSError as error:
            log.info("An array could not be pinned, so its copies will be slower: %s", error)
    elif name != "cpu":
        try:
            gpu = resolve_gpu(name, spec.framework)
        except UnavailableError:
            if name or spec.framework == "cupy":
                raise
        else:
            return pool.on_gpu(spec.for_device(gpu), gpu)
    return pool.on_host(spec.for_device(HOST))


async def map_region(
    op: Operation, transport: Transport, source: Source, spec: ArraySpec, create: bool
) -> Any:
    """Have the transport map a region, or create it, and return an array that views it."""
    if transport.needs_current_gpu(source, for_map=True):
        source = with_current_gpu(source, op.core.options.device, spec.framework)
    size = spec.nbytes if create else None
    region: MappedRegion = await io_ops.metadata_op(
        op, transport, source, lambda target: transport.map(target, source, size)
    )
    op.route = region.route
    if create:
        _notify_caches(op.core)
    try:
        return _view(region, spec)
    except (ValueError, UnavailableError) as error:
        raise type(error)(f"{source.text}: {error}") from None


def expose(core: Core, source: Source, transport: Transport, array: Any) -> None:
    """Have the transport name an array as a region."""
    try:
        transport.expose(source, exposed_memory_of(array), is_writable(array))
    except OSError as error:
        error.filename = source.text
        raise
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source.text}: {error}") from None
    _notify_caches(core)


def _notify_caches(core: Core) -> None:
    """Tell the arrays' caches that a name which was missing may now exist."""
    with core.lock:
        if core.cache_observer:
            core.cache_observer.on_new_name()


def _view(region: MappedRegion, spec: ArraySpec) -> Any:
    """Make an array of the region's first bytes. It is a GPU array if a GPU can reach them."""
    if spec.nbytes is None:
        spec = spec._replace(shape=(region.nbytes // spec.dtype.itemsize,))
    elif spec.nbytes > region.nbytes:
        raise ValueError(
            f"the shape {spec.shape} of {spec.dtype} takes {spec.nbytes} bytes, "
            f"but the region has {region.nbytes}"
        )
    on_gpu = bool(region.gpu_address) and not (spec.framework == "numpy" and region.address)
    if spec.framework == "cupy" and not on_gpu:
        raise UnavailableError(region.route.reason or "for a CuPy array, add ?pin=true")
    address = region.gpu_address if on_gpu else region.address
    spec = spec.for_device(region.gpu if on_gpu else HOST)
    if not region.writable and spec.framework != "numpy":
        raise ValueError(f"the region is read-only, which no {spec.framework} array can be")
    release = [region.keep].clear  # This keeps the region mapped until the array is freed.
    return array_at(address, spec, on_gpu, region.gpu, release, writable=region.writable)
