"""Reads the pickles of a checkpoint, which are `.metadata` and every value that is no tensor.

PyTorch's own reader lets both call any function. Here they may name only allowed globals.
PyTorch's planner unpickles a value by itself, so it is handed that value saved anew.
"""

import collections
import io
import pathlib
import pickle
import pickletools
import re
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import metadata as older_metadata
from torch.distributed.checkpoint import filesystem, metadata

import gpuio

_HOW_TO_ALLOW = (
    "If you trust it, allow that with torch.serialization.add_safe_globals, "
    "or give the reader weights_only=False"
)
_RECORDS = {
    (cls.__module__, cls.__name__): cls
    for cls in (
        metadata.BytesStorageMetadata,
        metadata.ChunkStorageMetadata,
        metadata.Metadata,
        metadata.MetadataIndex,
        metadata.StorageMeta,
        metadata.TensorProperties,
        metadata.TensorStorageMetadata,
        filesystem._StorageInfo,
        older_metadata.TensorProperties,  # The checkpoints of early releases have this one.
    )
}
"""A pickle makes an empty instance of each of these classes, and then sets its attributes."""
_CONSTRUCTORS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    (metadata.__name__, "_MEM_FORMAT_ENCODING"): metadata._MEM_FORMAT_ENCODING,
    (older_metadata.__name__, "MEM_FORMAT_ENCODING"): older_metadata.MEM_FORMAT_ENCODING,
    ("collections", "OrderedDict"): collections.OrderedDict,
    # The checkpoint's id is a path. Python 3.13 keeps those classes in a module of their own.
    **{
        (module, name): cls
        for module in ("pathlib", "pathlib._local")
        for name, cls in (("PosixPath", pathlib.Path), ("WindowsPath", pathlib.PureWindowsPath))
    },
}
_ZIP_MAGIC = b"PK\3\4"


def _pattern_of_opcodes(argument_bytes: int) -> bytes:
    codes = (
        opcode.code
        for opcode in pickletools.opcodes
        if (opcode.arg.n if opcode.arg else 0) == argument_bytes
        and opcode.name not in ("LONG_BINPUT", "STOP")
    )
    return b"[%b].{%d}" % (re.escape("".join(codes).encode("latin-1")), argument_bytes)


_SIMPLE_OPCODES = re.compile(
    b"(?:%b)*+" % b"|".join(map(_pattern_of_opcodes, (0, 1, 2, 4, 8))), re.S
)
"""A run of opcodes of fixed sizes, which `_check_memo` need not look at. Most are such."""


class _MetadataUnpickler(pickle.Unpickler):
    """A pickle can set attributes of the globals that it names, so it is given wrappers of them."""

    def find_class(self, module: str, name: str) -> Any:
        if record := _RECORDS.get((module, name)):
            return type(name, (), {"__new__": lambda _: object.__new__(record)})
        if constructor := _CONSTRUCTORS.get((module, name)):
            return lambda *arguments: constructor(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        for entry in torch.serialization.get_safe_globals():
            allowed, path = entry if isinstance(entry, tuple) else (entry, None)
            if (path or f"{allowed.__module__}.{allowed.__qualname__}") == f"{module}.{name}":
                return _stand_in_for(allowed)
        raise gpuio.FormatError(
            f"it names the global {f'{module}.{name}'[:200]!r}, which is not allowed. "
            + _HOW_TO_ALLOW
        )


def _stand_in_for(allowed: Any) -> Any:
    """Return a new class that makes what an allowed class or function makes, in either way."""
    calling = type("Calling", (type,), {"__call__": lambda _, *args: allowed(*args)})
    return calling("StandIn", (), {"__new__": lambda _, *a, **k: allowed.__new__(allowed, *a, **k)})


def load_metadata(source: str, content: bytes | bytearray, weights_only: bool) -> Any:
    """Return the `Metadata` in a file's content, or raise FormatError. `source` is for errors."""
    unpickler = _MetadataUnpickler if weights_only else pickle.Unpickler
    try:
        _check_memo(content)
        found = unpickler(io.BytesIO(content)).load()
    except gpuio.FormatError as error:
        raise gpuio.FormatError(f"{source}: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise gpuio.FormatError(f"{source}: it is damaged, or cut short: {error!r:.200}") from None
    tables = (getattr(found, name, None) for name in ("state_dict_metadata", "storage_data"))
    if not isinstance(found, metadata.Metadata) or not all(isinstance(t, dict) for t in tables):
        raise gpuio.FormatError(f"{source}: it is not the metadata of a distributed checkpoint")
    return found


def _check_memo(content: bytes | bytearray) -> None:
    """Raise ValueError for a memo index so large that the unpickler would run out of memory."""
    stream, end = io.BytesIO(content), 0
    while run := _SIMPLE_OPCODES.match(content, end):
        start = run.end()
        if content.startswith(pickle.SHORT_BINUNICODE, start):  # Nearly all the others are this.
            end = start + 2 + content[start + 1]
            continue
        stream.seek(start)
        opcode, argument, _ = next(pickletools.genops(stream))
        if opcode.name == "STOP":
            return
        if opcode.name.endswith("PUT") and (argument or 0) > len(content):
            raise ValueError(f"its memo index {argument} is out of range")
        end = stream.tell()


def load_item(what: str, content: io.BytesIO, weights_only: bool, device: str | None) -> Any:
    """Return what `torch.save` wrote, or raise FormatError. `what` is for errors."""
    try:
        return torch.load(content, map_location=device, weights_only=weights_only)
    except Exception as error:
        if named := re.search(r"GLOBAL (\S{1,200})", str(error)):
            problem = f"it names the global {named[1]!r}, which is not allowed. {_HOW_TO_ALLOW}"
        else:
            problem = f"torch.load(weights_only={weights_only}) cannot read it: {error!r:.300}"
        raise gpuio.FormatError(f"{what}: {problem}") from error


def harmless(what: str, content: io.BytesIO, context: gpuio.BlockingContext) -> io.BytesIO:
    """Read a saved value safely, and return it saved anew, which a planner may unpickle freely."""
    try:
        value = load_item(what, content, weights_only=True, device=None)
    except gpuio.FormatError as refusal:
        # gpuio's own parser also knows NumPy's arrays and BytesIO, which random states and
        # modules' extra state hold. It reads only from a source, so the bytes go through a region.
        if not content.getvalue().startswith(_ZIP_MAGIC):
            raise
        context.write(region := f"mem://localhost/dcp-{uuid.uuid4().hex}.pt", content.getvalue())
        try:
            value = context.load(region, framework="torch", device="cpu")
        except gpuio.FormatError:
            raise refusal from refusal.__cause__
        finally:
            context.remove(region)
    torch.save(value, saved := io.BytesIO())
    saved.seek(0)
    return saved
