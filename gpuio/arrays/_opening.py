"""Finds an array in its file, or makes the file."""

import contextlib
import errno
import operator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import InflightSet, Operation, OperationGroup, close_file, io_ops
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._monitor import Monitor
from gpuio.device import HOST
from gpuio.device._arrays import numpy_dtype, shape_from
from gpuio.formats import PREFIX_BYTES, TensorLayout, known_format, naming, npy, quoted, safetensors
from gpuio.transports import Capability, File, Mode, Source, Transfer, Transport, iovec

MODES = ("r", "r+", "w+")
INLINE_BYTES = 64 << 10  # a longer header is parsed on a thread


class OpenArgs(NamedTuple):
    """What the caller said of an array."""

    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    offset: int | None
    name: str | None
    mode: str
    check_changes: bool

    @classmethod
    def of(
        cls, shape: Any, dtype: Any, offset: Any, name: str | None, mode: str, check_changes: bool
    ) -> "OpenArgs":
        if not isinstance(check_changes, bool):
            raise TypeError(f"check_changes must be True or False, not {check_changes!r}")
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use {', '.join(MODES)}")
        if offset is not None and not 0 <= (offset := operator.index(offset)) <= iovec.MAX_OFFSET:
            raise ValueError(f"the offset {offset} is {'negative' if offset < 0 else 'too large'}")
        if name is not None and offset is not None:
            raise ValueError("an offset is for raw bytes, and a name for safetensors: give one")
        if mode == "w+" and shape is None:
            raise ValueError("to create an array, give its shape")
        dtype = None if dtype is None else numpy_dtype(dtype)
        return cls(shape_from(shape), dtype, offset, name, mode, check_changes)

    def format_of(self, source: Source) -> ModuleType | None:
        """As far as the arguments and the suffix tell."""
        path = source.path.lower()
        if self.offset is not None:
            return None
        if self.name is not None or path.endswith(".safetensors"):
            return safetensors
        return npy if path.endswith(".npy") else None

    def narrowed_to(self, tensor: TensorLayout) -> "OpenArgs":
        """One that finds these raw bytes again, whatever they start with or are followed by."""
        if tensor.offset != (self.offset or 0):  # there is a header
            return self
        return self._replace(shape=tensor.shape, dtype=tensor.dtype, offset=tensor.offset)

    def raw(self, size: int) -> TensorLayout:
        dtype, offset = np.dtype(np.uint8) if self.dtype is None else self.dtype, self.offset or 0
        count, rest = divmod(max(size - offset, 0), dtype.itemsize)
        if self.shape is None and rest:
            raise FormatError(f"its {size - offset} bytes are no whole number of {dtype}")
        return TensorLayout((count,) if self.shape is None else self.shape, dtype, offset)

    def new_file(self, source: Source) -> tuple[bytes, int]:
        """Its header and its size."""
        kind, tensor = self.format_of(source), self.raw(0)
        if kind is safetensors:
            raise ValueError(f'{source.text}: "w+" makes raw and .npy files, not safetensors')
        header = npy.header_for(tensor.shape, tensor.dtype) if kind else b""
        size = len(header) + tensor.offset + tensor.nbytes
        if size > iovec.MAX_OFFSET:
            raise ValueError(f"{source.text}: no file can hold the shape {tensor.shape}")
        return header, size


async def create(
    op: Operation, transport: Transport, source: Source, header: bytes, size: int
) -> None:
    """Its zeros are a hole, where the file system has those."""
    ends = [(header, 0), (b"\0", size - 1)] if size > len(header) else [(header, 0)]
    parts = [part for data, at in ends for part in iovec.plan_contiguous(True, data, at, "idle")[0]]
    mode, durable = Mode.REPLACE, Capability.DURABLE in transport.capabilities
    if transport.fixed_size:
        if Capability.REMOVE not in transport.capabilities:
            raise OSError(errno.ENOTSUP, 'It cannot be made anew, as "w+" asks: open it with "r+"')
        if transport.builds_beside:
            async with OperationGroup(op) as crew:
                crew.start("write", parts, _replace_region, transport, source, size)
            return
        mode = Mode.PATCH
        with contextlib.suppress(FileNotFoundError):
            async with OperationGroup(op) as crew:
                remove = lambda target: transport.remove(target, source)  # noqa: E731
                crew.start("remove", (), io_ops.metadata_op, transport, source, remove)
    async with OperationGroup(op) as crew:
        crew.start("write", parts, io_ops.transfer_by_name, transport, source, mode, False, durable)


async def _replace_region(op: Operation, transport: Transport, source: Source, size: int) -> None:
    """Build a region of this size beside the old one, which a failure therefore leaves alone."""
    file = await io_ops.metadata_op(
        op, transport, source, lambda target: transport.open(target, source, Mode.REPLACE, size)
    )
    try:
        await io_ops.transfer(op, transport, file, source, False, False)
        await io_ops.commit(op, file, False)
    finally:
        await op.wait_for(file.close(), shield=True)


async def open_file(op: Operation, transport: Transport, source: Source, mode: Mode) -> File:
    return await io_ops.metadata_op(
        op, transport, source, lambda target: transport.open(target, source, mode, 0)
    )


async def open_version(
    op: Operation, transport: Transport, source: Source, wish: OpenArgs
) -> FileSnapshot:
    """The array that the name has now."""
    mode = Mode.READ if wish.mode == "r" else Mode.UPDATE
    if mode is Mode.UPDATE:
        io_ops.check_can_write(transport, mode, durable=False)
    file = await open_file(op, transport, source, mode)
    reads, core = _Reads(op, transport, source, file), op.core
    try:
        monitor = Monitor(core, transport, source, file, wish.check_changes)
        await monitor.start(op)
        is_at_rest = await monitor.has_come_to_rest(op)
        with naming(source.text):
            tensor = await _find(reads, wish, monitor.size, monitor.size)
        version = FileSnapshot(transport, source, file, tensor, monitor)
    except Exception as error:
        await reads.close(error)
        raise
    if is_at_rest:
        monitor.settle(changes=0)
    return version


async def is_in_place(op: Operation, version: FileSnapshot, wish: OpenArgs) -> bool:
    """Whether the open file still has the array where it was, by its header if that is in doubt.

    A file that has only been cut short does. It is the reads beyond its end that fail.
    """
    monitor = version.monitor
    await monitor.check(op)
    changes, doubts = monitor.changes, version.doubts
    is_at_rest = await monitor.has_come_to_rest(op)
    if doubts != version.doubts_settled or not monitor.is_settled:
        wish = wish.narrowed_to(version.tensor)
        if wish.offset is None:
            reads = _Reads(op, version.transport, version.source, version.file, version.transfers)
            size = monitor.size if monitor.is_on else (await op.wait_for(version.file.stat())).size
            with naming(op.source):
                if await _find(reads, wish, size, max(size, version.size)) != version.tensor:
                    return False
    version.doubts_settled = doubts
    if is_at_rest:
        monitor.settle(changes)
    return True


def check_alike(source: Source, old: TensorLayout, new: TensorLayout) -> None:
    """The bytes of another dtype, shape or order must not be taken for those of the old."""
    if new._replace(offset=0) != old._replace(offset=0):
        raise FormatError(
            f"{source.text} has been replaced, and now holds the shape {new.shape} "
            f"of {new.dtype}{' in Fortran order' * new.fortran_order}: open it again"
        )


class _Reads:
    """Of a header."""

    def __init__(
        self,
        op: Operation,
        transport: Transport,
        source: Source,
        file: File,
        group: InflightSet[Operation] | None = None,
    ) -> None:
        self.op, self.source, self.file = op, source, file
        self._transport, self._group = transport, group
        self._last: Operation | None = None

    async def first(self, nbytes: int) -> bytes:
        if not nbytes:
            return b""
        data = np.empty(nbytes, np.uint8)
        table = np.array([[0], [data.ctypes.data], [nbytes]], np.int64)
        part = Transfer(False, HOST, data, nbytes, table=table)
        async with OperationGroup(self.op, self._group) as crew:
            arguments = self._transport, self.file, self.source, False, False
            self._last = crew.start("read", [part], io_ops.transfer, *arguments)
        return data.tobytes()

    async def close(self, failure: Exception | None) -> None:
        await close_file(self.op, self.file, [self._last] if self._last else [], failure)


async def _find(reads: _Reads, wish: OpenArgs, size: int, room: int) -> TensorLayout:
    """The file is `size` bytes long, and a header may place its array within `room` bytes."""
    kind = wish.format_of(reads.source)
    prefix, may_have_a_format = b"", wish.dtype is None and wish.offset is None
    if kind or (may_have_a_format and wish.shape is None):
        prefix = await reads.first(min(size, PREFIX_BYTES))
    if not kind and may_have_a_format:
        kind = _recognize(prefix, reads.source)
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
    if length <= INLINE_BYTES:
        found = kind.parse(header, room)
    else:
        found = await reads.op.run_in_thread(lambda: kind.parse(header, room))
    tensor = found if kind is npy else _named(found.tensors, wish.name, reads.source)
    fits = wish.dtype is None or wish.dtype in (tensor.dtype, tensor.dtype.newbyteorder("="))
    if not fits or wish.shape not in (None, tensor.shape):
        raise FormatError(
            f"it holds the shape {tensor.shape} of {tensor.dtype}, not what was asked for. "
            "To take it as raw bytes, give an offset"
        )
    return tensor


def _recognize(prefix: bytes, source: Source) -> ModuleType | None:
    """For a caller who gave no dtype, and so may not expect raw bytes. With an empty prefix, only
    the name counts."""
    if prefix.startswith(npy.MAGIC):
        return npy
    if known := known_format(prefix, source.path):
        raise FormatError(f"it is {known}. To take it as raw bytes, give a dtype")
    return None


def _named(tensors: dict[str, TensorLayout], name: str | None, source: Source) -> TensorLayout:
    if name is not None and name in tensors:
        return tensors[name]
    has = f"It has {len(tensors)}: {quoted(sorted(tensors))}"
    if name is None:
        raise ValueError(f"{source.text}: say which tensor, with name=. {has}")
    raise KeyError(f"{source.text} has no tensor {name!r}. {has}")
