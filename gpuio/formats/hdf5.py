"""Finds the byte ranges of HDF5's data sets, and so of NetCDF-4's variables, with h5py.

h5py reads only the metadata, from a file object that the caller gives. Every call here blocks.
"""

import array
import contextlib
import ctypes
import functools
import io
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced, share_gil
from gpuio.formats._chunked_names import HDF5_SIGNATURE
from gpuio.formats._errors import naming, quoted
from gpuio.formats.chunk_codecs import Bytes, Codec, CodecChain, codec_named, require, unknown_codec
from gpuio.formats.chunk_layout import ChunkIndex, ChunkLayout, check_plain

BLOCK_BYTES = 256 << 10
"""A contiguous data set that has to be converted is treated as chunks of up to this size."""
MAX_SOFT_LINKS = 16
"""This is HDF5's own limit for one path."""

_CODEC_OF_FILTER = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32001: "blosc", 32015: "zstd"}
_NETCDF_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_H5PY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)
_DONT_FILTER_PARTIAL_CHUNKS = 2
_SKIPS_EVERY_FILTER = (1 << 32) - 1


def signature_offsets(size: int) -> list[int]:
    """Return where the signature may be. A user block of 512 bytes, 1024 and so on may be first."""
    offsets = [0, *(1 << bits for bits in range(9, size.bit_length()))]
    return [offset for offset in offsets if offset + len(HDF5_SIGNATURE) <= size]


class StoredChunk(NamedTuple):
    offset: int
    nbytes: int
    codecs: CodecChain
    is_padded: bool = False
    """Whether it may have fewer bytes than a whole chunk, as a contiguous data set's last has."""


class Dataset:
    """One data set. It holds no object of h5py's."""

    def __init__(
        self, layout: ChunkLayout, conversions: list[Codec], filters: list[Codec | FormatError]
    ) -> None:
        self.layout = layout
        self.conversions = conversions
        """These turn the stored elements into what h5py gives. No chunk skips them."""
        self.is_chunked = False
        self.offset: int | None = None
        """Where a contiguous data set begins, if it has been written."""
        self.values: NDArray[Any] | None = None
        """The values of a compact data set, which lie within the metadata. They are one chunk."""
        self.numbers = np.empty(0, np.int64)
        """The place in C order of each chunk that has been written, ascending."""
        self.ranges = np.empty((0, 3), np.int64)
        """The offset, the size and the filter mask of each of those."""
        self._filters = filters
        self._chains: dict[int, CodecChain] = {}
        pairs = zip(layout.shape, layout.chunk_shape, strict=True)
        self.counts = [-(-length // step) for length, step in pairs]

    def find(self, index: ChunkIndex) -> StoredChunk | None:
        """Return where a chunk is stored, or None if it never was."""
        layout, number = self.layout, 0
        if self.offset is not None:
            for at, step, length in zip(index, layout.chunk_shape, layout.shape, strict=True):
                number = number * length + at * step
            start = number * layout.dtype.itemsize
            nbytes = min(
                layout.chunk_bytes, math.prod(layout.shape) * layout.dtype.itemsize - start
            )
            return StoredChunk(self.offset + start, nbytes, self.codecs(0), is_padded=True)
        for at, count in zip(index, self.counts, strict=True):
            number = number * count + at
        row = int(self.numbers.searchsorted(number))
        if row == self.numbers.size or self.numbers.item(row) != number:
            return None
        offset, nbytes, mask = self.ranges[row].tolist()
        return StoredChunk(offset, nbytes, self.codecs(mask))

    def codecs(self, mask: int) -> CodecChain:
        """Return a chunk's codecs. A bit of its mask is set for each filter that it has skipped."""
        if mask not in self._chains:
            codecs = list(self.conversions)
            for bit, each in enumerate(self._filters):
                if not mask >> bit & 1:
                    if isinstance(each, FormatError):
                        raise FormatError(*each.args)
                    codecs.append(each)
            self._chains[mask] = CodecChain(codecs, self.layout.chunk_bytes)
        return self._chains[mask]


class Datasets(NamedTuple):
    described: dict[str, Dataset]
    names: list[str]
    """The names of all the data sets, if the file was searched for them."""


def read_datasets(file: Any, wanted: Collection[str] | None, search: bool) -> Datasets:
    """Describe those of the wanted data sets that exist, or all. `file.last_read_at` is an offset.

    The file is searched for its names if `search` is true, or if a wanted one is not there.
    """
    h5py = require("h5py", "h5py", "Reading HDF5")
    with _translating_errors(), h5py.File(file, "r") as root:
        names = _names_in(h5py, root) if search or wanted is None else []
        described = {}
        for name in paced(names if wanted is None else wanted):
            with naming(f"its data set {quoted(name)}"):
                if (found := _look_up(h5py, root, name)) is not None:
                    described[name] = _describe(h5py, found, file)
        if not names and wanted is not None and len(described) < len(wanted):
            names = _names_in(h5py, root)
        return Datasets(described, names)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except _H5PY_ERRORS as error:
        raise FormatError(f"h5py cannot read its HDF5 metadata: {error}") from None


def _names_in(h5py: Any, root: Any) -> list[str]:
    names = []

    def note(name: str, item: Any) -> None:
        share_gil()
        if isinstance(item, h5py.Dataset):
            label = item.attrs.get("NAME")
            if not (isinstance(label, bytes) and label.startswith(_NETCDF_DIMENSION)):
                names.append(name)

    root.visititems(note)
    return names


def _look_up(h5py: Any, root: Any, name: str) -> Any:
    """Return a data set, or None.

    The links are followed here, since h5py would look for another file in the same file object.
    """
    found, parts, soft_links = root, name.split("/"), 0
    while parts:
        if (part := parts.pop(0)) in ("", "."):
            continue
        link = found.get(part, getlink=True) if isinstance(found, h5py.Group) else None
        if link is None:
            return None
        if isinstance(link, h5py.ExternalLink):
            raise FormatError(f"it is a link to the file {quoted(link.filename)}: open that")
        if not isinstance(link, h5py.SoftLink):
            found = found[part]
            continue
        if (soft_links := soft_links + 1) > MAX_SOFT_LINKS:
            raise FormatError(f"it lies behind more than {MAX_SOFT_LINKS} soft links")
        found = root if link.path.startswith("/") else found
        parts[:0] = link.path.split("/")
    return found if isinstance(found, h5py.Dataset) else None


def _describe(h5py: Any, found: Any, file: Any) -> Dataset:
    settings, shape, dtype = found.id.get_create_plist(), found.shape, found.dtype
    kind = settings.get_layout()
    if shape is None:
        raise FormatError("it has no shape, and so no values")
    if kind == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise FormatError("it is virtual or external, so its values are elsewhere: open those")
    check_plain(dtype)
    if not _is_stored_as_numpy_holds_it(h5py, found.id.get_type()):
        raise FormatError(f"its elements are not stored as {dtype} is, so only h5py reads them")

    fill_value = np.zeros((), dtype)
    has_fill_value = settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if has_fill_value and settings.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        fill_value[()] = found.fillvalue
    max_bytes = math.inf if kind == h5py.h5d.COMPACT else BLOCK_BYTES
    chunk_shape = found.chunks or _block_shape(shape, dtype.itemsize, max_bytes)
    order, attrs = tuple(range(len(shape))), _plain_attrs(h5py, found)
    layout = ChunkLayout(shape, dtype, chunk_shape, order, fill_value, attrs)
    layout.check()
    filters = [_codec_of(*settings.get_filter(n)) for n in range(settings.get_nfilters())]
    conversions = []
    if fields := list(_terminated_fields(h5py, found.id.get_type())):
        clear = functools.partial(_clear_after_nulls, dtype, fields)
        conversions.append(Codec("text", clear, lambda nbytes: nbytes))
    dataset = Dataset(layout, conversions, filters)
    if kind == h5py.h5d.CHUNKED:
        _index_chunks(h5py, dataset, found, file)
    elif kind == h5py.h5d.COMPACT:
        dataset.values = found[...]
    elif found.id.get_storage_size():
        dataset.offset = found.id.get_offset()
    return dataset


def _is_stored_as_numpy_holds_it(h5py: Any, stored: Any) -> bool:
    """Return whether h5py would give a type's bytes unchanged, unlike a 12-bit integer's."""
    h5t = h5py.h5t
    if stored.get_size() != stored.dtype.itemsize:
        return False
    match stored.get_class():
        case h5t.STRING:
            return bool(stored.get_strpad() != h5t.STR_SPACEPAD)
        case h5t.COMPOUND:
            members = map(stored.get_member_type, range(stored.get_nmembers()))
            return all(_is_stored_as_numpy_holds_it(h5py, member) for member in members)
        case h5t.ENUM | h5t.ARRAY:
            return _is_stored_as_numpy_holds_it(h5py, stored.get_super())
        case h5t.INTEGER:
            return bool(stored.get_precision() == 8 * stored.get_size())
        case h5t.FLOAT:
            return bool(stored == h5t.py_create(stored.dtype, logical=True))
    return True


def _terminated_fields(h5py: Any, stored: Any) -> Iterator[tuple[int, ...]]:
    """Yield the path, in numbers of fields, to each text of an element that a null byte ends."""
    h5t = h5py.h5t
    match stored.get_class():
        case h5t.STRING if stored.get_strpad() == h5t.STR_NULLTERM and stored.get_size() > 1:
            yield ()
        case h5t.ARRAY:
            yield from _terminated_fields(h5py, stored.get_super())
        case h5t.COMPOUND:
            for number in range(stored.get_nmembers()):
                for path in _terminated_fields(h5py, stored.get_member_type(number)):
                    yield number, *path


def _clear_after_nulls(
    dtype: np.dtype[Any], fields: list[tuple[int, ...]], data: Bytes, out: Bytes, _: bool
) -> Bytes:
    """Clear what follows the end of each text, as h5py does. Programs in C leave old bytes."""
    out[:] = data.reshape(out.shape)
    for path in fields:
        texts: Any = out.view(dtype)
        for number in path:
            texts = texts[texts.dtype.names[number]]
        letters = texts[..., None].view(np.uint8)
        letters *= np.logical_and.accumulate(letters, axis=-1)
    return out


def _block_shape(shape: tuple[int, ...], item_bytes: int, max_bytes: float) -> tuple[int, ...]:
    """Return the shape of the largest contiguous blocks that have at most `max_bytes`."""
    lengths: list[int] = []
    for length in reversed(shape):
        lengths.insert(0, max(int(min(length, max_bytes / item_bytes)), 1))
        item_bytes *= max(length, 1)
    return tuple(lengths)


def _plain_attrs(h5py: Any, found: Any) -> Mapping[str, Any]:
    """Return the attributes, without references to other objects, which need the open file."""
    attrs = {}
    for name in paced(found.attrs):
        if not found.attrs.get_id(name).get_type().detect_class(h5py.h5t.REFERENCE):
            with contextlib.suppress(TypeError, OSError):  # h5py cannot convert its type.
                attrs[name] = found.attrs[name]
    return attrs


def _codec_of(number: int, _: int, values: tuple[int, ...], name: bytes) -> Codec | FormatError:
    """Return a filter's codec, or else the error for a chunk that has not skipped the filter."""
    if number not in _CODEC_OF_FILTER:
        return unknown_codec(f"{name.decode(errors='replace')} (HDF5 filter {number})".strip())
    return codec_named(_CODEC_OF_FILTER[number], {"elementsize": values[0]} if values else {})


def _index_chunks(h5py: Any, dataset: Dataset, found: Any, file: Any) -> None:
    layout, listed = dataset.layout, array.array("q")

    def note(chunk: Any) -> None:
        listed.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))
        share_gil()

    found.id.chunk_iter(note)
    table = np.frombuffer(listed, np.int64).reshape(-1, 3 + len(layout.shape))
    ranges, indices = table[:, :3], table[:, 3:] // layout.chunk_shape
    if found.file.userblock_size and not _offsets_count_the_user_block(h5py):
        ranges[:, 0] += found.file.userblock_size
    indices = _true_indices(found, file, indices, ranges[:, 0])
    is_inside = (indices < dataset.counts).all(1)  # A data set may have been made smaller.
    ranges, indices = ranges[is_inside], indices[is_inside]

    is_partial = (indices >= np.floor_divide(layout.shape, layout.chunk_shape)).any(1)
    may_be_plain = (is_partial & (ranges[:, 1] == layout.chunk_bytes)).any()
    if may_be_plain and _leaves_partial_chunks_plain(h5py, found.id.get_create_plist()):
        ranges[is_partial, 2] = _SKIPS_EVERY_FILTER
    for mask in np.unique(ranges[:, 2]).tolist():
        dataset.codecs(mask)
    strides = [math.prod(dataset.counts[axis + 1 :]) for axis in range(len(layout.shape))]
    numbers = indices @ np.array(strides, np.int64)
    order = np.argsort(numbers, kind="stable")
    dataset.is_chunked, dataset.numbers, dataset.ranges = True, numbers[order], ranges[order]


@functools.cache
def _offsets_count_the_user_block(h5py: Any) -> bool:
    """Some versions of HDF5 count a chunk's offset from the user block's end."""
    offsets: list[int] = []
    with h5py.File(content := io.BytesIO(), "w", userblock_size=512) as root:
        sample = root.create_dataset("sample", data=np.frombuffer(b"a marker", "u1"), chunks=(8,))
        sample.id.chunk_iter(lambda chunk: offsets.append(chunk.byte_offset))
    return content.getvalue().startswith(b"a marker", offsets[0])


def _true_indices(
    found: Any, file: Any, listed: NDArray[np.int64], offsets: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the index of each chunk that HDF5 has listed.

    Since its format 1.10, HDF5 indexes a data set with just one unlimited axis as if that were the
    first. Some versions, 2.0 among them, forget this when they list the chunks, and then count
    along that axis for all the axes before it too. Their reads are right, so one shows the fault.
    """
    limits, steps = found.maxshape, found.chunks
    if limits.count(None) != 1 or listed[:, : (unlimited := limits.index(None))].any():
        return listed
    mended = listed.copy()
    for axis in reversed(range(unlimited)):
        count = max(-(-limits[axis] // steps[axis]), 1)
        mended[:, unlimited], mended[:, axis] = np.divmod(mended[:, unlimited], count)
    if not (differing := np.flatnonzero((mended != listed).any(1))).size:
        return listed
    for indices in (listed, mended):
        with contextlib.suppress(*_H5PY_ERRORS):  # There may be no such chunk.
            found.id.read_direct_chunk(tuple((indices[differing[0]] * steps).tolist()))
            if file.last_read_at == offsets[differing[0]]:
                return indices
    raise FormatError("HDF5's list of its chunks is wrong, so only h5py reads it")


def _leaves_partial_chunks_plain(h5py: Any, settings: Any) -> bool:
    """Return whether the chunks at the edge skip the filters, which their masks do not show."""
    if not settings.get_nfilters():
        return False
    # h5py has no function for this. Its lock must be held for every call into HDF5.
    get_options, options = ctypes.PyDLL(h5py.h5p.__file__).H5Pget_chunk_opts, ctypes.c_uint()
    with h5py._objects.phil:
        if get_options(ctypes.c_int64(settings.id), ctypes.byref(options)) < 0:
            raise FormatError("HDF5 cannot read the options of its chunks")
    return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)
