"""Small reads of a source through an ordinary context, to see which way they go."""

import contextlib
import errno
import itertools
import os
import posixpath
import tempfile
from collections.abc import Iterator

import gpuio
from gpuio._base.source import Source, uri_of
from gpuio.cli import _device
from gpuio.cli.doctor._findings import TRIAL_BYTES, Facts
from gpuio.device import HOST
from gpuio.device._pattern import Patterned
from gpuio.device._vendors import name_of
from gpuio.transports import Capability
from gpuio.transports.engine import _engine
from gpuio.transports.local import LocalTransport
from gpuio.transports.posix.mounts import Mounts

LOCAL_SCHEMES = ("nvme", "file")  # in this order, as the second may fill the page cache
NAMES_TRIED = 256


def attempt(given: str, device_name: str | None) -> Iterator[Facts]:
    try:
        device = _device.choose(device_name)[0]
    except gpuio.UnavailableError:
        device = HOST
    with gpuio.Context() as ctx:
        source, transport = ctx._dispatcher.resolve(given)
        if Capability.GPU not in transport.capabilities:
            device = HOST
        try:
            if isinstance(transport, LocalTransport):
                yield from _local(ctx, source, device)
            else:
                yield from _other(ctx, source, device)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise ValueError(f"{given}: {error.strerror}") from None
        except (gpuio.Error, OSError) as error:
            yield {"failure": getattr(error, "strerror", None) or str(error)}


def _local(ctx: gpuio.Context, source: Source, device: int) -> Iterator[Facts]:
    path = Mounts().through_device(source.path) if source.scheme == "nvme" else source.path
    yield {"path": path}  # now, since following its links may hang on a dead mount
    path = os.path.realpath(path, strict=True)
    yield {"path": path}
    with _sample(path) as sample:
        with contextlib.closing(_engine.open(os.fsencode(sample), os.O_RDONLY, 0, True)) as file:
            yield {"direct_errno": file.direct_errno}
        nbytes, routes = min(TRIAL_BYTES, os.stat(sample).st_size), []
        for scheme in LOCAL_SCHEMES:
            uri = uri_of(source._replace(scheme=scheme, path=sample, options={}))
            routes.append(_read(ctx, uri, device, nbytes))
        with open(sample, "rb") as plain:
            expected = plain.read(nbytes)
    yield {"routes": [{**route, "intact": found == expected} for route, found in routes]}


def _other(ctx: gpuio.Context, source: Source, device: int) -> Iterator[Facts]:
    """Nothing is written here, so the bytes can only be compared with a second read's."""
    candidates = [source.text]
    if ctx.stat(source.text).is_dir:
        paths = (posixpath.join(source.path or "/", name) for name in ctx.list(source.text))
        candidates = [uri_of(source._replace(path=x)) for x in itertools.islice(paths, NAMES_TRIED)]
    for uri in candidates:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if not (found := ctx.stat(uri)).is_dir and found.size:
                break
    else:
        raise OSError(errno.ENODATA, "It holds nothing to read: name a file that is not empty")
    nbytes = min(TRIAL_BYTES, found.size)
    route, first = _read(ctx, uri, device, nbytes)
    yield {"routes": [{**route, "intact": first == _read(ctx, uri, HOST, nbytes)[1]}]}


def _read(ctx: gpuio.Context, uri: str, device: int, nbytes: int) -> tuple[Facts, bytes]:
    memory = Patterned(nbytes, device)
    request = ctx.read(uri, memory.buffer(), wait=False)
    request.result()
    return {"device": name_of(device), **request.route._asdict()}, memory.found(0, nbytes)


@contextlib.contextmanager
def _sample(path: str) -> Iterator[str]:
    """A file to read: the one that was named; else one with no name, which not even a kill leaves
    behind; else one that the folder has."""
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise ValueError(f"{path} is neither a file nor a folder")
        if os.path.getsize(path):
            yield path
            return
        path = os.path.dirname(path)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=path))
            file.write(os.urandom(TRIAL_BYTES))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            sample = f"/proc/self/fd/{file.fileno()}"
        except OSError as error:
            sample = _any_file_in(path, error)
        yield sample


def _any_file_in(folder: str, refusal: OSError) -> str:
    device = os.stat(folder).st_dev
    paths = (os.path.join(at, name) for at, _, names in os.walk(folder) for name in ["", *names])
    for path in itertools.islice(paths, NAMES_TRIED):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            found = os.stat(path)
            if found.st_size and found.st_dev == device:
                return path
    why = f"No file can be made in it ({refusal.strerror}), and it has none to read: name one"
    raise OSError(errno.ENODATA, why)
