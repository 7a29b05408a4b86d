"""Creates an array's file, or opens it and finds where the array lies in it."""

import contextlib
import errno
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio import formats
from gpuio._base.errors import FormatError
from gpuio._core import InflightSet, Operation, OperationGroup, close_file, io_ops
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._monitor import ChangeMonitor
from gpuio.device import HOST, numpy_dtype, parse_shape
from gpuio.formats import FileFormat, TensorLayout, npy, safetensors
from gpuio.transports import Capability, File, Mode, Source, Transfer, Transport, iovec

ARRAY_MODES = ("r", "r+", "w+")


class OpenArgs(NamedTuple):
    """The arguments of `gpuio.open` that describe the array. The members have their names."""

    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    offset: int | None
    name: str | None
    mode: str
    check_changes: bool

    @classmethod
    def checked(
        cls, shape: Any, dtype: Any, offset: Any, name: str | None, mode: str, check_changes: bool
    ) -> "OpenArgs":
        """Check and convert what the application gave."""
        if not isinstance(check_changes, bool):
            raise TypeError(f"check_changes must be True or False, not {check_changes!r}")
        if mode not in ARRAY_MODES:
            raise ValueError(f"unknown mode {mode!r}: use {', '.join(ARRAY_MODES)}")
        if offset is not None and not 0 <= (offset := operator.index(offset)) <= iovec.MAX_OFFSET:
            raise ValueError(f"the offset {offset} is {'negative' if offset < 0 else 'too large'}")
        if name is not None and offset is not None:
            raise ValueError("an offset is for raw bytes, and a name for a tensor: give one")
        if mode == "w+" and shape is None:
            raise ValueError("to create an array, give its shape")
        dtype = None if dtype is None else numpy_dtype(dtype)
        return cls(parse_shape(shape), dtype, offset, name, mode, check_changes)

    def format_of(self, source: Source) -> FileFormat | None:
        """Return the format that the suffix implies, unless an offset asks for raw bytes."""
        return formats.array_format(source.path) if self.offset is None else None

    def narrowed_to(self, layout: TensorLayout) -> "OpenArgs":
        """Return arguments that find a raw array again, whatever its file starts or ends with."""
        has_header = layout.offset != (self.offset or 0)
        if has_header:
            return self
        return self._replace(shape=layout.shape, dtype=layout.dtype, offset=layout.offset)

    def raw_layout(self, size: int) -> TensorLayout:
        """Return the array's layout in a file of this size that has no header."""
        dtype, offset = np.dtype(np.uint8) if self.dtype is None else self.dtype, self.offset or 0
        count, rest = divmod(max(size - offset, 0), dtype.itemsize)
        if self.shape is None and rest:
            raise FormatError(f"its {size - offset} bytes are no whole number of {dtype}")
        return TensorLayout((count,) if self.shape is None else self.shape, dtype, offset)

    def new_file(self, source: Source) -> tuple[bytes, int]:
        """Return the header and the size of the file that "w+" creates."""
        file_format = self.format_of(source) if self.name is None else safetensors.FORMAT
        layout = self.raw_layout(0)
        if file_format and file_format is not npy.FORMAT:
            why = f'"w+" makes raw and .npy files, not {file_format.name}'
            raise ValueError(f"{source.text}: {why}")
        header = npy.header_for(layout.shape, layout.dtype) if file_format else b""
        size = len(header) + layout.offset + layout.nbytes
        if size > iovec.MAX_OFFSET:
            raise ValueError(f"{source.text}: no file can hold the shape {layout.shape}")
        return header, size


async def create(
    op: Operation, transport: Transport, source: Source, header: bytes, size: int
) -> None:
    """Replace the source with a header and zeros. Those are a hole, where holes are supported."""
    io_ops.check_can_write(transport, Mode.UPDATE, durable=False)  # The array will need that.
    ends = [(header, 0), (b"\0", size - 1)] if size > len(header) else [(header, 0)]
    writes = [t for data, at in ends for t in iovec.plan_contiguous(True, data, at, "idle")[0]]
    mode, durable = Mode.REPLACE, Capability.DURABLE in transport.capabilities
    async with OperationGroup(op) as group:
        if transport.fixed_size:
            if Capability.REMOVE not in transport.capabilities:
                why = 'It cannot be made anew, as "w+" asks: open it with "r+"'
                raise OSError(errno.ENOTSUP, why)
            if transport.builds_beside:
                group.start("write", writes, _replace_region, transport, source, size)
                return
            mode = Mode.PATCH
            await _remove_if_present(op, transport, source)
        arguments = transport, source, mode, False, durable
        group.start("write", writes, io_ops.transfer_by_name, *arguments)


async def _remove_if_present(op: Operation, transport: Transport, source: Source) -> None:
    with contextlib.suppress(FileNotFoundError):
        async with OperationGroup(op) as group:
            remove = lambda target: transport.remove(target, source)  # noqa: E731
            group.start("remove", (), io_ops.metadata_op, transport, source, remove)


async def _replace_region(op: Operation, transport: Transport, source: Source, size: int) -> None:
    """Build a region of this size beside the old one, which a failure therefore leaves alone."""
    file = await open_file(op, transport, source, Mode.REPLACE, size)
    try:
        await io_ops.transfer(op, transport, file, source, False, False)
        await io_ops.commit(op, file, False)
    finally:
        await op.wait_for(file.close(), shield=True)


async def open_file(
    op: Operation, transport: Transport, source: Source, mode: Mode, size: int = 0
) -> File:
    return await io_ops.metadata_op(
        op, transport, source, lambda target: transport.open(target, source, mode, size)
    )


async def open_snapshot(
    op: Operation, transport: Transport, source: Source, args: OpenArgs
) -> FileSnapshot:
    """Open the file that the name leads to now, and find the array in it."""
    mode = Mode.READ if args.mode == "r" else Mode.UPDATE
    if mode is Mode.UPDATE:
        io_ops.check_can_write(transport, mode, durable=False)
    file = await open_file(op, transport, source, mode)
    reader = _LayoutReader(op, transport, source, file)
    try:
        monitor = ChangeMonitor(op.core, transport, source, file, args.check_changes)
        await monitor.start(op)
        can_settle = await monitor.can_settle(op)
        with formats.naming(source.text):
            layout = await reader.find(args, monitor.size, monitor.size)
        snapshot = FileSnapshot(transport, source, file, layout, monitor)
    except Exception as error:
        await close_file(op, file, reader.reads, error)
        raise
    if can_settle:
        monitor.settle(changes=0)
    return snapshot


async def has_same_layout(op: Operation, snapshot: FileSnapshot, args: OpenArgs) -> bool:
    """Return whether a snapshot's file still has the array where it was.

    The header is read again if it may have changed. A file that has only been cut short passes:
    the reads beyond its end will fail.
    """
    monitor, file = snapshot.monitor, snapshot.file
    await monitor.check(op)
    changes, epoch = monitor.changes, snapshot.header_epoch
    can_settle = await monitor.can_settle(op)
    if epoch != snapshot.checked_epoch or not monitor.is_settled:
        args = args.narrowed_to(snapshot.layout)
        if args.offset is None:
            source = snapshot.source
            reader = _LayoutReader(op, snapshot.transport, source, file, snapshot.operations)
            size = monitor.size if monitor.is_enabled else (await op.wait_for(file.stat())).size
            with formats.naming(op.source):
                found = await reader.find(args, size, max(size, snapshot.opened_size))
            if found != snapshot.layout:
                return False
    snapshot.checked_epoch = epoch
    if can_settle:
        monitor.settle(changes)
    return True


def check_same_layout(source: Source, old: TensorLayout, new: TensorLayout) -> None:
    """Raise unless two layouts differ at most in their offsets."""
    if new._replace(offset=0) != old._replace(offset=0):
        raise FormatError(
            f"{source.text} has been replaced, and now holds the shape {new.shape} "
            f"of {new.dtype}{' in Fortran order' * new.fortran_order}: open it again"
        )


class _LayoutReader:
    """Finds an array in an open file, by its header if it has one."""

    def __init__(
        self,
        op: Operation,
        transport: Transport,
        source: Source,
        file: File,
        inflight: InflightSet[Operation] | None = None,
    ) -> None:
        self.reads: list[Operation] = []
        """The reads so far. If one has stalled, the file must stay open until it ends."""
        self._op, self._transport, self._source, self._file = op, transport, source, file
        self._inflight = inflight

    async def find(self, args: OpenArgs, size: int, room: int) -> TensorLayout:
        """Return the array's layout in a file of `size` bytes.

        A header may place the array within `room` bytes, which is more if the file was cut short.
        """
        file_format = args.format_of(self._source)
        # An application that gave neither a dtype nor an offset may not expect raw bytes.
        prefix, may_have_format = b"", args.dtype is None and args.offset is None
        if file_format or args.name is not None or (may_have_format and args.shape is None):
            prefix = await self._read(0, min(size, formats.PREFIX_BYTES))
        if args.name is not None:
            file_format = formats.identify_for_name(self._source.path, prefix)
        elif not file_format and may_have_format:
            file_format = _recognize(prefix, self._source)
        if not file_format:
            layout = args.raw_layout(size)
            if (end := layout.offset + layout.nbytes) > size:
                raise FormatError(
                    f"it is {size} bytes long, but the shape {layout.shape} of {layout.dtype} "
                    f"from offset {layout.offset} goes on to byte {end}"
                )
            return layout

        begin = functools.partial(formats.HeaderParser, file_format, prefix, size, room=room)
        if file_format.is_single_array:
            layout = (await self._parse(begin(), may_import=False)).tensors[formats.ONLY_ARRAY]
        else:  # A tensor of a dtype such as bfloat16 makes the parser import `ml_dtypes`.
            header = await self._parse(await self._op.run_in_thread(begin), may_import=True)
            layout = _as_plain(_tensor_named(header.tensors, args.name, self._source), header)
            if args.mode != "r" and file_format is formats.pytorch.FORMAT:
                raise FormatError(
                    "it is a file of torch.save, whose checksums a write would make wrong: "
                    'open it with the mode "r", or save the tensor as .safetensors or .npy'
                )
        dtypes = layout.dtype, layout.dtype.newbyteorder("=")
        dtype_fits = args.dtype is None or args.dtype in dtypes
        if not dtype_fits or args.shape not in (None, layout.shape):
            raise FormatError(
                f"it holds the shape {layout.shape} of {layout.dtype}, not what was asked for. "
                "To take it as raw bytes, give an offset"
            )
        return layout

    async def _parse(self, parser: formats.HeaderParser, may_import: bool) -> formats.Header:
        while parser.ranges:
            parts = [await self._read(offset, nbytes) for offset, nbytes in parser.ranges]
            if parser.is_quick and not may_import:
                parser.feed(parts)
            else:
                await self._op.run_in_thread(functools.partial(parser.feed, parts))
        return parser.header

    async def _read(self, offset: int, nbytes: int) -> bytes:
        if not nbytes:
            return b""
        data = np.empty(nbytes, np.uint8)
        table = np.array([[offset], [data.ctypes.data], [nbytes]], np.int64)
        transfer = Transfer(False, HOST, data, nbytes, table=table)
        async with OperationGroup(self._op, self._inflight) as group:
            arguments = self._transport, self._file, self._source, False, False
            self.reads.append(group.start("read", [transfer], io_ops.transfer, *arguments))
        return data.tobytes()


def _recognize(prefix: bytes, source: Source) -> FileFormat | None:
    """Return the format that a file starts like. Raise for a known one that holds no array.

    If the prefix is empty, only the file's name counts.
    """
    if file_format := formats.recognize_array(prefix):
        return file_format
    if known := formats.known_format(prefix, source.path):
        raise FormatError(f"it is {known}. To take it as raw bytes, give a dtype")
    return None


def _tensor_named(
    tensors: Mapping[str, TensorLayout], name: str | None, source: Source
) -> TensorLayout:
    if name is not None and name in tensors:
        return tensors[name]
    if name is None and len(tensors) == 1 and formats.ONLY_ARRAY in tensors:
        return tensors[formats.ONLY_ARRAY]
    has = f"It has {len(tensors)}: {formats.quoted(sorted(tensors))}"
    if name is None:
        raise ValueError(f"{source.text}: say which tensor, with name=. {has}")
    raise KeyError(f"{source.text} has no tensor {name!r}. {has}")


def _as_plain(layout: TensorLayout, header: formats.Header) -> TensorLayout:
    """Return a tensor's layout in C's or Fortran's order, or raise FormatError."""
    if layout.unknown_dtype:
        raise FormatError(f"the tensor has the dtype {layout.unknown_dtype!r}, which gpuio lacks")
    if not header.members and not layout.is_lazy:
        if layout.view_strides is None:
            return layout
        for is_fortran in (False, True):
            plain = layout._replace(view_strides=None, fortran_order=is_fortran)
            axes = zip(layout.shape, layout.strides, plain.strides, strict=True)
            if not layout.nbytes or all(n == 1 or has == needs for n, has, needs in axes):
                return plain
    what = "is compressed" if header.members else "is a view whose bytes are not just its values"
    raise FormatError(f"the tensor {what}, so only load() reads it")
