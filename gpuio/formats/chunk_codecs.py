"""The codecs of zarr and the filters of HDF5, for decoding only.

Each decoder is given the buffer for its output, and refuses a chunk that says it needs more. The
libraries release the GIL while they decompress. Making a codec may import one, and so may block.
"""

import contextlib
import ctypes
import functools
import importlib.util
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError, UnavailableError
from gpuio._runtime import lazy_import
from gpuio._runtime.gil import paced_slices
from gpuio.formats._errors import quoted

Bytes = NDArray[np.uint8]

STEP_BYTES = 1 << 20
"""A library that holds the GIL, to checksum or to copy, is given this much at a time."""
CHECKSUM_BYTES = 4
MAX_CODECS, MAX_GROWTH = 32, 64
"""These limit the work for a chunk: its steps, and each step's size over that of the chunk."""
_MEMBER_STEP_BYTES = 256
"""A later member of gzip starts with this much input, since what it leaves unused is copied."""
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_FUNCTIONS = ("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx")
_BLOSC_HEADER_BYTES = 16
_FLETCHER_MODULUS, _FLETCHER_ROW_WORDS = 65535, 1024
_NUMERIC_FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "quantize")


class Codec(NamedTuple):
    """One step of a chunk's encoding."""

    name: str
    decode: Callable[[Bytes, Bytes, bool], Bytes]
    """It takes the input, a buffer, and whether the output must have just that buffer's size. The
    output that it returns need not be in the buffer."""
    encoded_bytes: Callable[[int], int] | None = None
    """Return the size to which so many bytes are encoded. A compressor has no such function."""
    native_decoder: bytes = b""
    """The packed addresses of C functions that decode it, like those of `_ZSTD_FUNCTIONS`."""


class CodecChain:
    """Decodes chunks of one size. The codecs are in the order in which they were applied."""

    def __init__(self, codecs: Sequence[Codec], nbytes: int) -> None:
        self.codecs, self.nbytes = tuple(codecs), nbytes
        self._steps: list[tuple[Codec, int, bool]] = []
        if len(codecs) > MAX_CODECS:
            raise FormatError(f"it has {len(codecs)} codecs, and gpuio takes up to {MAX_CODECS}")
        is_exact, max_bytes = True, MAX_GROWTH * nbytes + STEP_BYTES
        for codec in codecs:
            self._steps.insert(0, (codec, nbytes, is_exact))
            is_exact = is_exact and codec.encoded_bytes is not None
            nbytes = (codec.encoded_bytes or _max_compressed_bytes)(nbytes)
            if nbytes > max_bytes:
                raise FormatError(f"its codecs may make a chunk over {MAX_GROWTH} times as large")
        self.max_stored_bytes = nbytes
        self.has_fixed_size = is_exact
        self.native_decoder = codecs[0].native_decoder if len(codecs) == 1 else b""
        """Unless this is empty, its functions do what `decode` does, without the GIL."""

    def decode(self, data: Bytes, out: Bytes) -> Bytes:
        """Return the decoded bytes, which may be `out`. Raise FormatError if they are damaged."""
        for number, (codec, nbytes, is_exact) in enumerate(self._steps, 1):
            buffer = out if number == len(self._steps) else np.empty(nbytes, np.uint8)
            try:
                data = codec.decode(data, buffer, is_exact)
            except MemoryError:
                raise
            except Exception as error:  # Each library has errors of its own.
                raise FormatError(f"{codec.name}: {error}") from None
        if data.size != self.nbytes:
            raise FormatError(f"it decodes to {data.size} bytes, not {self.nbytes}")
        return data


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional library, or say what to install."""
    try:
        return lazy_import.module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs the package {package}: pip install 'gpuio[chunked]' ({error})"
        ) from None


def codec_named(name: str, settings: Mapping[str, Any]) -> Codec:
    """Return a codec by its name in numcodecs, or raise FormatError."""

    def library(module: str) -> Any:
        return require(f"numcodecs.{module}", "numcodecs", f"The codec {name}")

    def checksum(verify: Callable[[Bytes, int], bool], usual_place: str) -> Codec:
        is_first = (settings.get("location") or usual_place) == "start"
        decode = functools.partial(_strip_checksum, verify, is_first)
        return Codec(name, decode, lambda nbytes: nbytes + CHECKSUM_BYTES)

    match name:
        case "zstd":
            decode = functools.partial(_decode_zstd, (zstd := library("zstd")).decompress)
            return Codec(name, decode, None, _native_zstd(zstd))
        case "blosc":
            return Codec(name, functools.partial(_decode_blosc, library("blosc").decompress))
        case "lz4":
            return Codec(name, functools.partial(_decode_lz4, library("lz4").decompress))
        case "gzip" | "zlib":
            has_isal = importlib.util.find_spec("isal") is not None
            module = lazy_import.module("isal.isal_zlib") if has_isal else zlib
            return Codec(name, functools.partial(_inflate, module, name == "gzip"))
        case "shuffle":
            width = int(settings.get("elementsize", 4))
            return Codec(name, functools.partial(_unshuffle, width), lambda nbytes: nbytes)
        case "crc32c":
            extend = require("google_crc32c", "google-crc32c", "The codec crc32c").extend
            return checksum(lambda data, stored: _crc32c(extend, data) == stored, "end")
        case "crc32":
            return checksum(lambda data, stored: zlib.crc32(data.data) == stored, "start")
        case "adler32":
            return checksum(lambda data, stored: zlib.adler32(data.data) == stored, "start")
        case "fletcher32":
            return checksum(_matches_fletcher32, "end")
    raise unknown_codec(name)


def filter_named(name: str, settings: Mapping[str, Any]) -> Codec:
    """As `codec_named`, but also take the filters of zarr 2 that convert numbers."""
    if name not in _NUMERIC_FILTERS:
        return codec_named(name, settings)
    if name == "bitround":  # It only clears bits.
        return Codec(name, lambda data, _, __: data, lambda nbytes: nbytes)
    found = require("numcodecs", "numcodecs", f"The filter {name}").get_codec(dict(settings))
    if name == "astype":
        decoded, encoded = found.decode_dtype, found.encode_dtype
    else:
        decoded, encoded = found.dtype, found.astype
    return Codec(
        name,
        lambda data, _, __: np.ascontiguousarray(found.decode(data)).reshape(-1).view(np.uint8),
        lambda nbytes: int(nbytes // decoded.itemsize * encoded.itemsize),
    )


def unknown_codec(name: object) -> FormatError:
    return FormatError(f"it is encoded with {quoted(name)}, which gpuio cannot decode")


def _native_zstd(of_numcodecs: Any) -> bytes:
    """Return zstd's `native_decoder`. That of backports.zstd is the quicker, if it is installed."""
    with contextlib.suppress(ImportError):
        if table := _c_functions(lazy_import.module("backports.zstd._zstd"), _ZSTD_FUNCTIONS):
            return table
    return _c_functions(of_numcodecs, _ZSTD_FUNCTIONS)


def _c_functions(extension: Any, names: Sequence[str]) -> bytes:
    """Return the packed addresses of an extension's functions, or no bytes if it hides them.

    Python never unloads an extension, so the addresses stay valid.
    """
    try:
        library = ctypes.CDLL(extension.__file__)
        return b"".join(bytes(ctypes.cast(library[name], ctypes.c_void_p)) for name in names)
    except (AttributeError, OSError):
        return b""


def _max_compressed_bytes(nbytes: int) -> int:
    """No compressor makes its input longer than this."""
    return nbytes + nbytes // 2 + 4096


def _number_at(data: Bytes, offset: int, nbytes: int = 4) -> int:
    if data.size < offset + nbytes:
        raise ValueError(f"{data.size} bytes are too few")
    return int.from_bytes(data[offset : offset + nbytes].data, "little")


def _part_for(declared_bytes: int, out: Bytes) -> Bytes:
    if declared_bytes > out.size:
        raise ValueError(f"it says that it holds {declared_bytes} bytes, not {out.size}")
    return out if declared_bytes == out.size else out[:declared_bytes]


def _zstd_content_bytes(data: Bytes) -> int | None:
    """Return the size that the first frame's header gives, if it gives one (RFC 8878)."""
    flags = _number_at(data, 4, 1)
    is_single_segment = flags >> 5 & 1
    if not (width := (is_single_segment, 2, 4, 8)[flags >> 6]):
        return None
    offset = 6 - is_single_segment + (0, 1, 2, 4)[flags & 3]
    return _number_at(data, offset, width) + (256 if width == 2 else 0)


def _decode_zstd(decompress: Any, data: Bytes, out: Bytes, is_exact: bool) -> Bytes:
    if data[:4].tobytes() == _ZSTD_MAGIC:
        # If a frame gives no size, the library checks that the buffer is filled.
        declared = _zstd_content_bytes(data)
        if is_exact if declared is None else _part_for(declared, out) is out:
            decompress(data, out)
            return out
    # The library does not say how much of a larger buffer it has filled, and without a buffer it
    # has no limit. So the first call only proves that the frames fit.
    try:
        decompress(data, out)
    except RuntimeError as error:
        if "expected to decompress" not in str(error):  # That only says that room was left.
            raise
    return np.frombuffer(decompress(data), np.uint8)


def _decode_blosc(decompress: Any, data: Bytes, out: Bytes, _: bool) -> Bytes:
    # The library trusts the header's count of stored bytes, and would read past the buffer's end.
    if not _BLOSC_HEADER_BYTES <= (stored_bytes := _number_at(data, 12)) <= data.size:
        raise ValueError(f"it has {data.size} bytes, but its header speaks of {stored_bytes}")
    decompress(data, part := _part_for(_number_at(data, 4), out))
    return part


def _decode_lz4(decompress: Any, data: Bytes, out: Bytes, _: bool) -> Bytes:
    decompress(data, part := _part_for(_number_at(data, 0), out))
    return part


def _inflate(module: Any, is_gzip: bool, data: Bytes, out: Bytes, _: bool) -> Bytes:
    window_bits = zlib.MAX_WBITS + 16 * is_gzip
    inflater, taken, filled = module.decompressobj(window_bits), 0, 0
    step_bytes = STEP_BYTES
    while not inflater.eof:
        if not (pending := inflater.unconsumed_tail):
            pending = data[taken : taken + step_bytes].data
            taken, step_bytes = taken + len(pending), min(2 * step_bytes, STEP_BYTES)
        part = inflater.decompress(pending, STEP_BYTES)
        if not part and not pending and not inflater.eof:
            raise ValueError("it is cut short")
        if filled + len(part) > out.size:
            raise ValueError(f"it holds more than {out.size} bytes")
        out[filled : filled + len(part)] = np.frombuffer(part, np.uint8)
        filled += len(part)
        if inflater.eof and is_gzip and filled < out.size:  # Another member may follow.
            taken -= len(inflater.unused_data)
            if taken < data.size:
                inflater, step_bytes = module.decompressobj(window_bits), _MEMBER_STEP_BYTES
    return _part_for(filled, out)


def _unshuffle(width: int, data: Bytes, out: Bytes, _: bool) -> Bytes:
    """Put each element's bytes together again. Any bytes after the last element stay in place."""
    if width <= 1:
        return data
    out, count = _part_for(data.size, out), data.size // width
    planes, elements = data[: count * width].reshape(width, count), out[: count * width]
    if width > count:
        elements.reshape(count, width)[:] = planes.T
    else:  # NumPy copies a plane at a time several times as fast as it transposes them.
        for number, plane in enumerate(planes):
            elements[number::width] = plane
    out[count * width :] = data[count * width :]
    return out


def _strip_checksum(
    verify: Callable[[Bytes, int], bool], is_first: bool, data: Bytes, _: Bytes, __: bool
) -> Bytes:
    stored = _number_at(data, 0 if is_first else max(data.size - CHECKSUM_BYTES, 0))
    content = data[CHECKSUM_BYTES:] if is_first else data[:-CHECKSUM_BYTES]
    if not verify(content, stored):
        raise ValueError("it does not match its checksum")
    return content


def _crc32c(extend: Any, data: Bytes) -> int:
    crc = 0
    for part in paced_slices(data.size, STEP_BYTES):
        crc = extend(crc, data[part])
    return crc


def _matches_fletcher32(data: Bytes, stored: int) -> bool:
    """Verify HDF5's Fletcher-32, by sums of NumPy's, since numcodecs would hold the GIL.

    The first sum is that of the big-endian words. The second counts the last word once, the one
    before it twice, and so on. In a table of words, that follows from its rows' and columns' sums.
    """
    count, width = -(-data.size // 2), _FLETCHER_ROW_WORDS
    rows = -(-count // width)
    padded = np.zeros(2 * rows * width, np.uint8)  # Zeros in front change neither sum.
    start = padded.size - 2 * count
    padded[start : start + data.size] = data
    table = padded.view(">u2").reshape(rows, width)
    by_row = table.sum(1, np.int64) % _FLETCHER_MODULUS
    by_column = table.sum(0, np.int64) % _FLETCHER_MODULUS
    rows_after = np.arange(rows - 1, -1, -1) % _FLETCHER_MODULUS
    second = width * int(by_row @ rows_after) + int(by_column @ np.arange(width, 0, -1))
    sums = [second % _FLETCHER_MODULUS, int(by_row.sum()) % _FLETCHER_MODULUS]
    halves = divmod(stored, 1 << 16)
    swapped = [half >> 8 | (half & 255) << 8 for half in halves]  # HDF5 1.6 stored them so.
    return sums in ([half % _FLETCHER_MODULUS for half in each] for each in (halves, swapped))
