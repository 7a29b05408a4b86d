"""Tensors that are files within larger files, as those of a distributed checkpoint are."""

import functools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuio._base.errors import FormatError
from gpuio._base.source import SourceLike
from gpuio._core import Operation
from gpuio._runtime.gil import paced
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFiles, plan_host_ranges
from gpuio.checkpoints._shard import MAX_SHARDS_KEPT_OPEN, Shard
from gpuio.formats import (
    ONLY_ARRAY,
    PREFIX_BYTES,
    FileFormat,
    Header,
    HeaderParser,
    TensorLayout,
    TensorTable,
    identify,
    quoted,
    safetensors,
)
from gpuio.formats._format import Scan
from gpuio.transports import Source, Transport

RANGES_PER_STEP = 4096
"""The prefixes of so many ranges are in memory at once."""
_KEY_BYTES = 256
"""Ranges of one size that agree in so many bytes are likely to have the same header."""


class FileRange(NamedTuple):
    """A part of a file that is itself a file of one tensor: a .npy, or what `torch.save` writes.

    `Context.load` and `Context.inspect` take a dict of these, by the names to give the tensors.

    Attributes:
        source: The path or URI of the outer file.
        offset: Where the inner file starts.
        nbytes: The size of the inner file.

    Example:
        ```python
        with open("samples.bin", "wb") as file:
            file.write(bytes(512))
            np.save(file, np.arange(3))
            image = gpuio.FileRange("samples.bin", 512, file.tell() - 512)
        assert (await ctx.load({"image": image}))["image"].tolist() == [0, 1, 2]
        ```
    """

    source: SourceLike
    offset: int
    nbytes: int


class NamedRange(NamedTuple):
    """A `FileRange` whose numbers are checked, and whose file is known."""

    name: str
    offset: int
    nbytes: int


def sources_of(ranges: Mapping[str, Any]) -> list[SourceLike]:
    """Return the different sources of a caller's ranges, in the order in which they come."""
    if not {FileRange}.issuperset(map(type, ranges.values())):
        raise TypeError("a dict of tensors to load maps each name to a gpuio.FileRange")
    return list(dict.fromkeys(map(operator.attrgetter("source"), ranges.values())))


def by_file(
    ranges: Mapping[str, FileRange], wanted: Container[str] | None
) -> tuple[list[list[NamedRange]], dict[str, None]]:
    """Return the wanted ranges of each of `sources_of(ranges)`, and the names of all others."""
    found: dict[SourceLike, list[NamedRange]] = {}
    skipped: dict[str, None] = {}
    for name, (source, offset, nbytes) in paced(ranges.items()):
        if not isinstance(name, str):
            raise TypeError("names must be text")
        each = NamedRange(name, operator.index(offset), operator.index(nbytes))
        if each.offset < 0 or each.nbytes < 0:
            raise ValueError(f"the range of {quoted(name)} has a negative offset or size")
        of_file = found.setdefault(source, [])
        if wanted is None or name in wanted:
            of_file.append(each)
        else:
            skipped[name] = None
    return list(found.values()), skipped


class RangeReader:
    """Reads the headers of one request's ranges.

    Parsing takes far longer than reading, and a model has many tensors of few shapes. So a range is
    not parsed if another of its size has had the same bytes before the tensor's.
    """

    def __init__(self, parent: CompositeOp, files: CheckpointFiles) -> None:
        self._parent, self._files = parent, files
        self._parsed: dict[tuple[int, bytes], tuple[bytes, TensorLayout]] = {}
        """By `_key`, the bytes before a tensor, and where that tensor lies in its range."""
        self._format: FileFormat = safetensors.FORMAT
        """The format of the last range that was parsed."""

    async def read_shard(
        self, op: Operation, source: Source, of_file: tuple[Transport, Sequence[NamedRange]]
    ) -> Shard:
        """Read some ranges' headers as the child `op`, and return them as those of one file."""
        parent, files, (transport, ranges) = self._parent, self._files, of_file
        opened = await files.open(op, source, transport=transport)
        scan = self._scan_file(source, opened.stat.size, ranges)
        step = await parent.offload(op, functools.partial(_advance, scan, None))
        while not isinstance(step, TensorTable):
            transfers, parts = step
            if transfers:
                await opened.transfer(op, transfers)
            step = await parent.offload(op, functools.partial(_advance, scan, parts))
        version = opened.file.identity(), opened.stat
        shard = Shard(source, transport, self._format, Header(step), step, version, opened)
        parent.free_later(step.row_of, step.names)
        if len(files) > MAX_SHARDS_KEPT_OPEN:
            await shard.close(op, files)
        return shard

    def _scan_file(
        self, source: Source, size: int, ranges: Sequence[NamedRange]
    ) -> Scan[TensorTable]:
        tensors: dict[str, TensorLayout] = {}
        for name, offset, nbytes in paced(ranges):
            if offset + nbytes > size:
                raise FormatError(
                    f"{source.text}: it is cut short: {quoted(name)} should end at byte "
                    f"{offset + nbytes}, but the file has {size}"
                )
        for first in range(0, len(ranges), RANGES_PER_STEP):
            some = ranges[first : first + RANGES_PER_STEP]
            prefixes = yield [(each.offset, min(each.nbytes, PREFIX_BYTES)) for each in paced(some)]
            pairs = list(zip(some, prefixes, strict=True))
            one_of_each = {_key(*pair): pair for pair in paced(pairs)}
            unknown = [pair for key, pair in paced(one_of_each.items()) if key not in self._parsed]
            yield from self._parse(source, unknown, tensors)
            yield from self._parse(source, list(self._not_yet_parsed(pairs, tensors)), tensors)
        return TensorTable.of({each.name: tensors[each.name] for each in paced(ranges)})

    def _not_yet_parsed(
        self, pairs: list[tuple[NamedRange, bytes]], tensors: dict[str, TensorLayout]
    ) -> Iterator[tuple[NamedRange, bytes]]:
        """Add the ranges whose header is known to `tensors`. Yield the other pairs."""
        for each, prefix in paced(pairs):
            known = self._parsed.get(_key(each, prefix))
            if known and prefix.startswith(known[0]):
                tensors[each.name] = _moved(known[1], each.offset)
            elif each.name not in tensors:
                yield each, prefix

    def _parse(
        self,
        source: Source,
        pairs: list[tuple[NamedRange, bytes]],
        tensors: dict[str, TensorLayout],
    ) -> Scan[None]:
        """Parse these ranges side by side, so that they share their reads."""
        running: list[tuple[NamedRange, bytes, FileFormat, HeaderParser]] = []
        each = None
        try:
            for each, prefix in paced(pairs):
                file_format = identify("", prefix)
                parser = HeaderParser(file_format, prefix, each.nbytes)
                running.append((each, prefix, file_format, parser))
            while needed := [(r.offset + at, n) for r, *_, p in running for at, n in p.ranges]:
                parts = iter((yield needed))
                for each, _, _, parser in paced(running):  # noqa: B007 (An error names `each`.)
                    if parser.ranges:
                        parser.feed([next(parts) for _ in parser.ranges])
            for each, prefix, self._format, parser in paced(running):
                if list(parser.tensors) != [ONLY_ARRAY] or parser.header.members:
                    raise FormatError("it must hold one tensor, and nothing else")
                tensor = parser.tensors[ONLY_ARRAY]
                tensors[each.name] = _moved(tensor, each.offset)
                head = prefix[: tensor.offset]
                if len(head) == tensor.offset and self._format.matches(head):
                    self._parsed[_key(each, prefix)] = head, tensor
        except FormatError as error:
            assert each
            raise FormatError(
                f"{source.text}: {quoted(each.name)}, at byte {each.offset}: {error}"
            ) from None


def _advance(scan: Scan[TensorTable], parts: list[Any] | None) -> TensorTable | tuple[Any, Any]:
    """Give a scan what was read. Return its result, or else `plan_host_ranges` of its next read."""
    try:
        ranges = next(scan) if parts is None else scan.send([bytes(each) for each in paced(parts)])
    except StopIteration as end:
        result: TensorTable = end.value
        return result
    return plan_host_ranges(ranges)


def _key(each: NamedRange, prefix: bytes) -> tuple[int, bytes]:
    return each.nbytes, prefix[:_KEY_BYTES]


def _moved(tensor: TensorLayout, nbytes: int) -> TensorLayout:
    return tensor._replace(offset=tensor.offset + nbytes)
