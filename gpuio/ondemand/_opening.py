"""Finds an array in its file, or makes the file."""

import contextlib
import errno
import operator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuio import _pieces, _steps, _waits
from gpuio._crew import Crew
from gpuio._errors import FormatError
from gpuio._operation import Operation
from gpuio.device import HOST
from gpuio.device._arrays import numpy_dtype, shape_from
from gpuio.formats import PREFIX_BYTES, Tensor, naming, npy, quoted, safetensors
from gpuio.ondemand._version import Version
from gpuio.transports import Capability, File, Mode, Source, Transfer, Transport

MODES = ("r", "r+", "w+")
AT_ONCE_BYTES = 64 << 10  # a longer header is parsed on a thread


class Wish(NamedTuple):
    """What the caller said of an array."""

    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    offset: int | None
    name: str | None
    mode: str

    @classmethod
    def of(
        cls, shape: Any, dtype: Any, offset: Any, name: str | None, mode: str, check_changes: bool
    ) -> "Wish":
        if not isinstance(check_changes, bool):
            raise TypeError(f"check_changes must be True or False, not {check_changes!r}")
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use {', '.join(MODES)}")
        if offset is not None and not 0 <= (offset := operator.index(offset)) <= _pieces.MAX_OFFSET:
            raise ValueError(f"the offset {offset} is {'negative' if offset < 0 else 'too large'}")
        if name is not None and offset is not None:
            raise ValueError("an offset is for raw bytes, and a name for safetensors: give one")
        if mode == "w+" and shape is None:
            raise ValueError("to create an array, give its shape")
        dtype = None if dtype is None else numpy_dtype(dtype)
        return cls(shape_from(shape), dtype, offset, name, mode)

    def format_of(self, source: Source) -> ModuleType | None:
        """As far as the arguments and the suffix tell."""
        path = source.path.lower()
        if self.offset is not None:
            return None
        if self.name is not None or path.endswith(".safetensors"):
            return safetensors
        return npy if path.endswith(".npy") else None

    def raw(self, size: int) -> Tensor:
        dtype, offset = np.dtype(np.uint8) if self.dtype is None else self.dtype, self.offset or 0
        count, rest = divmod(max(size - offset, 0), dtype.itemsize)
        if self.shape is None and rest:
            raise FormatError(f"its {size - offset} bytes are no whole number of {dtype}")
        return Tensor((count,) if self.shape is None else self.shape, dtype, offset)

    def new_file(self, source: Source) -> tuple[bytes, int]:
        """Its header and its size."""
        kind, tensor = self.format_of(source), self.raw(0)
        if kind is safetensors:
            raise ValueError(f'{source.text}: "w+" makes raw and .npy files, not safetensors')
        header = npy.header_for(tensor.shape, tensor.dtype) if kind else b""
        size = len(header) + tensor.offset + tensor.nbytes
        if size > _pieces.MAX_OFFSET:
            raise ValueError(f"{source.text}: no file can hold the shape {tensor.shape}")
        return header, size


async def create(
    op: Operation, transport: Transport, source: Source, header: bytes, size: int
) -> None:
    """Its zeros are a hole, where the file system has those."""
    ends = [(header, 0), (b"\0", size - 1)] if size > len(header) else [(header, 0)]
    parts = [part for data, at in ends for part in _pieces.one(True, data, at, "idle")[0]]
    mode, durable = Mode.REPLACE, Capability.DURABLE in transport.capabilities
    if transport.fixed_size:
        if Capability.REMOVE not in transport.capabilities:
            raise OSError(errno.ENOTSUP, 'It cannot be made anew, as "w+" asks: open it with "r+"')
        mode = Mode.PATCH
        with contextlib.suppress(FileNotFoundError):
            async with Crew(op) as crew:
                remove = lambda target: transport.remove(target, source)  # noqa: E731
                crew.start("remove", (), _steps.errand, transport, source, remove)
    async with Crew(op) as crew:
        crew.start("write", parts, _steps.transfer_by_name, transport, source, mode, False, durable)


async def open_version(
    op: Operation, transport: Transport, source: Source, wish: Wish, known: Version | None = None
) -> Version:
    """The array that the name has now, which may be the `known` one."""
    mode = Mode.READ if wish.mode == "r" else Mode.UPDATE
    if mode is Mode.UPDATE:
        _steps.require(transport, mode, durable=False)
    file = await _steps.errand(
        op, transport, source, lambda target: transport.open(target, source, mode, 0)
    )
    reads = _Reads(op, transport, source, file)
    if known and (not file.identity() or file.identity() != known.file.identity()):
        known = None
    try:
        with naming(source.text):
            is_sure = known and known.doubts == known.doubts_settled
            tensor = known.tensor if known and is_sure else await _find(reads, wish)
    except Exception as error:
        await reads.close(error)
        raise
    if not known or known.tensor != tensor:
        return Version(transport, source, file, tensor)
    await reads.close(None)
    return known


class _Reads:
    """Of a header."""

    def __init__(self, op: Operation, transport: Transport, source: Source, file: File) -> None:
        self.op, self.source, self.file = op, source, file
        self._transport = transport
        self._last: Operation | None = None

    async def first(self, nbytes: int) -> bytes:
        if not nbytes:
            return b""
        data = np.empty(nbytes, np.uint8)
        table = np.array([[0], [data.ctypes.data], [nbytes]], np.int64)
        part = Transfer(False, HOST, data, nbytes, table=table)
        async with Crew(self.op) as crew:
            arguments = self._transport, self.file, self.source, False, False
            self._last = crew.start("read", [part], _steps.transfer, *arguments)
        return data.tobytes()

    async def close(self, failure: Exception | None) -> None:
        await _waits.close_after(self.op, self.file, [self._last] if self._last else [], failure)


async def _find(reads: _Reads, wish: Wish) -> Tensor:
    stat = await reads.op.outcome(reads.file.stat())
    if stat.is_dir:
        raise IsADirectoryError(errno.EISDIR, "Is a directory")
    size, kind = stat.size, wish.format_of(reads.source)
    if kind or all(given is None for given in wish[:3]):
        prefix = await reads.first(min(size, PREFIX_BYTES))
        kind = kind or (npy if prefix.startswith(npy.MAGIC) else None)
    if not kind:
        tensor = wish.raw(size)
        if tensor.offset + tensor.nbytes > size:
            raise FormatError(
                f"it is {size} bytes long, but the shape {tensor.shape} of {tensor.dtype} "
                f"from offset {tensor.offset} goes on to byte {tensor.offset + tensor.nbytes}"
            )
        return tensor

    length = kind.header_bytes(prefix, size)
    header = prefix[:length] if length <= len(prefix) else await reads.first(length)
    if length <= AT_ONCE_BYTES:
        found = kind.parse(header, size)
    else:
        found = await _waits.on_a_thread(reads.op, lambda: kind.parse(header, size))
    tensor = found if kind is npy else _named(found.tensors, wish.name, reads.source)
    fits = wish.dtype is None or wish.dtype in (tensor.dtype, tensor.dtype.newbyteorder("="))
    if not fits or wish.shape not in (None, tensor.shape):
        raise FormatError(
            f"it holds the shape {tensor.shape} of {tensor.dtype}, not what was asked for. "
            "To take it as raw bytes, give an offset"
        )
    return tensor


def _named(tensors: dict[str, Tensor], name: str | None, source: Source) -> Tensor:
    if name is not None and name in tensors:
        return tensors[name]
    has = f"It has {len(tensors)}: {quoted(sorted(tensors))}"
    if name is None:
        raise ValueError(f"{source.text}: say which tensor, with name=. {has}")
    raise KeyError(f"{source.text} has no tensor {name!r}. {has}")
