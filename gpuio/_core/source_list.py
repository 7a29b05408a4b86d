"""The sources of a `read_many` or a `write_many` that has one for each column of its offsets.

Such a request is planned as if its sources were one file, in which column `i` has a *window* of
offsets from `i << window_bits` on. So its transfers go through the columns in order, and the pieces
of any columns can be cut out of them.
"""

import contextlib
import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.source import Source, SourceLike, parse, simple_path
from gpuio._core.interface import Core
from gpuio._runtime.gil import paced
from gpuio.transports import PathList, Transfer, Transport, iovec

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

OFFSET_BITS = 62
"""The windows share this many bits of offsets."""
MAX_SHORT_SOURCES = 64
MAX_SHORT_PIECES = iovec.MAX_LIST_PIECES_IN_CALL
"""A list within both of these limits is checked within the application's call."""
PATHS_PER_STEP = 256
URIS_PER_STEP = 64
MAX_INDEXED_SOURCES = 2048
"""Parsing this many paths or URIs, or indexing this many sources, takes less than a millisecond.
A thread would take about as long to start."""


class SourceList:
    """A list of sources, and the pieces that each one has.

    The constructor and `plan` run within the application's call. `parse` and then `index` must run
    before any other method. The call runs them too if `is_short`, and otherwise the request does.
    """

    # `parse` sets these.
    folders: list[str]
    """The folders of the plain paths."""
    _folder_of: Integers
    """For each column, an index into `folders`, or -1 if a file set cannot move its source."""
    _packed_paths: bytes
    _keys: Collection[Hashable]
    """These two are a `PathList`'s `packed` and `names`."""

    # `index` sets these.
    is_left: Flags
    """For each column, whether it has yet to be moved. A source that is named several times counts
    only at its first column."""
    _first_pieces: list[Integers]
    """For each transfer: the index of each column's first piece, and then the count of pieces."""
    _repeated: dict[int, list[Transfer]]
    """The transfers of each source that is named several times, by its first column."""

    def __init__(self, core: Core, given: Sequence[SourceLike]) -> None:
        self._core = core
        self._given = tuple(given)
        self.count = len(self._given)
        self.window_bits = OFFSET_BITS - self.count.bit_length()
        self.transfers: Sequence[Transfer] = ()
        self._piece_count = 0
        self._repeated_columns: dict[int, list[int]] = {}
        """The columns of each source that is named several times, by the first of them."""
        self._cwd: str | None = None
        with contextlib.suppress(OSError):  # Only a relative path needs the folder to exist.
            self._cwd = os.getcwd()

        self.label = core.resolve(self._given[0])[0].text if self._given else "no sources"
        """What stands for the whole list in errors and traces."""
        if self.count > 1:
            self.label += f" and {self.count - 1} more"
        self._resolved: dict[str, tuple[Source, Transport]] = {}
        """The URIs that had to be resolved within the call."""
        self._gpus: dict[tuple[str, str], Any] = {}
        """For the other URIs, the `Source.gpu` that the call found for each scheme and query."""
        self.backing_gpus: set[int] = set()
        """The GPUs whose kernels may be using the memory of a source."""
        self._resolve_what_depends_on_the_caller()

    def plan(self, write: bool, buffers: Any, where: tuple[Any, Any], after: Any) -> iovec.Plan:
        """Do as `iovec.plan_vectored` does, with a window for each column."""
        windows = (*where, self.count, self.window_bits)
        self.transfers, points = iovec.plan_vectored(write, buffers, windows, after)
        self._piece_count = sum(part.count for part in self.transfers)
        return self.transfers, points

    @property
    def is_short(self) -> bool:
        """Whether `parse`, `index` and `set_of` are all quick enough for the event loop."""
        return self.count <= MAX_SHORT_SOURCES and self._piece_count <= MAX_SHORT_PIECES

    def parse(self) -> Iterator[None]:
        """Check every source, and find those that are named twice. Yield before each step."""
        first_columns: dict[Hashable, int] = {}
        folder_numbers: dict[str, int] = {}
        self._folder_of = np.full(self.count, -1)
        packed, step = [], URIS_PER_STEP if self._has_uris else PATHS_PER_STEP
        for start in range(0, self.count, step):
            yield
            paths, numbers = [], []
            for column, given in enumerate(self._given[start : start + step], start):
                key: Hashable = simple_path(given, self._cwd) or self.resolve(column)[0].key
                if (first := first_columns.setdefault(key, column)) != column:
                    self._repeated_columns.setdefault(first, [first]).append(column)
                if type(key) is str:
                    folder = key.rpartition("/")[0] or "/"
                    numbers.append(folder_numbers.setdefault(folder, len(folder_numbers)))
                    paths.append(key)
                else:
                    numbers.append(-1)
                    paths.append("")
            self._folder_of[start : start + step] = numbers
            packed.append(os.fsencode("\0".join(paths) + "\0"))
        self._packed_paths, self._keys = b"".join(packed), first_columns.keys()
        self.folders = list(folder_numbers)

    @property
    def is_quick_to_index(self) -> bool:
        """Whether `index` is quick, though the list may be long."""
        return (
            not self._repeated_columns
            and self.count <= MAX_INDEXED_SOURCES
            and self._piece_count <= iovec.MAX_PIECES_IN_CALL
        )

    def finish_tables(self) -> None:
        """Do the first part of `index` in advance, so that the rest is quicker."""
        for part in self.transfers:
            _table(part)

    def index(self) -> None:
        """After `parse`, find each source's pieces. This is slow for a long list."""
        edges = np.arange(self.count + 1, dtype=np.int64) << self.window_bits
        self._first_pieces = [np.searchsorted(_table(part)[0], edges) for part in self.transfers]
        self.is_left = np.ones(self.count, np.bool_)
        self._repeated = {}
        for first, columns in paced(self._repeated_columns.items()):
            self._folder_of[columns] = -1
            self.is_left[columns[1:]] = False
            self._repeated[first] = parts = self._cut(np.array(columns), keep_bases=False)
            if parts and parts[0].write and _overlap(parts):
                raise ValueError(
                    f"{self.resolve(first)[0].text}: a destination is named twice: "
                    "two pieces would write the same bytes of the file"
                )

    # One source at a time

    def resolve(self, column: int) -> tuple[Source, Transport]:
        given = self._given[column]
        if isinstance(given, str) and (known := self._resolved.get(given)):
            return known
        source, transport = self._core.resolve(parse(given, self._cwd))
        if source.gpu is not None and isinstance(given, str):  # It must be the caller's GPU.
            source = source._replace(gpu=self._gpus.get(_scheme_and_query(given), source.gpu))
        return source, transport

    def transfers_of(self, column: int) -> list[Transfer]:
        """Return all that is to be moved of this column's source, at its own offsets."""
        if column in self._repeated:
            return self._repeated.pop(column)
        parts = []
        for part, first_pieces in zip(self.transfers, self._first_pieces, strict=True):
            start, stop = first_pieces[column : column + 2].tolist()
            if start < stop:
                table = _table(part)[:, start:stop].copy()
                table[0] -= column << self.window_bits
                table[2] -= _table(part)[2, start - 1] if start else 0
                parts.append(part.select(slice(start, stop), table))
        return parts

    # Many plain paths at a time, in a list that has one transfer

    def columns_in(self, is_chosen: Flags) -> Integers:
        """Return the columns whose paths are named once, and lie in the chosen `folders`."""
        return np.flatnonzero(np.append(is_chosen, False)[self._folder_of])  # -1 finds the False.

    def set_of(self, columns: Integers) -> tuple[PathList, Transfer | None]:
        """Return a file set in which only these columns have bytes, and the transfer of those.

        This is slow for a long list, unless the columns are all that there are.
        """
        parts = self.transfers
        if columns.size < self.count:
            parts = self._cut(columns, keep_bases=True)
        sizes = np.zeros(self.count, np.int64)
        first_pieces, ends = self._first_pieces[0], _table(self.transfers[0])[2]
        sizes[columns] = np.diff(np.where(first_pieces, ends[first_pieces - 1], 0))[columns]
        paths = PathList(self._packed_paths, self._keys, sizes.tobytes(), self.window_bits)
        return paths, parts[0] if parts else None

    def _cut(self, columns: Integers, keep_bases: bool) -> list[Transfer]:
        """Return the pieces of these columns. With `keep_bases` they stay in their windows."""
        parts = []
        for part, first_pieces in zip(self.transfers, self._first_pieces, strict=True):
            starts = first_pieces[columns]
            counts = first_pieces[columns + 1] - starts
            if total := int(counts.sum()):
                pieces = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(total)
                table = _table(part).take(pieces, axis=1)
                table[2] = np.cumsum(table[2] - np.where(pieces, _table(part)[2, pieces - 1], 0))
                if not keep_bases:
                    table[0] &= (1 << self.window_bits) - 1
                parts.append(part.select(pieces, table))
        return parts

    def _resolve_what_depends_on_the_caller(self) -> None:
        """Check the types, and resolve the URIs that need this thread's current GPU or streams."""
        kinds = set(map(type, self._given))
        for kind in kinds:
            if not issubclass(kind, str | bytes | os.PathLike):
                raise TypeError(f"a source is a path or a URI, not {kind.__name__}")
        texts: Any = self._given
        if kinds != {str}:
            has_texts = any(issubclass(kind, str) for kind in kinds)
            texts = [given for given in texts if isinstance(given, str)] if has_texts else ()
        examples = _examples_of_schemes(texts)
        self._has_uris = bool(examples)
        for prefix, example in examples.items():
            transport = self._core.resolve(example)[1]
            if _depends_on_the_caller(transport):
                self._resolve_in_call(
                    transport, [text for text in texts if text.startswith(prefix)]
                )

    def _resolve_in_call(self, transport: Transport, uris: list[str]) -> None:
        """Resolve the URIs of one scheme, or if they are many, just one for each query."""
        gpus = transport.all_backing_gpus() if len(uris) > MAX_SHORT_SOURCES else None
        if gpus is None:
            for uri in dict.fromkeys(uris):
                source, transport = self._resolved[uri] = self._core.resolve(uri)
                self.backing_gpus.update(transport.backing_gpus(source))
            return
        self.backing_gpus.update(gpus)
        for uri in {uri.partition("?")[2]: uri for uri in uris}.values():
            self._gpus[_scheme_and_query(uri)] = self._core.resolve(uri)[0].gpu


def _scheme_and_query(uri: str) -> tuple[str, str]:
    return uri.partition("://")[0], uri.partition("?")[2]


def _examples_of_schemes(texts: Sequence[str]) -> dict[str, str]:
    """Return a URI of each scheme among the texts, by its start as far as "://"."""
    # Two searches of one string settle the usual cases, of no URIs and of one scheme.
    if ":" not in (joined := "\0".join(texts)):
        return {}
    scheme, separator, _ = texts[0].partition("://")
    if separator and joined.count(f"\0{scheme}://") == len(texts) - 1:
        texts = texts[:1]
    return {text[: text.find("://") + 3]: text for text in texts if "://" in text}


def _depends_on_the_caller(transport: Transport) -> bool:
    """Return whether it overrides a method that must be called on the application's thread."""
    kind = type(transport)
    return (
        kind.backing_gpus is not Transport.backing_gpus
        or kind.needs_current_gpu is not Transport.needs_current_gpu
    )


def _table(transfer: Transfer) -> Integers:
    assert transfer.table is not None
    return transfer.table


def _overlap(transfers: Sequence[Transfer]) -> bool:
    """Return whether any two pieces of these transfers share bytes of their file."""
    starts = np.concatenate([_table(part)[0] for part in transfers])
    ends = starts + np.concatenate([np.diff(_table(part)[2], prepend=0) for part in transfers])
    return bool((np.sort(starts)[1:] < np.sort(ends)[:-1]).any())
