"""A context's options: from its keywords, else from GPUIO_<NAME>, else the defaults."""

import codecs
import dataclasses
import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from gpuio._base.cgroup import usable_cores
from gpuio._base.source import FLAG_VALUES
from gpuio._base.store_settings import StoreSettings, checked_stores

ENGINES = ("auto", "kvikio", "native")
MIN_STAGING_BYTES = 256 << 10
MAX_THREADS = 1024
GPU_NAME = r"(cuda|rocm)(:\d+)?"

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Options:
    """What a context was configured with. `Context` says more about each of its options."""

    cores: int
    """How many cores the process may use."""
    threads: int
    """How many workers each mount gets."""
    decode_threads: int = 1
    """How many threads decode chunks. This follows from `cores`, and from a given `threads`."""
    engine: str = "auto"
    """What moves the bytes of local files."""
    device: str | None = None
    """Where new arrays are. None stands for the current GPU, or else the host."""
    staging_bytes: int = 128 << 20
    """The most pinned staging memory for each GPU."""
    cache_bytes: int = 1 << 30
    """The size of the arrays' cache on each device."""
    capture_bytes: int | None = None
    """The most memory for saves' copies. None stands for a share of what the process may use."""
    stall_timeout: float = 30.0
    """How many seconds a target may take to stop a request."""
    token: str | None = dataclasses.field(default=None, repr=False)
    """The secret for `rdma://` servers."""
    trusted_network: bool = False
    """Whether data may go to those servers in the clear."""
    stores: Mapping[str, StoreSettings] = dataclasses.field(default_factory=dict, hash=False)
    """The stores' settings, by "scheme://bucket", or by "scheme://" for every other bucket."""


def resolve_options(**keywords: object) -> Options:
    cores = usable_cores()
    chosen: dict[str, Any] = {}
    for name, value in keywords.items():
        origin = name
        if value is None:
            origin = f"GPUIO_{name.upper()}"
            value = os.environ.get(origin) or None
        if value is not None:
            try:
                chosen[name] = _CHECKS[name](value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{origin}: {error}") from None
    # Decoding is all computation, and its threads give way to one that has just woken.
    chosen["decode_threads"] = min(chosen.get("threads", 32), cores)
    # Copying out of the page cache is bound by the CPU, and the loop and the urgent worker each
    # want a core. Even one core needs a few threads to keep a disk busy.
    chosen.setdefault("threads", min(max(cores - 2, 4), 24))
    return Options(cores, **chosen)


def parse_size(value: Any) -> int:
    """Return the bytes in an integer, or in text such as "4096", "256MiB" or "1.5 GB"."""
    if not isinstance(value, str):
        return _within(operator.index(value), 0, 1 << 62)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 4096 or 256MiB")
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return _within(round(float(number) * unit), 0, 1 << 62)


def _within(value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise ValueError(f"must be from {least} to {most}, not {value}")
    return value


def _engine(value: Any) -> str:
    if value not in ENGINES:
        raise ValueError(f"unknown engine {value!r}: use one of {', '.join(ENGINES)}")
    return str(value)


def device_text(device: object) -> str:
    """Return a device in gpuio's spelling. PyTorch also takes a GPU's index, and "cpu:0"."""
    text = str(device)
    if isinstance(device, numbers.Integral) and text.isdecimal():
        return f"cuda:{text}"
    return re.sub(r"\A(cpu|meta):\d+\Z", r"\1", text)


def _device(value: Any) -> str:
    if not re.fullmatch(f"cpu|{GPU_NAME}", name := device_text(value)):
        raise ValueError(f'unknown device {value!r}: use "cpu", "cuda:N" or "rocm:N"')
    return name


def _threads(value: Any) -> int:
    return _within(int(value) if isinstance(value, str) else operator.index(value), 1, MAX_THREADS)


def _seconds(value: Any) -> float:
    seconds = float(value)
    if not 0 < seconds <= math.inf:
        raise ValueError(f"must be a positive number of seconds, not {value!r}")
    return seconds


def _switch(value: Any) -> bool:
    if not isinstance(value, int | str) or str(value).lower() not in FLAG_VALUES:
        raise ValueError(f"must be true or false, not {value!r}")
    return FLAG_VALUES[str(value).lower()]


def as_token(value: object) -> str:
    """Return a token as it is used, whether it came from a file, a variable or an argument.

    An editor's byte-order mark and line end are removed, because `$(cat file)` keeps them.
    """
    if not isinstance(value, str | bytes):
        raise TypeError(f"a token is a string, not a {type(value).__name__}")
    content = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_utf16 and isinstance(value, str):  # A variable has lost the text's null bytes.
        raise ValueError("the token is from a UTF-16 file: save that as UTF-8")
    token = content.decode("utf-16" if is_utf16 else "utf-8-sig", "surrogateescape").strip()
    if value and not token:
        raise ValueError("the token is blank")
    return token


_CHECKS: dict[str, Callable[[Any], object]] = {
    "engine": _engine,
    "device": _device,
    "staging_bytes": lambda value: _within(parse_size(value), MIN_STAGING_BYTES, 1 << 62),
    "cache_bytes": parse_size,
    "capture_bytes": parse_size,
    "threads": _threads,
    "stall_timeout": _seconds,
    "token": as_token,
    "trusted_network": _switch,
    "stores": checked_stores,
}
